"""A sparse index of square cells in plan view. Only cells that hold points are listed, so empty space is free."""

from dataclasses import dataclass

import numpy as np
import torch

from sparsefuse.ops.kdtree import nearest_rows
from sparsefuse.ops.keys import sort_keys

_AXIS_BITS = 31  # of a cell's key, for its y. Its x lies above them.
_POINTS_PER_CELL = 128
_MIN_CELL_SIZE = 1 / 64  # metres


@dataclass(frozen=True)
class CellIndex:
    """Runs of consecutive rows that lie in one cell, sorted by cell. A cell has one for each chunk that reaches it."""

    cell_size: float
    runs: np.ndarray  # int64 [3, R]: each run's cell key, its first row and its number of rows

    @classmethod
    def from_runs(cls, cell_size: float, runs: np.ndarray) -> "CellIndex":
        return cls(cell_size, runs.take(runs[0].argsort(kind="stable"), axis=1))

    @property
    def counts(self) -> np.ndarray:
        return self.runs[2]

    @property
    def cells(self) -> np.ndarray:
        """The x and y of each run's cell, int64 [R, 2]."""
        return np.column_stack(np.divmod(self.runs[0], 1 << _AXIS_BITS))

    def near(self, centre: np.ndarray, radius: float) -> np.ndarray:
        """The rows of every cell that touches the square of that half-side around `centre` [2]: int64 [M]."""
        corners = (centre + np.array([[-1], [1]]) * (radius + 1e-3)) // self.cell_size
        (x0, y0), (x1, y1) = corners.clip(0, (1 << _AXIS_BITS) - 2).astype(np.int64)
        keys, x = self.runs[0], np.arange(x0, x1 + 1) << _AXIS_BITS
        first, end = keys.searchsorted(x + y0), keys.searchsorted(x + y1 + 1)
        _, starts, counts = self.runs[:, join_ranges(first, end - first)]
        return join_ranges(starts, counts)


def sort_by_cell(coord: np.ndarray, cell_size: float) -> tuple[np.ndarray, np.ndarray]:
    """The order that puts each cell's points [N, 3] together, and the runs [3, R] that they then make."""
    x, y = (np.divide(coord[:, axis], cell_size, dtype=np.float64).astype(np.int64) for axis in (0, 1))
    depth = int(y.max()) + 1  # the sort takes fewer passes on short keys
    keys, order = (
        t.numpy() for t in sort_keys(torch.from_numpy(x * depth + y), int((x.max() + 1) * depth).bit_length())
    )
    starts = np.flatnonzero(np.diff(keys, prepend=-1) != 0)
    x, y = np.divmod(keys[starts], depth)
    return order, np.stack([(x << _AXIS_BITS) + y, starts, np.diff(starts, append=len(keys))])


def choose_cell_size(coord: np.ndarray) -> float:
    """The side of a cell that holds about a hundred of these points [N, 3], where they are of their usual density."""
    neighbors = min(8, len(coord) - 1)
    some = coord[np.random.default_rng(0).choice(len(coord), min(len(coord), 512), replace=False)] * [1, 1, 0]
    radius = np.median(np.linalg.norm(some[nearest_rows(some, some, neighbors + 1)[:, -1]] - some, axis=1))
    area_per_point = np.pi * radius**2 / max(1, neighbors) * len(some) / len(coord)
    return max(_MIN_CELL_SIZE, float(np.sqrt(_POINTS_PER_CELL * area_per_point)))


def join_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, end to end."""
    numbers = np.repeat(starts - (counts.cumsum() - counts), counts)
    numbers += np.arange(len(numbers))
    return numbers
