"""A scan of any size on disk, handed out in tiles that fit a memory budget."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from sparsefuse.data import IGNORE, Blocks, Room
from sparsefuse.data.room import pack
from sparsefuse.data.scan_inputs import MAX_SCAN_EXTENT, ScanInputs
from sparsefuse.errors import InputError

_SIDE = 1 << 31  # a cell's key is x·_SIDE + y


class Tile(NamedTuple):
    room: Room  # its own points, and all that the blocks which reach them hold
    own: np.ndarray  # bool [N]
    region: np.ndarray  # [2, 2]: the lowest and highest x and y of its own points


class TiledScan:
    """Points in `folder`, each chunk of them sorted into square cells. Only one chunk or one tile is ever in memory."""

    def __init__(self, name: str, chunks: Iterable[ScanInputs], blocks: Blocks, folder: Path) -> None:
        self.name, self._file = name, folder / "cells"
        self._margin = blocks.size + blocks.padding + 0.01  # from a point to the far side of a block that labels it
        self._cell = self._margin / 2
        low, high, sizes = np.full(3, np.inf), np.full(3, -np.inf), []
        with self._file.open("w+b") as file:
            for chunk in filter(lambda chunk: len(chunk.rows), chunks):
                columns = chunk.coord.T
                low, high = np.minimum(low, [c.min() for c in columns]), np.maximum(high, [c.max() for c in columns])
                points = pack(chunk.coord, "<f8", chunk.rows, IGNORE, chunk.color, chunk.normal, chunk.fields)
                points.tofile(file)
                sizes.append(len(points))
                self._dtype = points.dtype
            self.size, self.low, self.extent = sum(sizes), low, high - low
            if self.size and self.extent.max() > MAX_SCAN_EXTENT:
                raise InputError(
                    f"{name} is {self.extent.max():.3g} m long, past {MAX_SCAN_EXTENT:.0g}: it has a stray point, "
                    "or is not in metres (see --unit)"
                )
            runs, start = [np.empty((0, 3), np.int64)], 0
            for size in sizes:  # the lowest corner, where cells start, is only known now
                points = self._read(file, start, size)
                points["coord"] -= low
                keys = self._keys(points)
                order = keys.argsort(kind="stable")
                file.seek(start * self._dtype.itemsize)
                points.take(order).tofile(file)
                keys, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
                runs.append(np.column_stack([keys, firsts + start, counts]))
                start += size
        keys, self._starts, self._counts = np.concatenate(runs).T
        self._cells = np.column_stack(np.divmod(keys, _SIDE))  # of each run

    def tiles(self, limit: int) -> Iterator[Tile]:
        """Each point is some tile's own once. No tile holds more than `limit` points."""
        everything = np.arange(len(self._counts))
        plan = list(self._split(everything, everything, limit)) if self.size else []  # refuses before any work is done
        for low, high, runs in plan:
            points = self._load(runs)
            x, y = (points["coord"][:, axis] for axis in (0, 1))
            first, last = low * self._cell - self._margin, (high + 1) * self._cell + self._margin
            points = points[(x >= first[0]) & (x <= last[0]) & (y >= first[1]) & (y <= last[1])]
            room = Room.from_points(self.name, points, self.extent)
            x, y = np.divmod(self._keys(room.points), _SIDE)
            own = (x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1])
            del points, x, y
            yield Tile(room, own, np.stack([low, high + 1]) * self._cell)

    def _split(self, own: np.ndarray, near: np.ndarray, limit: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Halves a set of runs until it fits with its margin of two cells. Gives each part's end cells and its runs."""
        low, high = self._cells[own].min(0), self._cells[own].max(0)
        near = near[((self._cells[near] >= low - 2) & (self._cells[near] <= high + 2)).all(1)]
        count = self._counts[near].sum()
        is_sparse = np.prod(high - low + 1.0) > 64 + 16 * len(own)  # its empty blocks would cost more than its points
        if count <= limit and not is_sparse:
            yield low, high, near
        elif (low == high).all():
            raise BudgetError(count / limit)
        else:
            axis = (high - low).argmax()
            lower = self._cells[own, axis] <= (low[axis] + high[axis]) // 2
            yield from self._split(own[lower], near, limit)
            yield from self._split(own[~lower], near, limit)

    def _keys(self, points: np.ndarray) -> np.ndarray:
        x, y = ((points["coord"][:, axis] / self._cell).astype(np.int64) for axis in (0, 1))
        return x * _SIDE + y

    def _load(self, runs: np.ndarray) -> np.ndarray:
        points, end = np.empty(self._counts[runs].sum(), self._dtype), 0
        with self._file.open("rb") as file:
            for start, count in zip(self._starts[runs].tolist(), self._counts[runs].tolist(), strict=True):
                points[end : (end := end + count)] = self._read(file, start, count)
        return points

    def _read(self, file: BinaryIO, start: int, count: int) -> np.ndarray:
        file.seek(start * self._dtype.itemsize)
        return np.fromfile(file, self._dtype, count)


class BudgetError(Exception):
    """One block's neighbourhood holds this many times the points that a tile may."""
