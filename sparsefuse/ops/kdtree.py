"""Nearest neighbours and densities of NumPy points, through a k-d tree."""

import numpy as np

# Loaded after torch, pykdtree shares its OpenMP threads. On a pool of its own it would hang a forked loader worker.
import torch  # noqa: F401
from pykdtree.kdtree import KDTree

from sparsefuse.ops.dispatch import cdiv

_CHUNK = 1 << 22  # the number of distances that one query to the tree returns


def nearest_rows(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """The `k` rows of `points` [N, 3] nearest to each of `queries` [Q, 3], nearest first: uint32 [Q, k], k <= N."""
    return KDTree(points).query(queries, k, sqr_dists=True)[1].reshape(-1, k)


def gaussian_density(points: np.ndarray, radius: float, variance: float) -> np.ndarray:
    """`Σ exp(−d² / 2·variance)` over the points within `radius` of each point: [N, 3] -> [N]."""
    tree, density = KDTree(points), np.empty(len(points), points.dtype)
    pending, k = np.arange(len(points)), 32
    # The tree needs a neighbour count, so points with k neighbours inside the radius are queried again with more.
    while len(pending):
        k, saturated = min(k, len(points)), []
        num_chunks = cdiv(len(pending) * k, _CHUNK)
        for rows in np.array_split(pending, num_chunks):
            distance_sq = tree.query(points[rows], k, distance_upper_bound=radius, sqr_dists=True)[0].reshape(-1, k)
            density[rows] = np.exp(distance_sq * (-0.5 / variance)).sum(1)
            saturated.append(rows[np.isfinite(distance_sq[:, -1]) & (k < len(points))])
        pending, k = np.concatenate(saturated), 4 * k
    return density
