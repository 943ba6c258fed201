"""Integer keys of voxels: the bounding box of their coordinates, a radix sort, and `unique` with its inverse."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel
from sparsefuse.ops.cpu.simd import at, on_stack
from sparsefuse.ops.dispatch import cdiv

_TASK_ROWS = 1 << 14
_MAX_DIGIT_BITS = 11


def column_bounds(out: Tensor, coords: Tensor) -> None:
    _bounds_kernel.serial(out, coords)


def linear_keys(out: Tensor, coords: Tensor, low: list[int], strides: list[int]) -> None:
    _keys_kernel[len(coords), _TASK_ROWS](out, coords, np.array(low), np.array(strides))


def sort_keys(out: tuple[Tensor, Tensor], keys: Tensor, bits: int) -> None:
    passes = max(1, cdiv(bits, _MAX_DIGIT_BITS))
    digit_bits = cdiv(bits, passes)
    spare = [torch.empty_like(tensor) for tensor in out]
    _sort_kernel.serial(*out, *spare, keys, np.zeros((passes, 1 << digit_bits), np.int64), digit_bits)


def distinct_rows(coords: Tensor, keys: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    sorted_keys = torch.empty_like(keys)
    order = torch.empty_like(keys, dtype=torch.int32)
    sort_keys((sorted_keys, order), keys, bits)
    inverse = torch.empty_like(keys)
    count = np.zeros(1, np.int64)
    _unique_kernel.serial(inverse, sorted_keys, order, count)
    return coords.index_select(0, order[: count[0]]), inverse


@Kernel
def _bounds_kernel(task, out, coords):
    """Finds the min and max of each column of [N, 4]. It takes four rows at a time, which vectorises as 16 lanes."""
    low = on_stack(16, np.int64)
    high = on_stack(16, np.int64)
    values = at(coords, 0)
    for lane in range(16):
        low[lane] = high[lane] = values[lane % 4]
    for first in range(0, coords.size - 15, 16):
        for lane in range(16):
            low[lane] = min(low[lane], values[first + lane])
            high[lane] = max(high[lane], values[first + lane])
    for axis in range(4):
        out[0, axis] = min(low[axis], low[axis + 4], low[axis + 8], low[axis + 12])
        out[1, axis] = max(high[axis], high[axis + 4], high[axis + 8], high[axis + 12])
        for row in range(len(coords) // 4 * 4, len(coords)):
            out[0, axis], out[1, axis] = min(out[0, axis], coords[row, axis]), max(out[1, axis], coords[row, axis])


@Kernel
def _keys_kernel(task, out, coords, low, strides):
    for row in range(task.start, task.stop):
        key = 0
        for axis in range(4):
            key += (coords[row, axis] - low[axis]) * strides[axis]
        out[row] = key


@Kernel
def _sort_kernel(task, out_keys, out_rows, spare_keys, spare_rows, in_keys, counts, digit_bits):
    """A stable radix sort, least significant digit first. Keys that are already sorted are only copied."""
    size = len(in_keys)
    passes = len(counts)
    digit_mask = counts.shape[1] - 1
    descents = 0
    for row in range(1, size):
        descents += in_keys[row] < in_keys[row - 1]
    keys = at(out_keys, 0)
    rows = at(out_rows, 0)
    next_keys = at(spare_keys, 0)
    next_rows = at(spare_rows, 0)
    if descents and passes % 2:  # so that the last pass writes the outputs
        keys, rows, next_keys, next_rows = next_keys, next_rows, keys, rows
    for row in range(size):
        keys[row], rows[row] = in_keys[row], row
    for pass_index in range(passes if descents else 0):
        cursors = at(counts, pass_index * (digit_mask + 1))
        shift = pass_index * digit_bits
        total = 0
        for row in range(size):
            cursors[keys[row] >> shift & digit_mask] += 1
        for value in range(digit_mask + 1):
            cursors[value], total = total, total + cursors[value]
        for row in range(size):
            key = keys[row]
            destination = cursors[key >> shift & digit_mask]
            cursors[key >> shift & digit_mask] = destination + 1
            next_keys[destination], next_rows[destination] = key, rows[row]
        keys, rows, next_keys, next_rows = next_keys, next_rows, keys, rows


@Kernel
def _unique_kernel(task, inverse, keys, rows, count):
    """Numbers the runs of equal sorted keys in `inverse`, and moves one row of each run to the front of `rows`."""
    unique_id = -1
    previous_key = -1
    for index in range(len(keys)):
        unique_id += keys[index] != previous_key
        previous_key = keys[index]
        row = rows[index]
        inverse[row], rows[unique_id] = unique_id, row
    count[0] = unique_id + 1
