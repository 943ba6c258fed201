"""Labelling a room of any size in tiles, so that the points and votes in memory stay within a budget."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from torch import Tensor

from sparsefuse.data import Blocks, Cloud, Room
from sparsefuse.data.cells import join_ranges
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.sliding_window import Progress, no_progress, room_probabilities


class Tile(NamedTuple):
    runs: np.ndarray  # int64, rising: those of the room's cell index that the tile holds, with its margin
    is_inner: np.ndarray  # bool, for each of them: whether the tile labels its points
    num_points: int


def tile_margin(blocks: Blocks) -> float:
    """From a point to the far side of a window that labels it, in metres."""
    return blocks.size + blocks.padding + 0.01


def plan_tiles(room: Room, margin: float, max_points: int, min_side: float) -> list[Tile]:
    """Tiles that label each point once. One holds over `max_points` only if it is down to `min_side` metres."""
    cells, counts, margin_cells = room.cells.cells, room.cells.counts, ceil(margin / room.cells.cell_size)

    def split(inner: np.ndarray, around: np.ndarray) -> Iterator[Tile]:
        low, high = cells[inner].min(0), cells[inner].max(0)
        around = around[((cells[around] >= low - margin_cells) & (cells[around] <= high + margin_cells)).all(1)]
        num_points, axis = int(counts[around].sum()), (high - low).argmax()
        if num_points <= max_points or (high - low)[axis] * room.cells.cell_size < min_side:
            yield Tile(around, np.isin(around, inner), num_points)
        else:
            is_lower = cells[inner, axis] <= (low[axis] + high[axis]) // 2
            yield from split(inner[is_lower], around)
            yield from split(inner[~is_lower], around)

    return list(split(np.arange(len(counts)), np.arange(len(counts))))


def tiled_probabilities(
    predictor: Predictor, room: Room, tiles: Sequence[Tile], advance: Progress = no_progress
) -> Iterator[tuple[Cloud, Tensor]]:
    """Each tile's inner points, with only their `index` and any `label`, and their probabilities [n, classes]."""
    if len(tiles) == 1:
        yield room, room_probabilities(predictor, room, advance=advance)
        return
    for tile in tiles:
        part, inner_runs = room.crop(tile.runs), np.flatnonzero(tile.is_inner)
        rows = join_ranges(*part.cells.runs[1:, inner_runs])
        share = len(rows) / len(room)
        probabilities = room_probabilities(predictor, part, inner_runs, lambda done: advance(done * share))  # noqa: B023
        points = Cloud(**{name: part[name][rows] for name in ("index", "label") if name in part})
        del part
        yield points, (probabilities := probabilities[rows])
        del probabilities
