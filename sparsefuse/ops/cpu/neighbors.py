"""kNN for a small k, used for input features and to carry votes to the points that a network has not seen."""

import numpy as np

from sparsefuse.ops.cpu.buckets import build_buckets, fast_max, sq_dist_to_boxes, sq_dist_to_points
from sparsefuse.ops.cpu.runtime import Kernel, helper, scratch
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
)

_TASK_QUERIES = 512


def nearest_neighbors(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """Finds the `k` rows of `points` [N, 3] nearest to each of `queries` [Q, 3], nearest first: int32 [Q, k]."""
    out = np.zeros((len(queries), k), np.int32)
    if len(queries):
        buckets = build_buckets(np.ascontiguousarray(points, np.float32), np.array([0, len(points)]))
        _nearest_kernel[len(queries), _TASK_QUERIES](
            out, np.ascontiguousarray(queries, np.float32), buckets.points, buckets.rows, buckets.boxes, buckets.size,
            len(points), scratch(buckets.boxes.shape[1]), scratch(k + LANES),
        )  # fmt: skip
    return out


@helper
def _search_bucket(found, distances, points, rows, start, end, x, y, z):
    """Inserts the points from `start` to `end` into the sorted k best so far, and returns the k-th squared distance.

    `found` holds their rows and `distances` their squared distances, followed by scratch space for one vector.
    """
    last = len(found) - 1
    for first in range(start, end, LANES):
        squared = sq_dist_to_points(points, first, x, y, z)
        nearer = lane_bits(squared < distances[last]) & first_lanes(min(LANES, end - first))
        if not nearer:
            continue
        if last == 0:  # for k = 1 only the minimum matters; padding lanes repeat a valid point, so cannot lower it
            nearer &= lane_bits(squared == -lane_max(0 - squared))
        store(distances, 0, last + 1, squared)
        while nearer:
            lane = lowest_bit(nearer)
            nearer = clear_lowest_bit(nearer)
            distance = distances[last + 1 + lane]
            rank = last
            if distance < distances[last]:
                while rank > 0 and distances[rank - 1] > distance:
                    distances[rank], found[rank] = distances[rank - 1], found[rank - 1]
                    rank -= 1
                distances[rank], found[rank] = distance, rows[first + lane]
    return distances[last]


@Kernel
def _nearest_kernel(task, out, queries, points, rows, boxes, size, count, box_distances, distances):
    """The first round searches the nearest boxes, which leaves few others within the k-th distance for the second."""
    box_distances = box_distances[task.thread]
    distances = distances[task.thread]
    for query in range(task.start, task.stop):
        x, y, z = queries[query, 0], queries[query, 1], queries[query, 2]
        negated_min = splat(-np.inf)
        for first in range(0, len(box_distances), LANES):
            squared = sq_dist_to_boxes(boxes, first, x, y, z)
            store(box_distances, 0, first, squared)
            negated_min = fast_max(negated_min, 0 - squared)
        for rank in range(out.shape[1]):
            distances[rank] = np.inf
        closest = -lane_max(negated_min)
        kth_distance = np.float32(np.inf)
        for is_first_round in (True, False):
            for first in range(0, len(box_distances), LANES):
                squared_to_boxes = load(box_distances, 0, first)
                if is_first_round:
                    to_search = lane_bits(squared_to_boxes == closest)
                else:
                    to_search = lane_bits(squared_to_boxes > closest) & lane_bits(squared_to_boxes < kth_distance)
                while to_search:
                    bucket = first + lowest_bit(to_search)
                    to_search = clear_lowest_bit(to_search)
                    if box_distances[bucket] < kth_distance:
                        end = min(count, (bucket + 1) * size)
                        kth_distance = _search_bucket(out[query], distances, points, rows, bucket * size, end, x, y, z)
