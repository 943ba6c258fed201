"""A few nearest points, for input features and for carrying votes to the points that a network has not seen."""

import numpy as np

from sparsefuse.ops.cpu.buckets import bucketed, larger, to_boxes, to_points
from sparsefuse.ops.cpu.runtime import Kernel, helper, scratch
from sparsefuse.ops.cpu.simd import LANES, lane_bits, lane_max, load, lowest_bit, splat, store

_QUERIES = 512  # in a task


def few_nearest(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """The `k` rows of float32 `points` [N, 3] nearest to each of `queries` [Q, 3], nearest first: int32 [Q, k]."""
    out = np.zeros((len(queries), k), np.int32)
    if len(queries):
        own = bucketed(np.ascontiguousarray(points, np.float32), np.array([0, len(points)]))
        _nearest_kernel[len(queries), _QUERIES](
            out, np.ascontiguousarray(queries, np.float32), own.points, own.rows, own.boxes, own.size, len(points),
            scratch(own.boxes.shape[1]), scratch(k + LANES),
        )  # fmt: skip
    return out


@helper
def _visit(found, distances, points, rows, start, end, x, y, z):
    """Merges the points from `start` to `end` into the sorted candidates, and returns the last one's distance."""
    last = len(found) - 1
    for first in range(start, end, LANES):
        squared = to_points(points, first, x, y, z)
        nearer = lane_bits(squared < distances[last]) & (1 << min(LANES, end - first)) - 1
        if not nearer:
            continue
        if last == 0:  # a last bucket's spare lanes repeat an earlier one
            nearer &= lane_bits(squared == -lane_max(0 - squared))
        store(distances, 0, last + 1, squared)
        while nearer:
            lane, nearer = lowest_bit(nearer), nearer & nearer - 1
            distance, rank = distances[last + 1 + lane], last
            if distance < distances[last]:
                while rank > 0 and distances[rank - 1] > distance:
                    distances[rank], found[rank] = distances[rank - 1], found[rank - 1]
                    rank -= 1
                distances[rank], found[rank] = distance, rows[first + lane]
    return distances[last]


@Kernel
def _nearest_kernel(task, out, queries, points, rows, boxes, size, count, gaps, distances):
    """The nearest boxes go first, which leaves few others within reach."""
    gaps, distances = gaps[task.thread], distances[task.thread]
    for query in range(task.start, task.stop):
        x, y, z, least = queries[query, 0], queries[query, 1], queries[query, 2], splat(-np.inf)
        for first in range(0, len(gaps), LANES):
            squared = to_boxes(boxes, first, x, y, z)
            store(gaps, 0, first, squared)
            least = larger(least, 0 - squared)
        for rank in range(out.shape[1]):
            distances[rank] = np.inf
        closest, reach = -lane_max(least), np.float32(np.inf)
        for is_first_round in (True, False):
            for first in range(0, len(gaps), LANES):
                own = load(gaps, 0, first)
                wanted = (
                    lane_bits(own == closest) if is_first_round else lane_bits(own > closest) & lane_bits(own < reach)
                )
                while wanted:
                    bucket, wanted = first + lowest_bit(wanted), wanted & wanted - 1
                    if gaps[bucket] < reach:
                        end = min(count, (bucket + 1) * size)
                        reach = _visit(out[query], distances, points, rows, bucket * size, end, x, y, z)
