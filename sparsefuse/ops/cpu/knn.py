"""The density of points. Each bucket lists the buckets within the radius of its box, and its points visit those."""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.buckets import bucketed, larger, to_boxes, to_points
from sparsefuse.ops.cpu.groups import check_clouds
from sparsefuse.ops.cpu.runtime import Kernel, helper, scratch
from sparsefuse.ops.cpu.simd import LANES, exp, lane_bits, lane_sum, load, lowest_bit, splat, where

_BUCKETS = 4  # in a task


def density(
    out: Tensor, coord: Tensor, _order: Tensor, _owner: Tensor, ptr: Tensor, radius: float, variance: float
) -> None:
    check_clouds(ptr, len(coord))
    buckets = bucketed(coord.float(), ptr.numpy())
    clouds = np.arange(len(ptr) - 1).repeat(np.diff(buckets.firsts))
    _density_kernel[len(clouds), _BUCKETS](
        out, *buckets, clouds, ptr, np.float32(radius * radius), np.float32(-0.5 / variance),
        scratch(7, len(clouds) + LANES), np.arange(LANES, dtype=np.float32),
    )  # fmt: skip


@helper
def _list_near(near, boxes, own, low, high, limit):
    """Copies the boxes from `low` to `high` that come within reach of box `own`, above their numbers. Counts them."""
    count = 0
    for first in range(low, high, LANES):
        squared = splat(0)
        for axis in range(3):
            gap = larger(
                load(boxes, axis, first) - boxes[3 + axis, own], boxes[axis, own] - load(boxes, 3 + axis, first)
            )
            squared += larger(gap, splat(0)) * larger(gap, splat(0))
        within = lane_bits(squared < limit)
        while within:
            bucket, within = first + lowest_bit(within), within & within - 1
            for row in range(6):
                near[row, count] = boxes[row, bucket]
            near[6, count], count = bucket - low, count + 1
    return count


@Kernel
def _density_kernel(task, out, points, rows, boxes, firsts, size, clouds, ptr, limit, rate, near, lanes):
    near = near[task.thread]
    for bucket in range(task.start, task.stop):
        cloud = clouds[bucket]
        low, end = firsts[cloud], firsts[cloud] * size + ptr[cloud + 1] - ptr[cloud]
        count = _list_near(near, boxes, bucket, low, firsts[cloud + 1], limit)
        for place in range(bucket * size, min(end, (bucket + 1) * size)):
            x, y, z, total = points[0, place], points[1, place], points[2, place], splat(0)
            for first in range(0, count, LANES):
                within = lane_bits(to_boxes(near, first, x, y, z) < limit) & (1 << min(LANES, count - first)) - 1
                while within:
                    start, within = (low + int(near[6, first + lowest_bit(within)])) * size, within & within - 1
                    for column in range(start, min(end, start + size), LANES):
                        squared = where(load(lanes, 0, 0) < end - column, to_points(points, column, x, y, z), limit)
                        total += where(squared < limit, exp(squared * rate), 0)
            out[rows[place]] = lane_sum(total)
