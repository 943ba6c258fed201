"""Scatter reductions (sum, mean and max) of rows into groups."""

from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.groups import check_rows, group, reduce_groups
from sparsefuse.ops.cpu.runtime import Kernel, by_rows
from sparsefuse.ops.cpu.simd import LANES, load, splat, store, where


def reduce_rows(out: Tensor, x: Tensor, rows: Tensor, size: int, reduce: str) -> None:
    if rows.shape != x.shape[:1]:
        raise InputError(f"{len(x)} rows of features need as many numbers, not {list(rows.shape)}")
    check_rows(rows, size)
    reduce_groups(out, x, group(rows, size), reduce)


def max_backward(out: Tensor, grad: Tensor, x: Tensor, maxima: Tensor, rows: Tensor) -> None:
    _max_backward_kernel[by_rows(grad)](out, grad, x, maxima, *group(rows, len(grad)))


@Kernel
def _max_backward_kernel(task, out, grad, x, maxima, starts, members):
    """Divides each group's gradient equally among the rows that tie for its maximum."""
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            largest = load(maxima, row, column)
            ties = splat(0)
            for index in range(starts[row], starts[row + 1]):
                ties += where(load(x, members[index], column) == largest, 1, 0)
            share = load(grad, row, column) / ties
            for index in range(starts[row], starts[row + 1]):
                store(out, members[index], column, where(load(x, members[index], column) == largest, share, 0))
