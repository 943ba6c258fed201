"""Builds kernel maps (neighbour tables), and the output coordinates of strided convolutions.

A neighbour's row is looked up in a dense grid, or found by merging sorted keys.
"""

from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, at, clear_lowest_bit, count_below, lowest_bit, on_stack

_BLOCK_ROWS = 256  # table rows that stay in L1 while the kernel loops over the runs of offsets
_MAX_RUN_LENGTH = 7
_RUN_SLOTS = _MAX_RUN_LENGTH + 1
_SITE_FIELDS = 5  # a window corner's key, the start of its row in the flat table, and its x, y and z
_SITE_BUFFER_SIZE = _SITE_FIELDS * _BLOCK_ROWS


def find_rows(
    out: Tensor, coords: Tensor, num_valid: Tensor | None, rows: Tensor, keys: Tensor | None, order: Tensor | None,
    first: list[int], shape: list[int], window: list[int],
) -> None:  # fmt: skip
    valid_rows = len(coords) if num_valid is None else int(num_valid)
    if valid_rows < len(coords):
        out[valid_rows:] = -1
    offsets, run = _offset_runs(*window[:3], *window[6:])
    geometry = np.array([first, shape, [1, *window[3:6]]])
    if keys is None:
        _lookup_kernel[valid_rows, 4 * _BLOCK_ROWS](out, coords, rows, geometry, offsets, run)
    else:
        _merge_kernel[valid_rows, _BLOCK_ROWS](
            out, coords, rows, keys, or_empty(order, 1, torch.int32), geometry, offsets, run
        )


@cache
def _offset_runs(*kernel_and_dilation: int) -> tuple[np.ndarray, tuple[int, ...]]:
    """Groups the kernel offsets into runs along z. A run has consecutive keys, so one search finds all of it.

    Returns the first offset of each run, int64 [R, 3], and the steps within a run. The steps are a tuple so that the
    run's length is a compile-time constant.
    """
    kernel = kernel_and_dilation[:3]
    dilation = kernel_and_dilation[3:]
    length = kernel[2] if dilation[2] == 1 and kernel[2] <= _MAX_RUN_LENGTH else 1
    return np.array(list(product(*map(range, kernel)))[::length]) * dilation, tuple(range(length))


def dense_index(out: Tensor, keys: Tensor, _cells: int) -> None:
    _index_kernel.serial(out, keys)


def has_repeated_key(keys: Tensor, rows: Tensor) -> bool:
    found = np.zeros(1, bool)
    _repeats_kernel.serial(found, keys, rows)
    return bool(found[0])


def floor_cells(out: Tensor, coords: Tensor, steps: list[int]) -> None:
    _floor_kernel[len(coords), 32 * _BLOCK_ROWS](out, coords, np.array(steps))


def strided_outputs_along(coords: Tensor, axis: int, size: int, stride: int, padding: int, dilation: int) -> Tensor:
    out = coords.new_empty((len(coords) * size, 4))
    count = np.zeros(1, np.int64)
    _touched_kernel.serial(out, count, coords, axis, size, stride, padding, dilation)
    return out[: count[0]]


@helper
def _floor_divide(value, step):
    """`value // step`, with a shift in place of the slow division when `step` is a power of two."""
    is_power_of_two = clear_lowest_bit(step) == 0
    return value >> lowest_bit(step) if is_power_of_two else value // step


@Kernel
def _floor_kernel(task, out, coords, steps):
    for row in range(task.start, task.stop):
        for axis in range(4):
            out[row, axis] = _floor_divide(coords[row, axis], steps[axis])


@Kernel
def _touched_kernel(task, out, count, coords, axis, size, stride, padding, dilation):
    """To avoid a branch, every candidate is written, and `kept` advances only past those that lie on the stride."""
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
def _lower_bound(keys, size, key, guess):
    """Finds the first of the sorted `keys` that is not below `key`. It gallops from `guess` if that is too low."""
    low, high = 0, min(guess, size)
    if guess < size and keys[guess] < key:
        low = guess
        step = 4
        while low + step < size and keys[low + step] < key:
            low += step
            step = 2 * step
        high = min(size, low + step)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@helper
def _in_range(index, size):
    """`0 <= index < size` in one comparison: as an unsigned integer, a negative index is larger than any size."""
    return np.uint64(index) < np.uint64(size)


@helper
def _window_corner(coords, row, geometry):
    """Returns the key, x, y and z of the first kernel offset of output `row`, within the inputs' bounding box.

    The rows of `geometry` are the corner of output 0, the box's shape and the stride, each as (batch, x, y, z). If the
    batch index is outside the box, x is set outside it too, so that callers need not test the batch.
    """
    batch = coords[row, 0] + geometry[0, 0]
    x = coords[row, 1] * geometry[2, 1] + geometry[0, 1]
    y = coords[row, 2] * geometry[2, 2] + geometry[0, 2]
    z = coords[row, 3] * geometry[2, 3] + geometry[0, 3]
    key = ((batch * geometry[1, 1] + x) * geometry[1, 2] + y) * geometry[1, 3] + z
    return key, x if _in_range(batch, geometry[1, 0]) else geometry[1, 1], y, z


@Kernel
def _index_kernel(task, rows, keys):
    for cell in range(len(rows)):
        rows[cell] = -1
    cells = at(rows, 0)
    for row in range(len(keys)):
        cells[keys[row]] = row


@Kernel
def _repeats_kernel(task, found, keys, rows):
    """If two rows share a key, the dense grid `rows` holds only one of them, so the other does not find itself."""
    cells = at(rows, 0)
    overwritten = 0
    for row in range(len(keys)):
        overwritten += cells[keys[row]] != row
    found[0] = overwritten > 0


@Kernel
def _lookup_kernel(task, table, coords, rows, geometry, offsets, run):
    """Fills the table from the dense grid `rows`, which holds a row or -1 for each cell of the box."""
    nx, ny, nz = geometry[1, 1], geometry[1, 2], geometry[1, 3]
    runs = len(offsets)
    span_x = offsets[runs - 1, 0]
    span_y = offsets[runs - 1, 1]
    span_z = offsets[runs - 1, 2] + len(run) - 1
    for row in range(task.start, task.stop):
        key, x, y, z = _window_corner(coords, row, geometry)
        is_interior = (min(x, y, z) >= 0) & (x + span_x < nx) & (y + span_y < ny) & (z + span_z < nz)
        for run_index in range(runs):
            offset = at(offsets, 3 * run_index)
            cells = at(rows, key + (offset[0] * ny + offset[1]) * nz + offset[2])
            entries = at(table, (row * runs + run_index) * len(run))
            if is_interior:
                for n in range(len(run)):
                    entries[n] = cells[n]
            else:
                is_inside = _in_range(x + offset[0], nx) & _in_range(y + offset[1], ny)
                for n in range(len(run)):
                    entries[n] = cells[n] if is_inside & _in_range(z + offset[2] + n, nz) else -1


@Kernel
def _merge_kernel(task, table, coords, rows, sorted_keys, order, geometry, offsets, run):
    """Fills the table by searching the sorted keys, once for each output and run of offsets.

    While the outputs' keys ascend, each search continues from the previous one, which makes it a merge.
    """
    keys = at(sorted_keys, 0)
    size = len(sorted_keys)
    key_rows = at(rows, 0)
    count = task.stop - task.start
    nx, ny, nz = geometry[1, 1], geometry[1, 2], geometry[1, 3]
    sites = on_stack(_SITE_BUFFER_SIZE, np.int64)
    for i in range(count):
        row = order[task.start + i] if len(order) else task.start + i
        site = at(sites, _SITE_FIELDS * i)
        site[0], site[2], site[3], site[4] = _window_corner(coords, row, geometry)
        site[1] = row * table.shape[1]

    slots = on_stack(_RUN_SLOTS, np.int32)  # the rows of one run, and a last slot that absorbs keys outside it
    for k in range(len(offsets)):
        dx, dy, dz = offsets[k, 0], offsets[k, 1], offsets[k, 2]
        shift = (dx * ny + dy) * nz + dz
        entries = at(table, k * len(run))
        cursor = size
        previous_key = 1 << 62
        for i in range(0, _SITE_FIELDS * count, _SITE_FIELDS):
            key = sites[i] + shift
            entry = sites[i + 1]
            z = sites[i + 4] + dz
            is_inside = _in_range(sites[i + 2] + dx, nx) & _in_range(sites[i + 3] + dy, ny)
            if key >= previous_key and cursor + LANES < size and keys[cursor + LANES] >= key:
                cursor += count_below(at(sorted_keys, cursor), key)
            else:
                cursor = _lower_bound(keys, size, key, cursor)
            previous_key = key
            for n in range(len(run)):
                slots[n] = -1
            for n in range(len(run)):
                candidate = min(cursor + n, size - 1)
                slots[min(np.uint64(keys[candidate] - key), np.uint64(_MAX_RUN_LENGTH))] = key_rows[candidate]
            for n in range(len(run)):
                entries[entry + n] = slots[n] if is_inside & _in_range(z + n, nz) else -1
