"""Interpolation: each output row is a weighted sum of a few input rows."""

from torch import Tensor

from sparsefuse.ops.cpu.groups import check_rows, group, reduce_groups
from sparsefuse.ops.cpu.runtime import Kernel, by_rows
from sparsefuse.ops.cpu.simd import LANES, fma, load, splat, store


def interpolate(out: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    check_rows(rows, len(feat), -1)
    _forward_kernel[by_rows(out)](out, feat, rows, weights.view(rows.shape))


def interpolate_backward(out: Tensor, grad: Tensor, rows: Tensor, weights: Tensor, size: int) -> None:
    reduce_groups(out, grad, group(rows, size), weights=weights)


@Kernel
def _forward_kernel(task, out, feat, rows, weights):
    for row in range(task.start, task.stop):
        for column in range(0, feat.shape[1], LANES):
            acc = splat(0)
            for k in range(rows.shape[1]):
                if rows[row, k] >= 0:
                    acc = fma(load(feat, rows[row, k], column), weights[row, k], acc)
            store(out, row, column, acc)
