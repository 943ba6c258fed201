"""A scan of any size on disk, handed out in tiles that fit a memory budget."""

from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from sparsefuse.data import IGNORE, Blocks, Room
from sparsefuse.data.room import pack
from sparsefuse.data.scan_inputs import MAX_SCAN_EXTENT, ScanInputs
from sparsefuse.errors import InputError
from sparsefuse.ops.keys import sort_keys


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
                file.write(points.view(np.uint8).data)
                sizes.append(len(points))
                self._dtype = points.dtype
            self.size, self.low, self.extent = sum(sizes), low, high - low
            if self.size and self.extent.max() > MAX_SCAN_EXTENT:
                raise InputError(
                    f"{name} is {self.extent.max():.3g} m long, past {MAX_SCAN_EXTENT:.0g}: it has a stray point, "
                    "or is not in metres (see --unit)"
                )
            along, across = (self.extent[:2].clip(0) / self._cell).astype(int) + 1
            bits = int(along * across).bit_length()
            runs, start = [np.empty((0, 3), np.int64)], 0
            for size in sizes:  # the lowest corner, where cells start, is only known now
                points = self._read(file, start, np.empty(size, self._dtype))
                for axis in range(3):
                    points["coord"][:, axis] -= low[axis]
                x, y = self._cells_of(points)
                keys, order = (own.numpy() for own in sort_keys(torch.from_numpy(x * across + y), bits))
                file.seek(start * self._dtype.itemsize)
                file.write(points.take(order).view(np.uint8).data)
                firsts = np.flatnonzero(np.diff(keys, prepend=-1) != 0)
                keys, counts = keys[firsts], np.diff(firsts, append=size)
                runs.append(np.column_stack([keys, firsts + start, counts]))
                start += size
        keys, self._starts, self._counts = np.concatenate(runs).T
        self._cells = np.column_stack(np.divmod(keys, across))  # of each run

    def tiles(self, limit: int) -> Iterator[Tile]:
        """Each point is some tile's own once. No tile holds more than `limit` points."""
        everything = np.arange(len(self._counts))
        plan = list(self._split(everything, everything, limit)) if self.size else []  # refuses before any work is done
        yield from starmap(self._tile, plan)

    def probes(self, count: int, limit: int) -> Iterator[Tile]:
        """Tiles of one cell each, spread evenly over the points. They are the same cells under any `limit`."""
        order = np.lexsort(self._cells.T)
        chosen = order[np.searchsorted(self._counts[order].cumsum(), (np.arange(count) + 0.5) * self.size / count)]
        for run in chosen:
            yield from starmap(self._tile, self._split(run[None], np.arange(len(order)), limit))

    def _tile(self, low: np.ndarray, high: np.ndarray, runs: np.ndarray) -> Tile:
        points = self._load(runs)
        x, y = (points["coord"][:, axis] for axis in (0, 1))
        first, last = low * self._cell - self._margin, (high + 1) * self._cell + self._margin
        needed = (x >= first[0]) & (x <= last[0]) & (y >= first[1]) & (y <= last[1])
        del x, y
        points = points if needed.all() else points.take(np.flatnonzero(needed))
        room = Room.from_points(self.name, points, self.extent)
        x, y = self._cells_of(room.points)
        own = (x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1])
        return Tile(room, own, np.stack([low, high + 1]) * self._cell)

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

    def _cells_of(self, points: np.ndarray) -> list[np.ndarray]:
        return [(points["coord"][:, axis] / self._cell).astype(np.int64) for axis in (0, 1)]

    def _load(self, runs: np.ndarray) -> np.ndarray:
        points, end = np.empty(self._counts[runs].sum(), self._dtype), 0
        with self._file.open("rb") as file:
            for start, count in zip(self._starts[runs].tolist(), self._counts[runs].tolist(), strict=True):
                self._read(file, start, points[end : (end := end + count)])
        return points

    def _read(self, file: BufferedIOBase, start: int, points: np.ndarray) -> np.ndarray:
        file.seek(start * self._dtype.itemsize)
        file.readinto(points.view(np.uint8).data)
        return points


class BudgetError(Exception):
    """One block's neighbourhood holds this many times the points that a tile may."""
