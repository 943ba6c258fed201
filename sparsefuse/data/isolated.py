"""Finding isolated points: lone returns and small clusters that lie far from the rest, for the density around them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sparsefuse.ops import Window
from sparsefuse.ops.cpu.components import connected_components
from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kdtree import KDTree
from sparsefuse.ops.keys import Box, unique_coords
from sparsefuse.structures import Grid, Sites

SPACINGS_PER_CUBE = 6  # along a cube's side, on a surface of the scan's usual density
CONTEXT_CUBES = 32  # how far around a point the others matter, in cubes

_MAX_CLUSTER_POINTS = 300
_MAX_CLUSTER_SHARE = 0.01  # of the scan's points
_GAP_SPACINGS = 10.0  # from which a single point is isolated
_NEIGHBORS = 192  # the cubes around a cluster whose spacing it is judged by
_SPACING_QUANTILE = 0.3  # of theirs, since many may be stray points too
_LINE_NEIGHBORS = 12
_LINE_COSINE = np.cos(np.radians(3))
_LINE_REACH = 16  # cubes
_QUERY_CUBES = 2048


class Cubes(NamedTuple):
    """The occupied cubes of a lattice, in rising order."""

    cells: np.ndarray  # int64 [V, 4], as (0, x, y, z)
    points: np.ndarray  # float64 [V, 3]: one point of each, in cube sides
    counts: np.ndarray  # int64 [V]


def cubes_of(coord: np.ndarray, cube_side: float, counts: np.ndarray | None = None) -> tuple[Cubes, np.ndarray]:
    """The cubes of the points [N, 3], and each point's cube [N]. A point may stand for `counts` [N] of them."""
    cells = np.zeros((len(coord), 4), np.int64)
    for axis in range(3):
        cells[:, 1 + axis] = np.floor(np.divide(coord[:, axis], cube_side, dtype=np.float64))
    coords = torch.from_numpy(cells)
    unique, inverse = (values.numpy() for values in unique_coords(coords, Box.around(coords)))
    one_point = np.empty(len(unique), np.int64)
    one_point[inverse] = np.arange(len(coord))
    points = np.divide(coord[one_point], cube_side, dtype=np.float64)
    return Cubes(unique, points, np.bincount(inverse, counts).astype(np.int64)), inverse


def merged_cubes(parts: Sequence[Cubes]) -> Cubes:
    if len(parts) == 1:
        return parts[0]
    _, points, counts = map(np.concatenate, zip(*parts, strict=True))
    return cubes_of(points, 1.0, counts)[0]


def is_isolated(occupied: Cubes, scan_points: int) -> np.ndarray:
    """Bool [V], for the cubes of a scan of `scan_points`, or of one part of it.

    Cubes that touch form a cluster. A small one is isolated if, for some n, it and its nearest points are only n within
    `10·spacing·n^¼`, at the spacing of the points around. A piece of a wire is not: it lies in line with three others.
    """
    cells, cubes, counts = occupied
    grid = Grid(Sites(torch.from_numpy(cells)), ordered=True)
    cluster = connected_components(grid.link(grid, Window.of(3)).down().rows)
    cluster_size = np.bincount(cluster, counts)[cluster]
    max_size = min(_MAX_CLUSTER_POINTS, _MAX_CLUSTER_SHARE * scan_points)
    is_isolated_cluster = cluster_size <= max_size  # until one of its cubes is found not to be
    small = np.flatnonzero(is_isolated_cluster)
    if len(small) == 0:
        return is_isolated_cluster

    spacing = np.maximum(counts**-0.5, 1 / SPACINGS_PER_CUBE)
    tree = KDTree(cubes)
    if len(cubes) > 1:
        spacing[small] = np.maximum(spacing[small], tree.query(cubes[small], 2)[0][:, 1])
    for own in np.array_split(small, cdiv(len(small), _QUERY_CUBES)):
        distances, around = (
            found.reshape(len(own), -1) for found in tree.query(cubes[own], min(_NEIGHBORS, len(cubes)))
        )
        if len(cubes) > _NEIGHBORS / 2:
            local_spacing = np.quantile(spacing[around], _SPACING_QUANTILE, axis=1, method="lower", keepdims=True)
        else:  # there may be nothing but stray points to judge by
            local_spacing = np.array(1 / SPACINGS_PER_CUBE)
        is_other = cluster[around] != cluster[own, None]
        other_counts = counts[around] * is_other
        nearer = cluster_size[own, None] + other_counts.cumsum(1) - other_counts
        # Where sampling is poorer than usual, more of what is real goes unseen, so the gap grows faster than it.
        least_gap = _GAP_SPACINGS * local_spacing * (local_spacing * SPACINGS_PER_CUBE) ** (1 / 3) * nearer**0.25
        is_past_gap = is_other & (nearer <= max_size) & (distances > least_gap)
        is_alone = is_past_gap.any(1) | ((len(cubes) <= _NEIGHBORS) & (counts.sum() <= max_size))
        is_thin = is_other & (counts[around] <= 2 * SPACINGS_PER_CUBE) & (distances < _LINE_REACH)
        is_isolated_cluster[cluster[own[~is_alone | _lies_on_line(cubes, own, around, is_thin)]]] = False
    return is_isolated_cluster[cluster]


def _lies_on_line(cubes: np.ndarray, own: np.ndarray, around: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
    """Whether three of the nearest usable cubes lie spread along a line through a cube: [n], [n, K], [n, K] -> [n]."""
    chosen = np.argsort(~is_usable, axis=1, kind="stable")[:, :_LINE_NEIGHBORS]
    offsets = cubes[np.take_along_axis(around, chosen, 1)] - cubes[own, None]
    offsets *= np.take_along_axis(is_usable, chosen, 1)[..., None]
    distances = np.linalg.norm(offsets, axis=2).clip(1e-9)
    along = offsets @ offsets.transpose(0, 2, 1) / distances[:, :, None]  # [n, line, cube]
    is_in_line = abs(along) > _LINE_COSINE * distances[:, None]
    reaches_back = (is_in_line & (along < distances[:, :, None] / 2)).any(2)  # so they are not one far clump
    return ((is_in_line.sum(2) >= 3) & reaches_back).any(1)
