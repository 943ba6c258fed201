"""Keys of voxels: their bounds, a radix sort, and the distinct ones."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel
from sparsefuse.ops.cpu.simd import at, on_stack
from sparsefuse.ops.dispatch import cdiv

_ROWS = 1 << 14
_DIGIT_BITS = 11


def column_bounds(out: Tensor, coords: Tensor) -> None:
    _bounds_kernel.serial(out, coords)


def linear_keys(out: Tensor, coords: Tensor, low: list[int], strides: list[int]) -> None:
    _keys_kernel[len(coords), _ROWS](out, coords, np.array(low), np.array(strides))


def sort_keys(out: tuple[Tensor, Tensor], keys: Tensor, bits: int) -> None:
    passes = max(1, cdiv(bits, _DIGIT_BITS))
    digit = cdiv(bits, passes)
    spare = [torch.empty_like(own) for own in out]
    _sort_kernel.serial(*out, *spare, keys, np.zeros((passes, 1 << digit), np.int64), digit)


def distinct_rows(coords: Tensor, keys: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    ordered = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.int32)
    sort_keys(ordered, keys, bits)
    inverse = torch.empty_like(keys)
    _number_kernel.serial(inverse, *ordered, count := np.zeros(1, np.int64))
    return coords.index_select(0, ordered[1][: count[0]]), inverse


@Kernel
def _bounds_kernel(task, out, coords):
    """Four rows go at a time, as one vector."""
    low, high, values = on_stack(16, np.int64), on_stack(16, np.int64), at(coords, 0)
    for lane in range(16):
        low[lane] = high[lane] = values[lane % 4]
    for first in range(0, coords.size - 15, 16):
        for lane in range(16):
            low[lane], high[lane] = min(low[lane], values[first + lane]), max(high[lane], values[first + lane])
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
def _sort_kernel(task, out_keys, out_rows, spare_keys, spare_rows, given, counts, digit):
    """Stable, from the lowest digit up. Keys that are in order already are only copied."""
    size, passes, last = len(given), len(counts), counts.shape[1] - 1
    falls = 0
    for row in range(1, size):
        falls += given[row] < given[row - 1]
    keys, rows, next_keys, next_rows = at(out_keys, 0), at(out_rows, 0), at(spare_keys, 0), at(spare_rows, 0)
    if falls and passes % 2:  # so that the last pass writes the outputs
        keys, rows, next_keys, next_rows = next_keys, next_rows, keys, rows
    for row in range(size):
        keys[row], rows[row] = given[row], row
    for number in range(passes if falls else 0):
        places, shift, total = at(counts, number * (last + 1)), number * digit, 0
        for row in range(size):
            places[keys[row] >> shift & last] += 1
        for value in range(last + 1):
            places[value], total = total, total + places[value]
        for row in range(size):
            key = keys[row]
            place = places[key >> shift & last]
            places[key >> shift & last] = place + 1
            next_keys[place], next_rows[place] = key, rows[row]
        keys, rows, next_keys, next_rows = next_keys, next_rows, keys, rows


@Kernel
def _number_kernel(task, inverse, keys, rows, count):
    """Numbers the runs of equal keys, and leaves one row of each at the front of `rows`."""
    number, before = -1, -1
    for place in range(len(keys)):
        number += keys[place] != before
        before, row = keys[place], rows[place]
        inverse[row], rows[number] = number, row
    count[0] = number + 1
