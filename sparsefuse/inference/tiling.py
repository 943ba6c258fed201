"""Labelling a room of any size in tiles, so that the points and votes in memory stay within a budget."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from torch import Tensor

from sparsefuse.data import Blocks, Cloud, Room
from sparsefuse.data.cells import Tile, join_ranges
from sparsefuse.data.room import CHUNK_POINTS
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.sliding_window import Progress, no_progress, room_probabilities
from sparsefuse.ops.cpu.neighbors import nearest_neighbors

_THINNED_SPACING = 0.6  # of a sample's spacing, which leaves each of its cubes a few points to choose from


def tile_margin(blocks: Blocks) -> float:
    """From a point to the far side of a window that labels it, in metres."""
    return blocks.size + blocks.padding + 0.01


def tiled_probabilities(
    predictor: Predictor, room: Room, max_points: int, advance: Progress = no_progress
) -> Iterator[tuple[Cloud, Tensor]]:
    """Points of the room, with only their `index` and any `label`, and their probabilities [n, classes].

    A tile that is down to one window's side and still over `max_points` is thinned, to somewhat more points than the
    network would sample from it.
    """
    blocks = cast(Blocks, predictor.preprocess)
    if len(room) <= max_points:
        yield room, room_probabilities(predictor, room, advance=advance)
        return
    cube_side = _THINNED_SPACING * (blocks.spacing or blocks.size / blocks.points**0.5)
    for tile in room.cells.tiles(tile_margin(blocks), max_points, min_side=tile_margin(blocks)):
        part = room.crop(tile.runs) if tile.num_points <= max_points else room.crop_by_cubes(tile.runs, cube_side)
        inner_runs = np.flatnonzero(tile.is_inner)
        share = room.cells.counts[tile.runs[inner_runs]].sum() / len(room)
        probabilities = room_probabilities(predictor, part, inner_runs, lambda done: advance(done * share))  # noqa: B023
        if len(part) == tile.num_points:
            rows = join_ranges(*part.cells.runs[1:, inner_runs])
            points = _index_and_label(part, rows)
            del part
            yield points, (probabilities := probabilities[rows])
        else:
            yield from _spread(room, tile, part, probabilities)
        del probabilities


def _spread(room: Room, tile: Tile, thinned: Room, probabilities: Tensor) -> Iterator[tuple[Cloud, Tensor]]:
    """Gives each inner point of a tile the probabilities of the nearest point that its thinned copy has kept."""
    inner_runs = np.flatnonzero(tile.is_inner)
    for runs in (inner_runs[piece] for piece in room.cells.pieces(tile.runs[inner_runs], CHUNK_POINTS // 4)):
        piece, kept = room.crop(tile.runs[runs]), join_ranges(*thinned.cells.runs[1:, runs])
        known, queries = ((coord - piece.coord[0]).astype(np.float32) for coord in (thinned.coord[kept], piece.coord))
        yield _index_and_label(piece, slice(None)), probabilities[kept[nearest_neighbors(known, queries, 1)[:, 0]]]


def _index_and_label(room: Room, rows: np.ndarray | slice) -> Cloud:
    return Cloud(**{name: room[name][rows] for name in ("index", "label") if name in room})
