"""Labelling a room of any size in tiles, so that the points and votes in memory stay within a budget."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from sparsefuse.data import Blocks, Cloud, Room
from sparsefuse.data.cells import Tile, join_ranges
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.sliding_window import Progress, no_progress, room_probabilities


def tile_margin(blocks: Blocks) -> float:
    """From a point to the far side of a window that labels it, in metres."""
    return blocks.size + blocks.padding + 0.01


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
