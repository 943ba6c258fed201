"""Weighted aggregation: small matrix products for each output point, on its neighbours' rows."""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.groups import check_rows, group, reduce_groups
from sparsefuse.ops.cpu.microkernel import small_product
from sparsefuse.ops.cpu.runtime import Kernel, helper, scratch
from sparsefuse.ops.cpu.simd import BLOCK, LANES, at, load, on_stack, splat, store, transpose, whole_vectors

_POINTS = 32  # in a task


def weighted(out: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    check_rows(rows, len(feat), -1)
    (_, k, j), c = weights.shape, feat.shape[1]
    _forward_kernel[len(rows), _POINTS](
        out.view(-1, c), feat, rows, weights.view(*rows.shape, j).float(), _room(k, c), _room(j, c), np.arange(j),
        _row_starts(j, c),
    )  # fmt: skip


def weighted_backward(out: tuple[Tensor, Tensor], grad: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    (grad_feat, grad_weights), (_, k, j), c = out, weights.shape, feat.shape[1]
    by_neighbor = feat.new_empty((rows.numel(), c))
    _backward_kernel[len(rows), _POINTS](
        by_neighbor, grad_weights.view(-1, j), grad.view(-1, c), feat, rows, weights.float(),
        _room(k, c), _room(j, c), _room(c, j), _room(k, j), _row_starts(k, c), _row_starts(k, j), np.arange(k) * j,
    )  # fmt: skip
    reduce_groups(grad_feat, by_neighbor, group(rows, len(feat)))


def _room(rows: int, columns: int) -> np.ndarray:
    """A float32 matrix for each thread, with rows of whole vectors."""
    return scratch(rows, whole_vectors(columns))


def _row_starts(rows: int, columns: int) -> np.ndarray:
    return np.arange(rows) * whole_vectors(columns)


@helper
def _gather(out, feat, rows):
    for k in range(len(rows)):
        for column in range(0, out.shape[1], LANES):
            store(out, k, column, load(feat, rows[k], column) if rows[k] >= 0 else splat(0))


@helper
def _product(out, first, sums, sum_rows, a, a_rows, a_step, b):
    """`a·b` into the rows of `out` from `first`, by way of `sums`."""
    small_product(sums, sum_rows, a, a_rows, a_step, b, out.shape[1])
    for row in range(len(sums)):
        for column in range(0, out.shape[1], LANES):
            store(out, first + row, column, load(sums, row, column))


@Kernel
def _forward_kernel(task, out, feat, rows, weights, gathered, sums, filters, sum_rows):
    gathered, sums = gathered[task.thread], sums[task.thread]
    for point in range(task.start, task.stop):
        _gather(gathered, feat, rows[point])
        _product(out, point * len(filters), sums, sum_rows, at(weights[point], 0), filters, len(filters), gathered)


@Kernel
def _backward_kernel(
    task, by_neighbor, grad_weights, grad, feat, rows, weights,
    by_channel, upstream, turned, by_filter, channel_rows, filter_rows, weight_rows,
):  # fmt: skip
    """`by_channel` [K, C] holds first the neighbours' features, and then their gradients."""
    by_channel, upstream = by_channel[task.thread], upstream[task.thread]
    turned, by_filter, step = turned[task.thread], by_filter[task.thread], np.intp(1)
    block = on_stack(BLOCK, np.float32)
    for point in range(task.start, task.stop):
        first, filters = point * rows.shape[1], len(upstream)
        for row in range(filters):
            for column in range(0, upstream.shape[1], LANES):
                store(upstream, row, column, load(grad, point * filters + row, column))
        for top in range(0, filters, LANES):
            for left in range(0, len(turned), LANES):
                for n in range(LANES):
                    store(block, 0, n * LANES, load(upstream, min(top + n, filters - 1), left))
                transpose(block)
                for n in range(min(LANES, len(turned) - left)):
                    store(turned, left + n, top, load(block, 0, n * LANES))
        _gather(by_channel, feat, rows[point])
        _product(grad_weights, first, by_filter, filter_rows, at(by_channel, 0), channel_rows, step, turned)
        _product(by_neighbor, first, by_channel, channel_rows, at(weights[point], 0), weight_rows, step, upstream)
