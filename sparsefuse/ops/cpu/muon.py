"""Muon's step for all weights in one launch. Each task updates one weight.

A weight is processed in slices along its longer side, in two passes: the first sums the Gram matrix, and the second
applies the update. Between them, the Newton-Schulz rounds run on the small Gram matrix alone.
"""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, inline, routine, scratch
from sparsefuse.ops.cpu.simd import LANES, fma, load, matrix_at, store
from sparsefuse.ops.cpu.small import (
    add_product,
    clear,
    mirror_lower,
    padded_matrix,
    padded_size,
    product,
    symmetric_product,
    transpose_into,
)
from sparsefuse.ops.cpu.subnormals import flush_subnormals, restore_float_mode
from sparsefuse.ops.muon import EPS, NS_STEPS, QUINTIC

_SLICE_LENGTH = 192  # rows or columns in one slice of a weight's longer side


def step(
    _: Tensor,
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    momentum: float,
    decay: float,
    rate: float,
) -> None:
    # The costliest weights go first, so that the threads finish at about the same time.
    originals = sorted(
        zip(weights, grads, means, strict=True), key=lambda triple: -_estimated_cost(*_matrix_shape(triple[0]))
    )
    contiguous = [[tensor.detach().float().contiguous() for tensor in triple] for triple in originals]
    table = np.array(
        [[*(tensor.data_ptr() for tensor in triple), *_matrix_shape(triple[0])] for triple in contiguous], np.int64
    )
    max_side = max(_SLICE_LENGTH, int(table[:, 3:].min(1).max()))
    _step_kernel[len(table), 1](
        table, scratch(4, padded_size(max_side, max_side)), float(momentum), float(decay), float(rate)
    )
    for (weight, _, mean), (new_weight, _, new_mean) in zip(originals, contiguous, strict=True):
        if new_weight.data_ptr() != weight.data_ptr() or new_mean.data_ptr() != mean.data_ptr():
            weight.copy_(new_weight)
            mean.copy_(new_mean)
    torch.autograd.graph.increment_version(weights)


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return weight.shape[0], weight.numel() // weight.shape[0]


def _estimated_cost(rows: int, columns: int) -> int:
    short_side = min(rows, columns)
    return short_side**2 * (2 * max(rows, columns) + 4 * NS_STEPS * short_side)


@routine
def _nesterov_direction(out, grad, mean, top, left, momentum, updates_mean):
    """Fills `out` with `lerp(grad, mean, momentum)` for the slice that starts at `[top, left]`.

    With `updates_mean`, the running mean is first moved towards the gradient, in place.
    """
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            gradient = load(grad, top + row, left + column)
            running = load(mean, top + row, left + column)
            if updates_mean:
                running = fma(gradient - running, 1 - momentum, running)
                store(mean, top + row, left + column, running)
            store(out, row, column, fma(running - gradient, momentum, gradient))


@routine
def _scale_and_add(out, top, left, beta, x, alpha):
    """`out = beta·out + alpha·x`, on the block of `out` that starts at `[top, left]`."""
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            scaled = load(out, top + row, left + column) * beta
            store(out, top + row, left + column, fma(load(x, row, column), alpha, scaled))


@inline
def _sum_gram(gram, grad, mean, momentum, buffers):
    """Updates the running mean, and fills `gram` with the Gram matrix of the direction along its shorter side."""
    short_side, long_side = min(grad.shape), max(grad.shape)
    is_tall = grad.shape[0] > grad.shape[1]
    clear(gram)
    for start in range(0, long_side, _SLICE_LENGTH):
        count = min(_SLICE_LENGTH, long_side - start)
        top, left = (start, 0) if is_tall else (0, start)
        wide = padded_matrix(buffers[1], short_side, count)
        tall = padded_matrix(buffers[3], count, short_side)
        direction, transposed = (tall, wide) if is_tall else (wide, tall)
        _nesterov_direction(direction, grad, mean, top, left, momentum, np.bool_(True))
        transpose_into(transposed, direction)
        add_product(gram, wide, tall, np.bool_(True))
    mirror_lower(gram)


@inline
def _normalize_gram(gram):
    """Rescales `gram` as if the direction had a Frobenius norm of one, and returns the direction's scale factor."""
    trace = 0.0
    for row in range(len(gram)):
        trace += gram[row, row]
    scale = 1 / (np.sqrt(trace) + EPS)
    origin = np.intp(0)  # Numba would compile the callee again for a literal 0
    _scale_and_add(gram, origin, origin, scale * scale, gram, 0.0)
    return scale


@inline
def _newton_schulz(gram, factor, total, spare):
    """Runs the Newton-Schulz rounds, and replaces `gram` by the product of their factors `a·I + b·gram + c·gram²`.

    That product orthogonalizes the matrix that `gram` came from. The other three arguments are scratch matrices.
    All of these are polynomials in one symmetric matrix, so each product is symmetric.
    """
    origin = np.intp(0)
    a, b, c = QUINTIC
    for iteration in range(NS_STEPS):
        symmetric_product(factor, gram, gram)
        _scale_and_add(factor, origin, origin, c, gram, b)
        for row in range(len(factor)):
            factor[row, row] += a
        if iteration == NS_STEPS - 1:
            symmetric_product(gram, factor, total)
            return
        symmetric_product(spare, factor, gram)
        symmetric_product(gram, spare, factor)
        if iteration == 0:
            total, factor = factor, total
        else:
            symmetric_product(spare, factor, total)
            total, spare = spare, total


@inline
def _update_weight(weight, grad, mean, orthogonalizer, momentum, decay, step_size, buffers):
    """`weight = decay·weight + step_size·orthogonalizer·direction`, with the product along the shorter side."""
    short_side, long_side = min(weight.shape), max(weight.shape)
    is_tall = weight.shape[0] > weight.shape[1]
    for start in range(0, long_side, _SLICE_LENGTH):
        count = min(_SLICE_LENGTH, long_side - start)
        top, left = (start, 0) if is_tall else (0, start)
        wide = padded_matrix(buffers[1], short_side, count)
        update = padded_matrix(buffers[2], short_side, count)
        tall = padded_matrix(buffers[3], count, short_side)
        _nesterov_direction(tall if is_tall else wide, grad, mean, top, left, momentum, np.bool_(False))
        if is_tall:
            transpose_into(wide, tall)
        product(update, orthogonalizer, wide)
        if is_tall:
            transpose_into(tall, update)
        _scale_and_add(weight, top, left, decay, tall if is_tall else update, step_size)


@Kernel
def _step_kernel(task, table, thread_buffers, momentum, decay, rate):
    """A row of `table` holds the addresses of a weight, its gradient and its running mean, then its rows and columns.

    Each thread has four buffers. The first holds the Gram matrix throughout, and each step reuses the others.
    """
    float_mode = flush_subnormals()  # a dead unit's momentum fades through them, and its powers do so far sooner
    entry = table[task.id]
    buffers = thread_buffers[task.thread]
    rows, columns = entry[3], entry[4]
    weight = matrix_at(entry[0], rows, columns, columns, 1)
    grad = matrix_at(entry[1], rows, columns, columns, 1)
    mean = matrix_at(entry[2], rows, columns, columns, 1)
    short_side, long_side = min(rows, columns), max(rows, columns)

    gram = padded_matrix(buffers[0], short_side, short_side)
    _sum_gram(gram, grad, mean, momentum, buffers)
    scale = _normalize_gram(gram)

    factor = padded_matrix(buffers[1], short_side, short_side)
    total = padded_matrix(buffers[2], short_side, short_side)
    spare = padded_matrix(buffers[3], short_side, short_side)
    _newton_schulz(gram, factor, total, spare)

    step_size = rate * (-np.sqrt(long_side) * scale)
    _update_weight(weight, grad, mean, gram, momentum, decay, step_size, buffers)
    restore_float_mode(float_mode)
