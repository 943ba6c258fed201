"""Weighted aggregation: small matrix products for each output point, on its neighbours' rows."""

from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.groups import check_rows, group, reduce_groups
from sparsefuse.ops.cpu.runtime import Kernel, helper, scratch
from sparsefuse.ops.cpu.simd import LANES, load, matrix_at, splat, store
from sparsefuse.ops.cpu.small import pitch, product, room_for, transpose_into

_POINTS = 32  # in a task


def weighted(out: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    if weights.shape[:2] != rows.shape:
        raise InputError(f"weights of shape {list(weights.shape)} do not fit rows of shape {list(rows.shape)}")
    check_rows(rows, len(feat), -1)
    room = scratch(2, room_for(max(weights.shape[1:]), feat.shape[1]))
    _forward_kernel[len(rows), _POINTS](out, feat, rows, weights.float(), room)


def weighted_backward(out: tuple[Tensor, Tensor], grad: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    (grad_feat, grad_weights), (_, k, j), c = out, weights.shape, feat.shape[1]
    by_neighbor, room = (
        feat.new_empty((*rows.shape, c)),
        scratch(4, max(room_for(max(k, j), c), room_for(max(k, c), j))),
    )
    _backward_kernel[len(rows), _POINTS](by_neighbor, grad_weights, grad, feat, rows, weights.float(), room)
    reduce_groups(grad_feat, by_neighbor.flatten(0, 1), group(rows, len(feat)))


@helper
def _gather(out, feat, rows):
    for k in range(len(rows)):
        for column in range(0, out.shape[1], LANES):
            store(out, k, column, load(feat, rows[k], column) if rows[k] >= 0 else splat(0))


@helper
def _copy(out, x):
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            store(out, row, column, load(x, row, column))


@Kernel
def _forward_kernel(task, out, feat, rows, weights, room):
    (_, k, j), c = weights.shape, feat.shape[1]
    gathered, sums = (
        matrix_at(room[task.thread, 0], k, c, pitch(c), 1),
        matrix_at(room[task.thread, 1], j, c, pitch(c), 1),
    )
    for point in range(task.start, task.stop):
        _gather(gathered, feat, rows[point])
        product(sums, matrix_at(weights[point], j, k, 1, j), gathered)
        _copy(out[point], sums)


@Kernel
def _backward_kernel(task, by_neighbor, grad_weights, grad, feat, rows, weights, room):
    """`by_channel` holds first the neighbours' features, and then their gradients."""
    (_, k, j), c = weights.shape, feat.shape[1]
    by_channel, upstream = (
        matrix_at(room[task.thread, 0], k, c, pitch(c), 1),
        matrix_at(room[task.thread, 1], j, c, pitch(c), 1),
    )
    turned, by_filter = (
        matrix_at(room[task.thread, 2], c, j, pitch(j), 1),
        matrix_at(room[task.thread, 3], k, j, pitch(j), 1),
    )
    for point in range(task.start, task.stop):
        _copy(upstream, grad[point])
        transpose_into(turned, upstream)
        _gather(by_channel, feat, rows[point])
        product(by_filter, by_channel, turned)
        _copy(grad_weights[point], by_filter)
        product(by_channel, matrix_at(weights[point], k, j, j, 1), upstream)
        _copy(by_neighbor[point], by_channel)
