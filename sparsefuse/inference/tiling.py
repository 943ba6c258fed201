"""Labelling a room of any size in tiles, so that the points and votes in memory stay within a budget."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from sparsefuse.data import Blocks, Cloud, Room
from sparsefuse.data.cells import Tile, join_ranges
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.sliding_window import Progress, no_progress, room_probabilities
from sparsefuse.ops.cpu.neighbors import nearest_neighbors

_MIN_THINNED_POINTS = 500_000  # that a tile keeps under any budget, so that its windows still get full samples


def tile_margin(blocks: Blocks) -> float:
    """From a point to the far side of a window that labels it, in metres."""
    return blocks.size + blocks.padding + 0.01


def tiled_probabilities(
    predictor: Predictor, room: Room, margin: float, max_points: int, advance: Progress = no_progress
) -> Iterator[tuple[Cloud, Tensor]]:
    """Points of the room, with only their `index` and any `label`, and their probabilities [n, classes].

    A tile that is down to one window's side and still over `max_points` is thinned in its densest cells.
    """
    tiles = room.cells.tiles(margin, max_points, min_side=margin)
    max_points = max(max_points, _MIN_THINNED_POINTS)
    if len(tiles) == 1 and len(room) <= max_points:
        yield room, room_probabilities(predictor, room, advance=advance)
        return
    for tile in tiles:
        part, inner_runs = room.crop(tile.runs, _most_in_a_run(room, tile, max_points)), np.flatnonzero(tile.is_inner)
        share = room.cells.counts[tile.runs[inner_runs]].sum() / len(room)
        probabilities = room_probabilities(predictor, part, inner_runs, lambda done: advance(done * share))  # noqa: B023
        rows = join_ranges(*part.cells.runs[1:, inner_runs])
        if len(part) == tile.num_points:
            points = _index_and_label(part, rows)
            del part
            yield points, (probabilities := probabilities[rows])
        else:
            yield from _spread(room, tile, part, probabilities, max_points // 4)
        del probabilities


def _most_in_a_run(room: Room, tile: Tile, max_points: int) -> int:
    """The highest cap on a run's points that keeps the tile within `max_points`, and at least one."""
    counts = room.cells.counts[tile.runs]
    return max(1, bisect_right(range(1, counts.max() + 1), max_points, key=lambda cap: np.minimum(counts, cap).sum()))


def _spread(
    room: Room, tile: Tile, thinned: Room, probabilities: Tensor, piece_points: int
) -> Iterator[tuple[Cloud, Tensor]]:
    """Gives each inner point of a tile the probabilities of the nearest point that its thinned copy has kept."""
    inner_runs = np.flatnonzero(tile.is_inner)
    piece_of_run = room.cells.counts[tile.runs[inner_runs]].cumsum() // piece_points
    for runs in np.split(inner_runs, np.flatnonzero(np.diff(piece_of_run)) + 1):
        piece, kept = room.crop(tile.runs[runs]), join_ranges(*thinned.cells.runs[1:, runs])
        known, queries = ((coord - piece.coord[0]).astype(np.float32) for coord in (thinned.coord[kept], piece.coord))
        yield _index_and_label(piece, slice(None)), probabilities[kept[nearest_neighbors(known, queries, 1)[:, 0]]]


def _index_and_label(room: Room, rows: np.ndarray | slice) -> Cloud:
    return Cloud(**{name: room[name][rows] for name in ("index", "label") if name in room})
