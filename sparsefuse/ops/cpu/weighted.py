"""PointConv's weighted aggregation: for each output point, a small matrix product over its neighbours' features."""

from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.groups import check_rows, group, reduce_groups
from sparsefuse.ops.cpu.runtime import Kernel, helper, scratch
from sparsefuse.ops.cpu.simd import LANES, load, matrix_at, splat, store
from sparsefuse.ops.cpu.small import padded_matrix, padded_size, product, transpose_into

_TASK_POINTS = 32


def weighted(out: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    if weights.shape[:2] != rows.shape:
        raise InputError(f"weights of shape {list(weights.shape)} do not fit rows of shape {list(rows.shape)}")
    check_rows(rows, len(feat), -1)
    buffers = scratch(2, padded_size(max(weights.shape[1:]), feat.shape[1]))
    _forward_kernel[len(rows), _TASK_POINTS](out, feat, rows, weights.float(), buffers)


def weighted_backward(out: tuple[Tensor, Tensor], grad: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    grad_feat, grad_weights = out
    _, k, j = weights.shape
    c = feat.shape[1]
    grad_neighbors = feat.new_empty((*rows.shape, c))
    buffers = scratch(4, max(padded_size(max(k, j), c), padded_size(max(k, c), j)))
    _backward_kernel[len(rows), _TASK_POINTS](grad_neighbors, grad_weights, grad, feat, rows, weights.float(), buffers)
    reduce_groups(grad_feat, grad_neighbors.flatten(0, 1), group(rows, len(feat)))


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
def _forward_kernel(task, out, feat, rows, weights, buffers):
    _, k, j = weights.shape
    c = feat.shape[1]
    gathered = padded_matrix(buffers[task.thread, 0], k, c)
    result = padded_matrix(buffers[task.thread, 1], j, c)
    for point in range(task.start, task.stop):
        _gather(gathered, feat, rows[point])
        product(result, matrix_at(weights[point], j, k, 1, j), gathered)
        _copy(out[point], result)


@Kernel
def _backward_kernel(task, grad_neighbors, grad_weights, grad, feat, rows, weights, buffers):
    """For each point, `gathered` holds the neighbours' features first, and is then reused for their gradients."""
    _, k, j = weights.shape
    c = feat.shape[1]
    gathered = padded_matrix(buffers[task.thread, 0], k, c)
    grad_out = padded_matrix(buffers[task.thread, 1], j, c)
    grad_out_t = padded_matrix(buffers[task.thread, 2], c, j)
    grad_point_weights = padded_matrix(buffers[task.thread, 3], k, j)
    for point in range(task.start, task.stop):
        _copy(grad_out, grad[point])
        transpose_into(grad_out_t, grad_out)
        _gather(gathered, feat, rows[point])
        product(grad_point_weights, gathered, grad_out_t)
        _copy(grad_weights[point], grad_point_weights)
        product(gathered, matrix_at(weights[point], k, j, j, 1), grad_out)
        _copy(grad_neighbors[point], gathered)
