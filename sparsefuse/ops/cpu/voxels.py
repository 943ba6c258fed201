"""Bounding boxes and voxelization.

Each kernel repeats the arithmetic of its torch definition exactly, so that a point falls in the same cell in both.
"""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.groups import check_ptr
from sparsefuse.ops.cpu.runtime import Kernel
from sparsefuse.ops.keys import MAX_COORDINATE
from sparsefuse.ops.voxels import FLAT, NUDGE

_TASK_POINTS = 4096


def corners(out: Tensor, _: Tensor, coord: Tensor, ptr: Tensor) -> None:
    check_ptr(ptr, len(coord))
    _corners_kernel[len(ptr) - 1, 1](out, coord, ptr)


def voxel_coords(out: tuple[Tensor, Tensor], _: Tensor, coord: Tensor, low: Tensor, batch: Tensor, size: float) -> None:
    _cubes_kernel[len(coord), _TASK_POINTS](*out, coord, low, batch, float(size), NUDGE, 2.0 * MAX_COORDINATE)


def occupied_cells(out: tuple[Tensor, ...], unit: Tensor, extent: Tensor, batch: Tensor, size: int) -> None:
    rows, coords, centres, lookup, num_valid = out
    _cells_kernel.serial(
        rows, coords, centres, lookup.view(-1).fill_(-1), num_valid, unit, extent, batch, size, np.float32(FLAT)
    )


@Kernel
def _corners_kernel(task, out, coord, ptr):
    start, end = ptr[task.id], ptr[task.id + 1]
    for axis in range(3):
        out[0, task.id, axis] = out[1, task.id, axis] = 0
        if end > start:
            low = high = coord[start, axis]
            for row in range(start, end):
                low, high = min(low, coord[row, axis]), max(high, coord[row, axis])
            out[0, task.id, axis], out[1, task.id, axis] = low, high


@Kernel
def _cubes_kernel(task, cells, fraction, coord, low, batch, size, nudge, limit):
    for row in range(task.start, task.stop):
        cells[row, 0] = cloud = batch[row]
        for axis in range(3):
            position = min((np.float64(coord[row, axis]) - low[cloud, axis]) / size + nudge, limit)
            cells[row, 1 + axis] = cell = int(position)
            fraction[row, axis] = position - cell


@Kernel
def _cells_kernel(task, rows, coords, centres, lookup, num_valid, unit, extent, batch, size, flat):
    """Marks the occupied cells in `lookup`, numbers them in key order, maps the points to them, and pads the rest."""
    resolution = np.float32(size)
    for row in range(len(rows)):
        key = cloud = batch[row]
        for axis in range(3):
            cell_size = np.float32(1) if extent[cloud, axis] < flat else extent[cloud, axis] / resolution
            key = key * size + max(0, min(int(unit[row, axis] / cell_size), size - 1))
        rows[row], lookup[key] = key, 0
    num_voxels = 0
    for key in range(len(lookup)):
        if lookup[key] == 0:
            lookup[key] = num_voxels
            rest = key
            coords[num_voxels, 0] = cloud = key // size**3
            for axis in range(2, -1, -1):
                coords[num_voxels, 1 + axis] = rest % size
                rest = rest // size
                cell_size = extent[cloud, axis] / resolution
                centres[num_voxels, axis] = np.float32(coords[num_voxels, 1 + axis] + 0.5) * cell_size
            num_voxels += 1
    for row in range(len(rows)):
        rows[row] = lookup[rows[row]]
    for row in range(num_voxels, len(coords)):
        coords[row, 0] = -1
        for axis in range(3):
            coords[row, 1 + axis], centres[row, axis] = -1, 0
    num_valid[0] = num_voxels
