"""Farthest-point sampling that skips the points which a step cannot change.

A cloud is sorted along a Morton curve and cut into buckets. A new sample only lowers distances in a bucket whose box
is no farther from it than that bucket's largest distance.
"""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, cdiv, helper, scratch
from sparsefuse.ops.cpu.simd import LANES, fma, lane_bits, lane_max, load, lowest_bit, splat, store, where, whole_vectors
from sparsefuse.ops.keys import sort_keys

_BITS = 7  # of the curve, along each axis
_LARGEST = 6  # the row of `boxes` after their two corners


def farthest(out: Tensor, coord: Tensor, bounds: Tensor, _count: int) -> None:
    clouds, longest = len(out), int(bounds.diff().max())
    _morton_kernel[clouds, 1](keys := bounds.new_empty(len(coord)), coord, bounds)
    _, order = sort_keys(keys, 3 * _BITS + (clouds - 1).bit_length())
    size = 32 * max(1, int(longest**0.5) // 96)  # a step scans all boxes and a few buckets, which this balances
    buckets = cdiv(longest, size)
    _sample_kernel[clouds, 1](
        out.fill_(-1), coord, order, bounds, size, scratch(4, buckets * size), scratch(7, whole_vectors(buckets))
    )


@Kernel
def _morton_kernel(task, keys, coord, bounds):
    start, end, side = bounds[task.number], bounds[task.number + 1], 1e-30
    for row in range(start, end):
        keys[row] = task.number << 3 * _BITS
        for axis in range(3):
            side = max(side, 2 * abs(coord[row, axis] - coord[start, axis]))
    for row in range(start, end):
        for axis in range(3):
            place = ((coord[row, axis] - coord[start, axis]) / side + 0.5) * ((1 << _BITS) - 1)
            cell = int(place) if 0 <= place < 1 << _BITS else 0
            for bit in range(_BITS):
                keys[row] |= (cell >> bit & 1) << 3 * bit + axis


@helper
def _larger(a, b):
    return where(a > b, a, b)


@helper
def _gap(boxes, axis, first, place):
    """From `place` to each box along one axis."""
    return _larger(_larger(load(boxes, axis, first) - place, place - load(boxes, 3 + axis, first)), splat(0))


@helper
def _lower_distances(points, start, size, x, y, z):
    """Of one bucket, for a new sample. Returns their largest."""
    largest = splat(-1)
    for first in range(start, start + size, LANES):
        dx, dy, dz = load(points, 0, first) - x, load(points, 1, first) - y, load(points, 2, first) - z
        squared, before = fma(dz, dz, fma(dy, dy, dx * dx)), load(points, 3, first)
        nearest = where(squared < before, squared, before)
        store(points, 3, first, nearest)
        largest = _larger(largest, nearest)
    return lane_max(largest)


@helper
def _first_row_at(points, boxes, buckets, size, order, distance):
    """The place of the lowest row among the points at that distance from the sample."""
    found = -1
    for first in range(0, buckets, LANES):
        holders = lane_bits(load(boxes, _LARGEST, first) == distance)
        while holders:
            start, holders = (first + lowest_bit(holders)) * size, holders & holders - 1
            for column in range(start, start + size, LANES):
                lanes = lane_bits(load(points, 3, column) == distance)
                while lanes:
                    place, lanes = column + lowest_bit(lanes), lanes & lanes - 1
                    if found < 0 or order[place] < order[found]:
                        found = place
    return found


@Kernel
def _sample_kernel(task, out, coord, order, bounds, size, points, boxes):
    """`points` holds x, y, z and the squared distance to the sample, which is -1 for a point that is taken."""
    points, boxes, order = points[task.thread], boxes[task.thread], order[bounds[task.number] : bounds[task.number + 1]]
    buckets = (len(order) + size - 1) // size
    for bucket in range(boxes.shape[1]):
        for axis in range(3):
            boxes[axis, bucket], boxes[3 + axis, bucket] = np.inf, -np.inf
        boxes[_LARGEST, bucket] = np.inf if bucket < buckets else -1
    for place in range(buckets * size):
        points[3, place], bucket = np.inf if place < len(order) else -1, place // size
        for axis in range(3):
            points[axis, place] = value = coord[order[min(place, len(order) - 1)], axis]
            boxes[axis, bucket], boxes[3 + axis, bucket] = min(boxes[axis, bucket], value), max(boxes[3 + axis, bucket], value)

    distance = np.float32(np.inf)
    for step in range(min(out.shape[1], len(order))):
        place = _first_row_at(points, boxes, buckets, size, order, distance)
        out[task.number, step], points[3, place] = order[place], -1
        x, y, z, largest = points[0, place], points[1, place], points[2, place], splat(-1)
        for first in range(0, buckets, LANES):
            dx, dy, dz = _gap(boxes, 0, first, x), _gap(boxes, 1, first, y), _gap(boxes, 2, first, z)
            is_far = lane_bits(fma(dz, dz, fma(dy, dy, dx * dx)) > load(boxes, _LARGEST, first))
            near = ~is_far & (1 << min(LANES, buckets - first)) - 1
            while near:
                bucket, near = first + lowest_bit(near), near & near - 1
                boxes[_LARGEST, bucket] = _lower_distances(points, bucket * size, size, x, y, z)
            largest = _larger(largest, load(boxes, _LARGEST, first))
        distance = lane_max(largest)
