"""Nearest neighbours among NumPy points."""

import numpy as np

# Loaded after torch, pykdtree shares its OpenMP threads. On a pool of its own it would hang a forked loader worker.
import torch  # noqa: F401
from pykdtree.kdtree import KDTree

_CHUNK = 1 << 22  # distances asked for at a time


def nearest_rows(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """The `k` rows of `points` [N, 3] nearest to each of `queries` [Q, 3], nearest first: uint32 [Q, k], k <= N."""
    return KDTree(points).query(queries, k, sqr_dists=True)[1].reshape(-1, k)


def gaussian_density(points: np.ndarray, radius: float, variance: float) -> np.ndarray:
    """`Σ exp(−d² / 2·variance)` over the points within `radius` of each point: [N, 3] -> [N]."""
    tree, density = KDTree(points), np.empty(len(points), points.dtype)
    unsure, k = np.arange(len(points)), 32
    while len(unsure):  # the tree wants a count, so the points that fill theirs are asked again
        k, full = min(k, len(points)), []
        for rows in np.array_split(unsure, -(-len(unsure) * k // _CHUNK)):
            found = tree.query(points[rows], k, distance_upper_bound=radius, sqr_dists=True)[0].reshape(-1, k)
            density[rows] = np.exp(found * (-0.5 / variance)).sum(1)
            full.append(rows[np.isfinite(found[:, -1]) & (k < len(points))])
        unsure, k = np.concatenate(full), 4 * k
    return density
