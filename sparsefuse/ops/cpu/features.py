"""Kernels for the data loader's geometric input features."""

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.runtime import Kernel, routine
from sparsefuse.ops.cpu.simd import at

_TASK_POINTS = 2048
_BINS = 1024  # of a histogram that wraps around


def heights_above_lowest(
    coord: np.ndarray, side: float, most_cells: int, reaches: tuple[int, ...], is_opened: bool = False
) -> np.ndarray:
    """Each point's height above the lowest point in ever wider squares around it: float32 [N, 3] -> [N, len(reaches)].

    The squares lie on an xy grid, and each extends `reaches[i]` cells further to every side than the one before. A cell
    is `side` wide, or wider if `most_cells` of them would not span x or y.

    With `is_opened`, it is the least height over all such squares that cover the point and are centred on an occupied
    cell. That is a morphological opening, which follows a slope and does not spread a pit.
    """
    coord = np.ascontiguousarray(coord, np.float32)
    corners = np.empty((2, 2), np.float32)
    _corners_kernel.serial(corners, coord)
    if not np.isfinite(corners).all():
        raise InputError("coordinates must be finite")
    side = max(side, float((corners[1] - corners[0]).max()) / most_cells)
    first_cell = np.floor(corners[0] / side)
    grid_shape = (corners[1] / side + 1e-3 - first_cell).astype(np.int64) + 1
    grids = np.full((4, *grid_shape), np.inf, np.float32)
    out = np.empty((len(coord), len(reaches)), np.float32)
    cells = np.empty(len(coord), np.int64)
    _heights_kernel.serial(out, cells, grids, coord, np.float32(side), first_cell, np.array(reaches), is_opened)
    return out


def projection_peaks(xy: np.ndarray, headings: np.ndarray, bin_size: float) -> np.ndarray:
    """How sharply the points [N, 2] bunch up along and across each of `headings` [H], as walls make them: [H]."""
    out, directions = np.empty(len(headings)), np.column_stack([np.cos(headings), np.sin(headings)]) / bin_size
    _peaks_kernel.serial(out, np.empty(_BINS, np.int32), np.ascontiguousarray(xy, np.float32), directions)
    return out


def neighbor_spread(coord: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """The per-axis standard deviations of each point's neighbours, scaled to unit length: [N, 3], [N, K] -> [N, 3]."""
    out = np.empty((len(neighbors), 3), np.float32)
    _spread_kernel[len(out), _TASK_POINTS](out, np.ascontiguousarray(coord, np.float32), neighbors)
    return out


@Kernel
def _corners_kernel(task, corners, coord):
    """Finds the xy bounding box. Its lower corner is NaN if any x or y is not finite.

    `min` and `max` can drop a NaN, so the loop also sums `0·value`, which is zero only for finite values.
    """
    for axis in range(2):
        low = high = coord[0, axis]
        nan_if_not_finite = np.float32(0)
        for row in range(len(coord)):
            low = min(low, coord[row, axis])
            high = max(high, coord[row, axis])
            nan_if_not_finite += 0 * coord[row, axis]
        corners[0, axis], corners[1, axis] = low + nan_if_not_finite, high


@routine
def _min_filter(grid, min_along_x, rows, columns, reach):
    """Replaces each cell by the least within `reach` cells, first along x and then along y."""
    for row in range(rows):
        row_start = row * columns
        for column in range(columns):
            min_along_x[row_start + column] = np.inf
        for other in range(max(0, row - reach), min(rows, row + reach + 1)):
            for column in range(columns):
                min_along_x[row_start + column] = min(min_along_x[row_start + column], grid[other * columns + column])
    for row in range(rows):
        for shift in range(-reach, reach + 1):
            for cell in range(row * columns + max(0, -shift), (row + 1) * columns - max(0, shift)):
                grid[cell] = min(grid[cell], min_along_x[cell + shift])


@Kernel
def _heights_kernel(task, out, cells, grids, coord, side, first_cell, reaches, is_opened):
    """Finds each cell's lowest z, and erodes that grid further for each reach.

    An opening then dilates it by the whole reach so far, as a minimum filter over its negative.
    """
    _, rows, columns = grids.shape
    size = rows * columns
    lowest, eroded, negated, spare = at(grids, 0), at(grids, size), at(grids, 2 * size), at(grids, 3 * size)
    for point in range(len(coord)):
        x = coord[point, 0] / side + np.float32(1e-3) - first_cell[0]
        y = coord[point, 1] / side + np.float32(1e-3) - first_cell[1]
        cells[point] = cell = min(int(x), rows - 1) * columns + min(int(y), columns - 1)
        eroded[cell] = lowest[cell] = min(lowest[cell], coord[point, 2])
    total_reach = 0
    for level in range(len(reaches)):
        total_reach += reaches[level]
        _min_filter(eroded, spare, rows, columns, reaches[level])
        for cell in range(size):
            negated[cell] = -eroded[cell] if lowest[cell] < np.inf else np.inf
        if is_opened:
            _min_filter(negated, spare, rows, columns, total_reach)
        for point in range(len(coord)):
            out[point, level] = coord[point, 2] + negated[cells[point]]


@Kernel
def _peaks_kernel(task, out, histogram, xy, directions):
    """Sums the squared counts of each pair of adjacent bins, so that a wall on a bin's border scores as well."""
    bins = at(histogram, 0)
    for heading in range(len(directions)):
        cos, sin = directions[heading, 0], directions[heading, 1]
        out[heading] = 0
        for along_x, along_y in ((cos, sin), (-sin, cos)):
            for index in range(_BINS):
                bins[index] = 0
            for point in range(len(xy)):
                bins[int(np.floor(xy[point, 0] * along_x + xy[point, 1] * along_y)) & (_BINS - 1)] += 1
            squares = 0
            for index in range(1, _BINS):
                squares += (bins[index - 1] + bins[index]) ** 2
            out[heading] += squares


@Kernel
def _spread_kernel(task, out, coord, neighbors):
    count = neighbors.shape[1]
    for point in range(task.start, task.stop):
        sq_norm = 0.0
        for axis in range(3):
            total = squares = 0.0
            for k in range(count):
                offset = np.float64(coord[neighbors[point, k], axis]) - coord[point, axis]
                total += offset
                squares += offset * offset
            variance = max(0.0, squares / count - (total / count) ** 2)
            out[point, axis] = np.sqrt(variance)
            sq_norm += variance
        for axis in range(3):
            out[point, axis] /= max(np.sqrt(sq_norm), 1e-6)
