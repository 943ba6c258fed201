"""The loops of the input features."""

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.runtime import Kernel
from sparsefuse.ops.cpu.simd import at

_POINTS = 2048  # in a task


def heights_above_lowest(coord: np.ndarray, side: float, most_cells: int, reaches: tuple[int, ...]) -> np.ndarray:
    """Each point's height above the lowest in ever wider squares: float32 [N, 3] -> [N, len(reaches)].

    Each square reaches that many more cells to each side. A cell is `side` wide, or wider if `most_cells` of them
    would not span x or y.
    """
    coord = np.ascontiguousarray(coord, np.float32)
    _corners_kernel.serial(corners := np.empty((2, 2), np.float32), coord)
    if not np.isfinite(corners).all():
        raise InputError("coordinates must be finite")
    side = max(side, float((corners[1] - corners[0]).max()) / most_cells)
    first = np.floor(corners[0] / side)
    grids = np.full((2, *(corners[1] / side + 1e-3 - first).astype(np.int64) + 1), np.inf, np.float32)
    out, cells = np.empty((len(coord), len(reaches)), np.float32), np.empty(len(coord), np.int64)
    _heights_kernel.serial(out, cells, grids, coord, np.float32(side), first, np.array(reaches))
    return out


def neighbor_spread(coord: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """The standard deviations of each point's neighbours along the axes, at unit length: [N, 3], [N, K] -> [N, 3]."""
    out = np.empty((len(neighbors), 3), np.float32)
    _spread_kernel[len(out), _POINTS](out, np.ascontiguousarray(coord, np.float32), neighbors)
    return out


@Kernel
def _corners_kernel(task, corners, coord):
    """A NaN makes them NaN."""
    for axis in range(2):
        low = high = coord[0, axis]
        poison = np.float32(0)
        for row in range(len(coord)):
            low, high, poison = min(low, coord[row, axis]), max(high, coord[row, axis]), poison + 0 * coord[row, axis]
        corners[0, axis], corners[1, axis] = low + poison, high


@Kernel
def _heights_kernel(task, out, cells, grids, coord, side, first, reaches):
    _, rows, columns = grids.shape
    lowest, along_x = at(grids, 0), at(grids, rows * columns)
    for point in range(len(coord)):
        x, y = (
            coord[point, 0] / side + np.float32(1e-3) - first[0],
            coord[point, 1] / side + np.float32(1e-3) - first[1],
        )
        cells[point] = cell = min(int(x), rows - 1) * columns + min(int(y), columns - 1)
        lowest[cell] = min(lowest[cell], coord[point, 2])
    for number in range(len(reaches)):
        reach = reaches[number]
        for row in range(rows):
            here = row * columns
            for column in range(columns):
                along_x[here + column] = np.inf
            for other in range(max(0, row - reach), min(rows, row + reach + 1)):
                for column in range(columns):
                    along_x[here + column] = min(along_x[here + column], lowest[other * columns + column])
        for row in range(rows):
            for shift in range(-reach, reach + 1):
                for cell in range(row * columns + max(0, -shift), (row + 1) * columns - max(0, shift)):
                    lowest[cell] = min(lowest[cell], along_x[cell + shift])
        for point in range(len(coord)):
            out[point, number] = coord[point, 2] - lowest[cells[point]]


@Kernel
def _spread_kernel(task, out, coord, neighbors):
    count = neighbors.shape[1]
    for point in range(task.start, task.stop):
        length = 0.0
        for axis in range(3):
            total = squares = 0.0
            for k in range(count):
                offset = np.float64(coord[neighbors[point, k], axis]) - coord[point, axis]
                total, squares = total + offset, squares + offset * offset
            variance = max(0.0, squares / count - (total / count) ** 2)
            out[point, axis], length = np.sqrt(variance), length + variance
        for axis in range(3):
            out[point, axis] /= max(np.sqrt(length), 1e-6)
