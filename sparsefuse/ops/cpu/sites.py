"""Finding the rows under a window, in a dense table or by merging sorted keys, and the cells of a stride."""

from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, at, count_below, lowest_bit, on_stack

_ROWS = 256  # of a table, which stay in L1 while each run of offsets takes its turn
_LONGEST_RUN = 7
_SLOTS = _LONGEST_RUN + 1
_SITES = 5 * _ROWS  # for each of them its key, its place in the table, and its x, y and z


def find_rows(
    out: Tensor, coords: Tensor, num_valid: Tensor | None, rows: Tensor, keys: Tensor | None, order: Tensor | None,
    first: list[int], shape: list[int], window: list[int],
) -> None:  # fmt: skip
    real = len(coords) if num_valid is None else int(num_valid)
    if real < len(coords):
        out[real:] = -1
    offsets, run = _runs(*window[:3], *window[6:])
    geometry = np.array([first, shape, [1, *window[3:6]]])
    if keys is None:
        _lookup_kernel[real, 4 * _ROWS](out, coords, rows, geometry, offsets, run)
    else:
        _merge_kernel[real, _ROWS](out, coords, rows, keys, or_empty(order, 1, torch.int32), geometry, offsets, run)


@cache
def _runs(*kernel_and_dilation: int) -> tuple[np.ndarray, tuple[int, ...]]:
    """Kernel offsets that follow each other along z have consecutive keys, and are found together.

    Returns the first offset of each such run, int64 [R, 3], and the steps in a run. Those are a tuple so that their
    number is a constant to the compiler.
    """
    kernel, dilation = kernel_and_dilation[:3], kernel_and_dilation[3:]
    length = kernel[2] if dilation[2] == 1 and kernel[2] <= _LONGEST_RUN else 1
    return np.array(list(product(*map(range, kernel)))[::length]) * dilation, tuple(range(length))


def dense_index(out: Tensor, keys: Tensor, _cells: int) -> None:
    _index_kernel.serial(out, keys)


def has_repeated_key(keys: Tensor, rows: Tensor) -> bool:
    _repeats_kernel.serial(found := np.zeros(1, bool), keys, rows)
    return bool(found[0])


def floor_cells(out: Tensor, coords: Tensor, steps: list[int]) -> None:
    _floor_kernel[len(coords), 32 * _ROWS](out, coords, np.array(steps))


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
    """The search gallops on from `guess`, if the answer lies past it."""
    low, high = 0, min(guess, size)
    if guess < size and keys[guess] < wanted:
        low, step = guess, 4
        while low + step < size and keys[low + step] < wanted:
            low, step = low + step, 2 * step
        high = min(size, low + step)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < wanted else (low, middle)
    return low


@helper
def _within(place, size):
    return np.uint64(place) < np.uint64(size)


@helper
def _window_corner(coords, row, geometry):
    """Where an output's first kernel offset lies in the box: its key, x, y and z. In no cloud, x is outside."""
    batch, x = coords[row, 0] + geometry[0, 0], coords[row, 1] * geometry[2, 1] + geometry[0, 1]
    y, z = coords[row, 2] * geometry[2, 2] + geometry[0, 2], coords[row, 3] * geometry[2, 3] + geometry[0, 3]
    key = ((batch * geometry[1, 1] + x) * geometry[1, 2] + y) * geometry[1, 3] + z
    return key, x if _within(batch, geometry[1, 0]) else geometry[1, 1], y, z


@Kernel
def _index_kernel(task, rows, keys):
    for cell in range(len(rows)):
        rows[cell] = -1
    cells = at(rows, 0)
    for row in range(len(keys)):
        cells[keys[row]] = row


@Kernel
def _repeats_kernel(task, found, keys, rows):
    cells, lost = at(rows, 0), 0
    for row in range(len(keys)):
        lost += cells[keys[row]] != row
    found[0] = lost > 0


@Kernel
def _lookup_kernel(task, table, coords, rows, geometry, offsets, run):
    """`geometry` holds the first output's corner, the box's shape and the stride. `rows` has an entry for each cell."""
    nx, ny, nz, runs = geometry[1, 1], geometry[1, 2], geometry[1, 3], len(offsets)
    span_x, span_y, span_z = offsets[runs - 1, 0], offsets[runs - 1, 1], offsets[runs - 1, 2] + len(run) - 1
    for row in range(task.start, task.stop):
        key, x, y, z = _window_corner(coords, row, geometry)
        is_interior = (min(x, y, z) >= 0) & (x + span_x < nx) & (y + span_y < ny) & (z + span_z < nz)
        for number in range(runs):
            offset = at(offsets, 3 * number)
            cells = at(rows, key + (offset[0] * ny + offset[1]) * nz + offset[2])
            entries = at(table, (row * runs + number) * len(run))
            if is_interior:
                for n in range(len(run)):
                    entries[n] = cells[n]
            else:
                is_inside = _within(x + offset[0], nx) & _within(y + offset[1], ny)
                for n in range(len(run)):
                    entries[n] = cells[n] if is_inside & _within(z + offset[2] + n, nz) else -1


@Kernel
def _merge_kernel(task, table, coords, rows, sorted_keys, order, geometry, offsets, run):
    """One search serves a run of offsets. While the outputs rise, it goes on from the last one: that is a merge."""
    keys, size, found, count = at(sorted_keys, 0), len(sorted_keys), at(rows, 0), task.stop - task.start
    nx, ny, nz, sites = geometry[1, 1], geometry[1, 2], geometry[1, 3], on_stack(_SITES, np.int64)
    for number in range(count):
        row, site = order[task.start + number] if len(order) else task.start + number, at(sites, 5 * number)
        site[0], site[2], site[3], site[4] = _window_corner(coords, row, geometry)
        site[1] = row * table.shape[1]

    slots = on_stack(_SLOTS, np.int32)  # a run's rows, and then a place for those that lie past it
    for k in range(len(offsets)):
        dx, dy, dz = offsets[k, 0], offsets[k, 1], offsets[k, 2]
        shift, entries, cursor, before = (dx * ny + dy) * nz + dz, at(table, k * len(run)), size, 1 << 62
        for number in range(0, 5 * count, 5):
            key, entry, z = sites[number] + shift, sites[number + 1], sites[number + 4] + dz
            is_inside = _within(sites[number + 2] + dx, nx) & _within(sites[number + 3] + dy, ny)
            if key >= before and cursor + LANES < size and keys[cursor + LANES] >= key:
                cursor += count_below(at(sorted_keys, cursor), key)
            else:
                cursor = _first_not_below(keys, size, key, cursor)
            before = key
            for n in range(len(run)):
                slots[n] = -1
            for n in range(len(run)):
                held = min(cursor + n, size - 1)
                slots[min(np.uint64(keys[held] - key), np.uint64(_LONGEST_RUN))] = found[held]
            for n in range(len(run)):
                entries[entry + n] = slots[n] if is_inside & _within(z + n, nz) else -1
