"""Finding the rows under a window, in a dense table or by merging sorted keys, and the cells of a stride."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.simd import at, lowest_bit
from sparsefuse.ops.cpu.runtime import Kernel, helper, or_empty, scratch

_ROWS = 1024


def find_rows(
    out: Tensor, coords: Tensor, used: Tensor | None, rows: Tensor, keys: Tensor | None, order: Tensor | None,
    first: list[int], shape: list[int], window: list[int],
) -> None:  # fmt: skip
    real = len(coords) if used is None else int(used)
    if real < len(coords):
        out[real:] = -1
    _find_kernel[real, _ROWS](
        out, coords, rows, or_empty(keys, 1, torch.int64), or_empty(order, 1, torch.int32),
        np.array(first), np.array(shape), np.array(window), scratch(window[0] * window[1] + 8, dtype=torch.int64),
    )  # fmt: skip


def floor_cells(out: Tensor, coords: Tensor, steps: list[int]) -> None:
    _floor_kernel[len(coords), 8 * _ROWS](out, coords, np.array(steps))


def touched_along(coords: Tensor, axis: int, size: int, stride: int, padding: int, dilation: int) -> Tensor:
    out = coords.new_empty((len(coords) * size, 4))
    _touched_kernel.serial(out, count := np.zeros(1, np.int64), coords, axis, size, stride, padding, dilation)
    return out[: count[0]]


@helper
def _floor_divide(value, step):
    return value >> lowest_bit(step) if step & step - 1 == 0 else value // step


@Kernel
def _floor_kernel(task, out, coords, steps):
    for row in range(task.start, task.stop):
        for axis in range(4):
            out[row, axis] = _floor_divide(coords[row, axis], steps[axis])


@Kernel
def _touched_kernel(task, out, count, coords, axis, size, stride, padding, dilation):
    """Each candidate is written, and only one that lies on the stride is kept, which needs no branch."""
    kept = 0
    for row in range(len(coords)):
        for offset in range(size):
            reached = coords[row, axis] + padding - offset * dilation
            for column in range(4):
                out[kept, column] = coords[row, column]
            out[kept, axis] = cell = _floor_divide(reached, stride)
            kept += cell * stride == reached
    count[0] = kept


@helper
def _first_not_below(keys, size, wanted, guess):
    """The search starts at `guess`, and is quickest when the answer is there or a little later."""
    if guess + 4 < size and keys[guess + 3] >= wanted and (guess == 0 or keys[guess - 1] < wanted):
        return guess + (keys[guess] < wanted) + (keys[guess + 1] < wanted) + (keys[guess + 2] < wanted)
    low, high = 0, size
    if guess > 0 and keys[guess - 1] < wanted:
        low, step = guess, 8
        while low + step < size and keys[low + step] < wanted:
            low, step = low + step, 2 * step
        high = min(size, low + step)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < wanted else (low, middle)
    return low


@Kernel
def _find_kernel(task, table, coords, rows, sorted_keys, order, first, shape, window, cursors):
    """The offsets along z have close keys, so one search serves them. Each such run keeps its place for the next row."""
    (nb, nx, ny, nz), (kx, ky, kz, sx, sy, sz, dx, dy, dz) = shape, window
    keys, size, found, places = at(sorted_keys, 0), len(sorted_keys), at(rows, 0), at(cursors[task.thread], 0)
    for run in range(kx * ky):
        places[run] = 0
    for number in range(task.start, task.stop):
        row = order[number] if len(order) else number
        site, entries = at(coords, 4 * row), at(table, row * kx * ky * kz)
        b, x, y, z = site[0] + first[0], site[1] * sx + first[1], site[2] * sy + first[2], site[3] * sz + first[3]
        for i in range(kx):
            for j in range(ky):
                run, u, v = i * ky + j, x + i * dx, y + j * dy
                key = ((b * nx + u) * ny + v) * nz + z
                if not (0 <= b < nb and 0 <= u < nx and 0 <= v < ny and -kz * dz < z < nz):
                    for n in range(kz):
                        entries[run * kz + n] = -1
                elif size == 0:
                    for n in range(kz):
                        entries[run * kz + n] = found[key + n * dz] if 0 <= z + n * dz < nz else -1
                else:
                    places[run] = place = _first_not_below(keys, size, key, places[run])
                    for n in range(kz):
                        wanted = key + n * dz
                        if dz > 1:
                            place = _first_not_below(keys, size, wanted, place)
                        held = min(place, size - 1)
                        is_hit = keys[held] == wanted
                        entries[run * kz + n] = found[held] | (is_hit & (z + n * dz >= 0) & (z + n * dz < nz)) - 1
                        place += is_hit
