"""A sparse index of square cells in plan view. Only cells that hold points are listed, so empty space is free."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, log2
from typing import NamedTuple

import numpy as np
import torch

from sparsefuse.ops.cpu.windows import RANK_BITS, cell_keys
from sparsefuse.ops.kdtree import nearest_rows
from sparsefuse.ops.keys import sort_keys

_AXIS_BITS = 31  # of a cell's key, for its y. Its x lies above them.
_POINTS_PER_CELL = 128
_MIN_CELL_SIZE = 1 / 64  # metres


class Tile(NamedTuple):
    """A rectangle of cells, with a margin of others around it."""

    runs: np.ndarray  # int64, rising: those of the cell index that the tile holds
    is_inner: np.ndarray  # bool, for each of them: whether it lies inside the margin
    num_points: int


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

    def cells_of(self, runs: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The x and y of those runs' cells, int64 [R, 2]."""
        return np.column_stack(np.divmod(self.runs[0, runs], 1 << _AXIS_BITS))

    def near(self, centre: np.ndarray, radius: float) -> np.ndarray:
        """The rows of every cell that touches the square of that half-side around `centre` [2]: int64 [M]."""
        corners = (centre + np.array([[-1], [1]]) * (radius + 1e-3)) // self.cell_size
        (x0, y0), (x1, y1) = corners.clip(0, (1 << _AXIS_BITS) - 2).astype(np.int64)
        keys, x = self.runs[0], np.arange(x0, x1 + 1) << _AXIS_BITS
        first, end = keys.searchsorted(x + y0), keys.searchsorted(x + y1 + 1)
        _, starts, counts = self.runs[:, join_ranges(first, end - first)]
        return join_ranges(starts, counts)

    def tiles(self, margin: float, max_points: int, min_side: float) -> list[Tile]:
        """Each run is an inner one of one tile. A tile holds over `max_points` only if it is down to `min_side`."""
        cells, margin_cells = self.cells_of(), ceil(margin / self.cell_size)

        def split(inner: np.ndarray, around: np.ndarray) -> Iterator[Tile]:
            low, high = cells[inner].min(0), cells[inner].max(0)
            around = around[((cells[around] >= low - margin_cells) & (cells[around] <= high + margin_cells)).all(1)]
            num_points, axis = int(self.counts[around].sum()), (high - low).argmax()
            if num_points <= max_points or (high - low)[axis] * self.cell_size < min_side:
                yield Tile(around, np.isin(around, inner), num_points)
            else:
                is_lower = cells[inner, axis] <= (low[axis] + high[axis]) // 2
                yield from split(inner[is_lower], around)
                yield from split(inner[~is_lower], around)

        return list(split(np.arange(len(cells)), np.arange(len(cells))))

    def pieces(self, runs: np.ndarray, points: int) -> list[np.ndarray]:
        """Positions in `runs`, in consecutive groups of about that many points."""
        piece_of_run = self.counts[runs].cumsum() // max(1, points)
        return np.split(np.arange(len(runs)), np.flatnonzero(np.diff(piece_of_run)) + 1)

    def without(self, rows: np.ndarray) -> "CellIndex":
        """This index with those rows left out. It must list every row up to its last."""
        keys, starts, counts = self.runs[:, self.runs[1].argsort()]
        edges = np.unique(np.r_[starts, starts[-1] + counts[-1], rows, rows + 1])
        pieces = np.stack([keys[starts.searchsorted(edges[:-1], "right") - 1], edges[:-1], np.diff(edges)])
        return CellIndex.from_runs(self.cell_size, pieces[:, ~np.isin(edges[:-1], rows)])

    def unlisted(self, num_rows: int) -> np.ndarray:
        """The rows below `num_rows` that are in no run, int64 [M]."""
        _, starts, counts = self.runs[:, self.runs[1].argsort()]
        ends = np.r_[0, starts + counts]
        return join_ranges(ends, np.r_[starts, num_rows] - ends)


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


def one_in_each_cube(
    coord: np.ndarray, rows: np.ndarray, hashes: np.ndarray, corner: np.ndarray, side: float
) -> np.ndarray:
    """The position in `rows` of each cube's point with the lowest hash, in the order of the cubes."""
    keys = cell_keys(coord, rows, hashes, corner, side, is_cube=True)
    order = keys.argsort()
    return order[np.flatnonzero(np.diff(keys[order] >> RANK_BITS, prepend=~np.uint64(0)))]


def plan_spacing(coord: np.ndarray) -> float:
    """The side of the square that each of these points [N, 3] has to itself in plan view, at their usual density."""
    neighbors = min(8, len(coord) - 1)
    some = coord[np.sort(np.random.default_rng(0).choice(len(coord), min(len(coord), 1024), replace=False))] * [1, 1, 0]
    radius = np.median(np.linalg.norm(some[nearest_rows(some, some, neighbors + 1)[:, -1]] - some, axis=1))
    area_per_point = np.pi * radius**2 / max(1, neighbors) * len(some) / len(coord)
    return float(np.sqrt(area_per_point))


def usual_spacing(parts: Sequence[tuple[float, int]]) -> float:
    """The median over points, from each part's `plan_spacing` and size. Rounding hides the points' order."""
    spacings, counts = zip(*sorted(parts), strict=True)
    median = spacings[np.cumsum(counts).searchsorted(sum(counts) / 2)]
    return 2 ** (round(4 * log2(median)) / 4) if median else 0.0


def choose_cell_size(spacing: float) -> float:
    """The side of a cell that holds about a hundred points of that `plan_spacing`."""
    return max(_MIN_CELL_SIZE, spacing * _POINTS_PER_CELL**0.5)


def join_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, end to end."""
    numbers = np.repeat(starts - (counts.cumsum() - counts), counts)
    numbers += np.arange(len(numbers))
    return numbers
