"""Farthest-point sampling (FPS).

A new sample can only lower distances in a bucket whose box is nearer to it than the bucket's largest distance, so the
other buckets are skipped.
"""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.buckets import build_buckets, fast_max, sq_dist_to_boxes, sq_dist_to_points
from sparsefuse.ops.cpu.groups import check_ptr
from sparsefuse.ops.cpu.runtime import Kernel, helper
from sparsefuse.ops.cpu.simd import (
    LANES,
    clear_lowest_bit,
    first_lanes,
    lane_bits,
    lane_max,
    load,
    lowest_bit,
    splat,
    store,
    where,
)


def farthest(out: Tensor, coord: Tensor, ptr: Tensor, _count: int) -> None:
    check_ptr(ptr, len(coord))
    buckets = build_buckets(coord, ptr.numpy())
    min_dist = np.full(len(buckets.rows), -1, np.float32)
    bucket_max = np.full(buckets.bucket_ptr[-1], -1, np.float32)
    _sample_kernel[len(out), 1](out.fill_(-1), min_dist, bucket_max, *buckets, ptr)


@helper
def _lower_distances(min_dist, points, start, size, x, y, z):
    """Updates one bucket's `min_dist` for the new sample at (x, y, z), and returns the bucket's new maximum."""
    largest = splat(-1)
    for first in range(start, start + size, LANES):
        squared = sq_dist_to_points(points, first, x, y, z)
        before = load(min_dist, 0, first)
        lowered = where(squared < before, squared, before)
        store(min_dist, 0, first, lowered)
        largest = fast_max(largest, lowered)
    return lane_max(largest)


@helper
def _find_farthest(distance, min_dist, bucket_max, rows, low, high, size):
    """Returns the index of a point in buckets `low` to `high` whose `min_dist` equals `distance`.

    A tie goes to the point with the lowest input row.
    """
    found = -1
    for first in range(low, high, LANES):
        matching_buckets = lane_bits(load(bucket_max, 0, first) == distance)
        while matching_buckets:
            start = (first + lowest_bit(matching_buckets)) * size
            matching_buckets = clear_lowest_bit(matching_buckets)
            for column in range(start, start + size, LANES):
                matching_points = lane_bits(load(min_dist, 0, column) == distance)
                while matching_points:
                    point = column + lowest_bit(matching_points)
                    matching_points = clear_lowest_bit(matching_points)
                    if found < 0 or rows[point] < rows[found]:
                        found = point
    return found


@Kernel
def _sample_kernel(task, out, min_dist, bucket_max, points, rows, boxes, bucket_ptr, size, ptr):
    """A task samples one cloud.

    `min_dist` is each point's squared distance to its nearest sample, or -1 once it is a sample itself. `bucket_max` is
    the largest `min_dist` in each bucket.
    """
    low = bucket_ptr[task.id]
    high = bucket_ptr[task.id + 1]
    count = ptr[task.id + 1] - ptr[task.id]
    distance = np.float32(np.inf)
    end = low + (count + size - 1) // size
    for point in range(low * size, low * size + count):
        min_dist[point] = distance
    for bucket in range(low, end):
        bucket_max[bucket] = distance
    for step in range(min(out.shape[1], count)):
        point = _find_farthest(distance, min_dist, bucket_max, rows, low, high, size)
        out[task.id, step], min_dist[point] = rows[point], -1
        x, y, z = points[0, point], points[1, point], points[2, point]
        best = splat(-1)
        for first in range(low, end, LANES):
            too_far = lane_bits(sq_dist_to_boxes(boxes, first, x, y, z) > load(bucket_max, 0, first))
            to_update = ~too_far & first_lanes(min(LANES, end - first))
            while to_update:
                bucket = first + lowest_bit(to_update)
                to_update = clear_lowest_bit(to_update)
                bucket_max[bucket] = _lower_distances(min_dist, points, bucket * size, size, x, y, z)
            best = fast_max(best, load(bucket_max, 0, first))
        distance = lane_max(best)
