"""Finding the rows under a window, in a dense table or by merging sorted keys, and the cells of a stride."""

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
    out: Tensor, coords: Tensor, used: Tensor | None, rows: Tensor, keys: Tensor | None, order: Tensor | None,
    first: list[int], shape: list[int], window: list[int],
) -> None:  # fmt: skip
    real = len(coords) if used is None else int(used)
    if real < len(coords):
        out[real:] = -1
    length = window[2] if window[8] == 1 and window[2] <= _LONGEST_RUN else 1
    _find_kernel[real, _ROWS](
        out, coords, rows, or_empty(keys, 1, torch.int64), or_empty(order, 1, torch.int32),
        np.array(first), np.array(shape), np.array(window), tuple(range(length)),
    )  # fmt: skip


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


@Kernel
def _find_kernel(task, table, coords, rows, sorted_keys, order, first, shape, window, run):
    """A `run` of offsets along z has consecutive keys, so one search serves it. While outputs rise, that is a merge.

    It is a tuple so that its length is a constant to the compiler.
    """
    keys, size, found, count = at(sorted_keys, 0), len(sorted_keys), at(rows, 0), task.stop - task.start
    nx, ny, nz, sites = shape[1], shape[2], shape[3], on_stack(_SITES, np.int64)
    for number in range(count):
        row = order[task.start + number] if len(order) else task.start + number
        b, x = coords[row, 0] + first[0], coords[row, 1] * window[3] + first[1]
        y, z = coords[row, 2] * window[4] + first[2], coords[row, 3] * window[5] + first[3]
        sites[5 * number], sites[5 * number + 1] = ((b * nx + x) * ny + y) * nz + z, row * table.shape[1]
        sites[5 * number + 2], sites[5 * number + 3], sites[5 * number + 4] = x if _within(b, shape[0]) else nx, y, z

    slots = on_stack(_SLOTS, np.int32)  # a run's rows, and then a place for those that lie past it
    for k in range(0, table.shape[1], len(run)):
        dx, dy = k // (window[1] * window[2]) * window[6], k // window[2] % window[1] * window[7]
        dz, entries, cursor, before = k % window[2] * window[8], at(table, k), size, 1 << 62
        shift = (dx * ny + dy) * nz + dz
        for number in range(0, 5 * count, 5):
            key, entry, z = sites[number] + shift, sites[number + 1], sites[number + 4] + dz
            is_inside = _within(sites[number + 2] + dx, nx) & _within(sites[number + 3] + dy, ny)
            if size == 0:
                for n in range(len(run)):
                    entries[entry + n] = found[key + n] if is_inside & _within(z + n, nz) else -1
                continue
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
