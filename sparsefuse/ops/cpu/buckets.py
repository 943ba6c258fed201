"""Points sorted along a Morton curve and cut into buckets, whose boxes let a search skip most of them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, helper
from sparsefuse.ops.cpu.simd import load, splat, where, whole_vectors
from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.keys import sort_keys

_BITS = 7  # of the curve, along each axis
_SPREAD = np.array([sum((cell >> bit & 1) << 3 * bit for bit in range(_BITS)) for cell in range(1 << _BITS)])


class Buckets(NamedTuple):
    """Each cloud starts at a whole vector of buckets. Its last bucket is filled up with copies of its last point."""

    points: np.ndarray  # float32 [3, buckets·size]
    rows: np.ndarray  # int32 [buckets·size]: where each point came from
    boxes: np.ndarray  # float32 [6, buckets]: the lowest and the highest corner. An unused bucket's is infinitely far.
    firsts: np.ndarray  # int64 [B + 1]: each cloud's first bucket
    size: int


def bucketed(coord: Tensor | np.ndarray, ptr: np.ndarray) -> Buckets:
    """Of float32 [N, 3] in clouds."""
    counts, keys = np.diff(ptr), torch.empty(len(coord), dtype=torch.int64, device="cpu")
    _morton_kernel[len(counts), 1](keys, coord, ptr, _SPREAD)
    order = sort_keys(keys, 3 * _BITS + (len(counts) - 1).bit_length())[1]
    size = 32 * max(
        1, int(counts.max() ** 0.5) // 96
    )  # a search reads all boxes and a few buckets, which this balances
    firsts = np.cumsum([0, *(whole_vectors(cdiv(count, size)) for count in counts.tolist())])
    total = int(firsts[-1])
    out = Buckets(
        np.empty((3, total * size), np.float32),
        np.empty(total * size, np.int32),
        np.full((6, total), np.inf, np.float32),
        firsts,
        size,
    )
    _fill_kernel[len(counts), 1](*out, coord, order, ptr)
    return out


@helper
def larger(a, b):
    return where(a > b, a, b)


@helper
def to_points(points, first, x, y, z):
    """Squared distances to a vector of points."""
    dx, dy, dz = load(points, 0, first) - x, load(points, 1, first) - y, load(points, 2, first) - z
    return dx * dx + dy * dy + dz * dz


@helper
def _gap(boxes, axis, first, place):
    return larger(larger(load(boxes, axis, first) - place, place - load(boxes, 3 + axis, first)), splat(0))


@helper
def to_boxes(boxes, first, x, y, z):
    """Squared distances to a vector of boxes. Even after rounding, none exceeds that to a point inside."""
    dx, dy, dz = _gap(boxes, np.intp(0), first, x), _gap(boxes, np.intp(1), first, y), _gap(boxes, np.intp(2), first, z)
    return dx * dx + dy * dy + dz * dz


@Kernel
def _morton_kernel(task, keys, coord, ptr, spread):
    start, end, reach = ptr[task.number], ptr[task.number + 1], np.float32(1e-30)
    for row in range(start, end):
        x, y, z = coord[row, 0] - coord[start, 0], coord[row, 1] - coord[start, 1], coord[row, 2] - coord[start, 2]
        reach = max(reach, max(abs(x), abs(y), abs(z)))
    middle = (len(spread) - 1) / 2
    for row in range(start, end):
        key = task.number << 3 * _BITS
        for axis in range(3):
            place = (coord[row, axis] - coord[start, axis]) * (middle / reach) + middle
            key |= spread[int(place) if 0 <= place < len(spread) else 0] << axis
        keys[row] = key


@Kernel
def _fill_kernel(task, points, rows, boxes, firsts, size, coord, order, ptr):
    start, end, bucket = ptr[task.number], ptr[task.number + 1], firsts[task.number]
    for first in range(start, end, size):
        for axis in range(3):
            low, high = np.float32(np.inf), np.float32(-np.inf)
            for lane in range(size):
                rows[bucket * size + lane] = row = order[min(first + lane, end - 1)]
                points[axis, bucket * size + lane] = value = coord[row, axis]
                low, high = min(low, value), max(high, value)
            boxes[axis, bucket], boxes[3 + axis, bucket] = low, high
        bucket += 1
