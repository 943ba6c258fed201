"""Taking a room's isolated points out of its index and its bounds, with a bounded part of it in memory."""

from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from sparsefuse.data.cells import CellIndex, Tile
from sparsefuse.data.isolated import CONTEXT_CUBES, SPACINGS_PER_CUBE, cubes_of, is_isolated, merged_cubes
from sparsefuse.data.layout import Layout, bounds_of
from sparsefuse.ops.cpu.threads import parallel_map

if TYPE_CHECKING:
    from sparsefuse.data.room import Room

_MIN_CUBE_SIDE = 0.2  # metres. A smaller gap never isolates a point, however dense the scan.


def set_aside_isolated(room: "Room", spacing: float, chunk_points: int) -> Layout:
    """The room's layout without its isolated points, which are looked for tile by tile."""
    cube_side = max(_MIN_CUBE_SIDE, SPACINGS_PER_CUBE * spacing)
    margin = CONTEXT_CUBES * cube_side

    def search(tile: Tile) -> list[np.ndarray]:
        """The rows in each isolated cube of the tile. It holds the tile's cubes, but only a piece of its points."""
        pieces = room.cells.pieces(tile.runs, chunk_points // 4)
        cubes = merged_cubes([cubes_of(room.crop(tile.runs[piece]).coord, cube_side)[0] for piece in pieces])
        inner = room.cells.cells_of(tile.runs[tile.is_inner]) * room.cells.cell_size
        low, high = inner.min(0) - cube_side, inner.max(0) + room.cells.cell_size
        found, mapped = [], room.remapped()
        for cube in cubes.cells[is_isolated(cubes, len(room)), 1:]:
            if (cube[:2] * cube_side >= low).all() and (cube[:2] * cube_side <= high).all():
                rows = room.cells.near((cube[:2] + 0.5) * cube_side, cube_side / 2)
                found.append(rows[(np.floor(mapped.coord[rows].astype(np.float64) / cube_side) == cube).all(1)])
        return found

    tiles = room.cells.tiles(margin, 2 * chunk_points, min_side=margin)
    isolated = np.unique(np.concatenate([np.empty(0, np.int64), *chain(*parallel_map(search, tiles, 2))]))
    if len(isolated) in (0, len(room)):
        cells = CellIndex(room.cells.cell_size, room.cells.runs.copy())  # no longer mapped from the file
        return Layout(cells, room.bounds, room.scales)
    return Layout(room.cells.without(isolated), _bounds_without(room, isolated), room.scales)


def _bounds_without(room: "Room", rows: np.ndarray) -> np.ndarray:
    """The bounds of all but those rows."""
    outliers = room.coord[rows]
    if ((outliers > room.bounds[0]) & (outliers < room.bounds[1])).all():
        return room.bounds
    corners, start = [], 0
    for chunk in room.chunks():
        own = rows[(rows >= start) & (rows < start + len(chunk))] - start
        corners.append(bounds_of(np.delete(chunk.coord.T, own, axis=1).T))
        start += len(chunk)
    low, high = np.stack(corners, axis=1)
    return np.array([low.min(0), high.max(0)], room.bounds.dtype)
