"""Farthest-point sampling. A new sample can only lower distances in a bucket that is nearer than its largest one."""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.buckets import bucketed, larger, to_boxes, to_points
from sparsefuse.ops.cpu.groups import check_clouds
from sparsefuse.ops.cpu.runtime import Kernel, helper
from sparsefuse.ops.cpu.simd import LANES, lane_bits, lane_max, load, lowest_bit, splat, store, where


def farthest(out: Tensor, coord: Tensor, ptr: Tensor, _count: int) -> None:
    check_clouds(ptr, len(coord))
    buckets = bucketed(coord, ptr.numpy())
    nearest, largest = np.full(len(buckets.rows), -1, np.float32), np.full(buckets.firsts[-1], -1, np.float32)
    _sample_kernel[len(out), 1](out.fill_(-1), nearest, largest, *buckets, ptr)


@helper
def _lower_distances(nearest, points, start, size, x, y, z):
    """Of one bucket, for a new sample. Returns their largest."""
    largest = splat(-1)
    for first in range(start, start + size, LANES):
        squared, before = to_points(points, first, x, y, z), load(nearest, 0, first)
        lowered = where(squared < before, squared, before)
        store(nearest, 0, first, lowered)
        largest = larger(largest, lowered)
    return lane_max(largest)


@helper
def _lowest_row_at(distance, nearest, largest, rows, low, high, size):
    """The place of the lowest row among the points of buckets `low` to `high` at that distance from the sample."""
    found = -1
    for first in range(low, high, LANES):
        holders = lane_bits(load(largest, 0, first) == distance)
        while holders:
            start, holders = (first + lowest_bit(holders)) * size, holders & holders - 1
            for column in range(start, start + size, LANES):
                lanes = lane_bits(load(nearest, 0, column) == distance)
                while lanes:
                    place, lanes = column + lowest_bit(lanes), lanes & lanes - 1
                    if found < 0 or rows[place] < rows[found]:
                        found = place
    return found


@Kernel
def _sample_kernel(task, out, nearest, largest, points, rows, boxes, firsts, size, ptr):
    """`nearest` is each point's squared distance to the sample, or -1 once it is taken. `largest` is each bucket's."""
    low, high, count = firsts[task.number], firsts[task.number + 1], ptr[task.number + 1] - ptr[task.number]
    distance, end = np.float32(np.inf), low + (count + size - 1) // size
    for place in range(low * size, low * size + count):
        nearest[place] = distance
    for bucket in range(low, end):
        largest[bucket] = distance
    for step in range(min(out.shape[1], count)):
        place = _lowest_row_at(distance, nearest, largest, rows, low, high, size)
        out[task.number, step], nearest[place] = rows[place], -1
        x, y, z, best = points[0, place], points[1, place], points[2, place], splat(-1)
        for first in range(low, end, LANES):
            near = (
                ~lane_bits(to_boxes(boxes, first, x, y, z) > load(largest, 0, first))
                & (1 << min(LANES, end - first)) - 1
            )
            while near:
                bucket, near = first + lowest_bit(near), near & near - 1
                largest[bucket] = _lower_distances(nearest, points, bucket * size, size, x, y, z)
            best = larger(best, load(largest, 0, first))
        distance = lane_max(best)
