"""Scatter as a segment reduction. Rows are grouped by target, so a sum has a fixed order and needs no atomics."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.runtime import Kernel, by_rows, or_empty
from sparsefuse.ops.cpu.simd import LANES, at, fma, load, maximum, splat, store

_REDUCTIONS = ("sum", "mean", "max")
_MEAN = _REDUCTIONS.index("mean")
_MAX = _REDUCTIONS.index("max")


class Groups(NamedTuple):
    """Groups in CSR form: group `g` is `members[starts[g] : starts[g + 1]]`."""

    starts: np.ndarray  # int64 [size + 1]
    members: np.ndarray  # int64: indices into the flattened `rows`, ascending within each group


def check_rows(rows: Tensor, size: int, least: int = 0) -> None:
    """Raises unless `least <= rows < size`. Kernels check no index, so a launcher must call this first."""
    if rows.numel():
        low, high = map(int, rows.aminmax())
        if low < least or high >= size:
            raise InputError(f"rows must lie from {least} to {size - 1}, and these run from {low} to {high}")


def check_ptr(ptr: Tensor, rows: int) -> None:
    """Raises unless `ptr` ascends from 0 to `rows`, so that no cloud reaches outside the features."""
    ends = ptr.tolist()
    if ends[0] != 0 or ends[-1] != rows or ends != sorted(ends):
        raise InputError(f"the clouds' ptr must rise from 0 to the {rows} rows that there are, and is {ends}")


def group(rows: Tensor, size: int) -> Groups:
    """Groups the entries of integer `rows` (any shape, below `size`) by counting sort. Negative ones join no group."""
    starts = np.zeros(size + 2, np.int64)
    members = np.empty(rows.numel(), np.int64)
    _group_kernel.serial(starts, members, rows.view(-1))
    return Groups(starts[:-1], members)


def reduce_groups(out: Tensor, x: Tensor, groups: Groups, reduce: str = "sum", weights: Tensor | None = None) -> None:
    """Reduces the rows of `x` in group `g` into `out[g]`.

    With `weights` [N, K], member `n·K + k` stands for `weights[n, k]·x[n]`.
    """
    _reduce_kernel[by_rows(out)](out, x, *groups, or_empty(weights, 2, torch.float32), _REDUCTIONS.index(reduce))


@Kernel
def _group_kernel(task, starts, members, rows):
    """Counts group `g` in `starts[g + 2]`, so that after the prefix sum `starts[g + 1]` is its write cursor.

    Filling the group moves that cursor to the group's end, which is where group `g + 1` starts.
    """
    for member in range(len(rows)):
        if rows[member] >= 0:
            starts[rows[member] + 2] += 1
    for slot in range(2, len(starts)):
        starts[slot] += starts[slot - 1]
    for member in range(len(rows)):
        if rows[member] >= 0:
            members[starts[rows[member] + 1]] = member
            starts[rows[member] + 1] += 1


@Kernel
def _reduce_kernel(task, out, x, starts, members, weights, reduce):
    flat_weights = at(weights, 0)
    for row in range(task.start, task.stop):
        first, end = starts[row], starts[row + 1]
        for column in range(0, out.shape[1], LANES):
            acc = splat(-np.inf if reduce == _MAX and end > first else 0.0)
            for index in range(first, end):
                member = members[index]
                if reduce == _MAX:
                    acc = maximum(acc, load(x, member, column))
                elif len(weights):
                    acc = fma(load(x, member // weights.shape[1], column), flat_weights[member], acc)
                else:
                    acc += load(x, member, column)
            store(out, row, column, acc / max(1, end - first) if reduce == _MEAN else acc)
