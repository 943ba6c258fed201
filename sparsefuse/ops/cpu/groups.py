"""Rows grouped by where they are sent. A sum then runs over one group in a fixed order, and needs no atomics."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.runtime import Kernel, by_rows, or_empty
from sparsefuse.ops.cpu.simd import LANES, at, fma, load, maximum, splat, store

_REDUCTIONS = ("sum", "mean", "max")


class Groups(NamedTuple):
    starts: np.ndarray  # int64 [size + 1]
    members: np.ndarray  # int64: the places in `rows` that hold each number, rising


def check_rows(rows: Tensor, size: int, least: int = 0) -> None:
    """Kernels check no index, so this stands between a caller's rows and memory."""
    if rows.numel():
        low, high = map(int, rows.aminmax())
        if low < least or high >= size:
            raise InputError(f"rows must lie from {least} to {size - 1}, and these run from {low} to {high}")


def check_clouds(ptr: Tensor, rows: int) -> None:
    """The same for the clouds' bounds."""
    ends = ptr.tolist()
    if ends[0] != 0 or ends[-1] != rows or ends != sorted(ends):
        raise InputError(f"the clouds' bounds must rise from 0 to the {rows} rows that there are, not to {ends[-1]}")


def group(rows: Tensor, size: int) -> Groups:
    """A counting sort of integer `rows`, of any shape and below `size`. Negative ones join no group."""
    starts, members = np.zeros(size + 2, np.int64), np.empty(rows.numel(), np.int64)
    _group_kernel.serial(starts, members, rows.view(-1))
    return Groups(starts[:-1], members)


def reduce_groups(out: Tensor, x: Tensor, groups: Groups, reduce: str = "sum", weights: Tensor | None = None) -> None:
    """`out[g]` from the rows of `x` in group `g`. With `weights` [N, K], member `n·K + k` is row `n`, weighted."""
    _reduce_kernel[by_rows(out)](out, x, *groups, or_empty(weights, 2, torch.float32), _REDUCTIONS.index(reduce))


@Kernel
def _group_kernel(task, starts, members, rows):
    for member in range(len(rows)):
        if rows[member] >= 0:
            starts[rows[member] + 2] += 1
    for number in range(2, len(starts)):
        starts[number] += starts[number - 1]
    for member in range(len(rows)):
        if rows[member] >= 0:
            members[starts[rows[member] + 1]] = member
            starts[rows[member] + 1] += 1


@Kernel
def _reduce_kernel(task, out, x, starts, members, weights, reduce):
    shares = at(weights, 0)
    for row in range(task.start, task.stop):
        first, end = starts[row], starts[row + 1]
        for column in range(0, out.shape[1], LANES):
            total = splat(-np.inf if reduce == 2 and end > first else 0.0)
            for place in range(first, end):
                member = members[place]
                if reduce == 2:
                    total = maximum(total, load(x, member, column))
                elif len(weights):
                    total = fma(load(x, member // weights.shape[1], column), shares[member], total)
                else:
                    total += load(x, member, column)
            store(out, row, column, total / max(1, end - first) if reduce == 1 else total)
