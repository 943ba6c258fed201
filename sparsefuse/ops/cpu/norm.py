"""Batch normalisation: one pass for partial sums and one to apply them, in each direction."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, as_array, by_rows, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, fma, load, relu, splat, store, where, whole_vectors
from sparsefuse.ops.dispatch import cdiv


def batch_norm(
    out: tuple[Tensor, ...], x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, num_valid: Tensor | None,
    running_mean: Tensor, running_var: Tensor, momentum: float, eps: float, relu: bool,
) -> None:  # fmt: skip
    (normal, mean, rstd), real = out, _real(x, num_valid)
    _moments_kernel[by_rows(real)](parts := _partial_sums(real), real)
    _statistics_kernel.serial(mean, rstd, variance := torch.empty_like(mean), parts, real, float(eps))
    if real.shape[0] > 1:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_(variance.to(running_var.dtype), momentum)
    normalize(_real(normal, num_valid, clear=True), real, weight, bias, residual, mean, rstd, relu)


def normalize(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    relu: bool,
) -> None:
    _apply_kernel[by_rows(x)](out, x, or_empty(residual, 2, x.dtype), _affine(weight, bias, mean, rstd), relu)


def batch_norm_backward(
    out: tuple[Tensor, ...], grad: Tensor, x: Tensor, relu: bool, weight: Tensor, bias: Tensor,
    num_valid: Tensor | None, mean: Tensor, rstd: Tensor, is_frozen: bool,
) -> None:  # fmt: skip
    (grad_x, grad_weight, grad_bias), real = out, _real(x, num_valid)
    inputs = as_array(grad), as_array(real), _affine(weight, bias, mean, rstd), relu
    _gradient_sums_kernel[by_rows(real)](parts := _partial_sums(real), *inputs)
    share = 0.0 if is_frozen else 1 / max(1, real.shape[0])
    _totals_kernel.serial(grad_weight, grad_bias, parts, rstd, share)
    _input_gradient_kernel[by_rows(real)](_real(grad_x, num_valid, clear=True), parts, *inputs)


def _real(x: Tensor, num_valid: Tensor | None, clear: bool = False) -> Tensor:
    """`x` without its padding rows, which `clear` fills with zeros."""
    if num_valid is None or (rows := int(num_valid)) == len(x):
        return x
    if clear:
        x[rows:] = 0
    return x[:rows]


def _affine(weight: Tensor, bias: Tensor, mean: Tensor, rstd: Tensor) -> np.ndarray:
    """What is taken from a value, what it is then scaled by, and what is then added."""
    table = np.zeros((3, whole_vectors(channels := mean.shape[0])), np.float32)
    table[0, :channels], table[2, :channels] = mean.numpy(), as_array(bias.float())
    np.multiply(as_array(weight.float()), rstd.numpy(), out=table[1, :channels])
    return table


def _partial_sums(x: Tensor) -> np.ndarray:
    """Two rows for each task."""
    return np.zeros((2 * max(1, cdiv(*by_rows(x))), whole_vectors(x.shape[1])), np.float32)


@helper
def _totals(parts, column):
    """The tasks' two sums, added in order."""
    first = second = splat(0)
    for row in range(0, len(parts), 2):
        first, second = first + load(parts, row, column), second + load(parts, row + 1, column)
    return first, second


@helper
def _add_sums(parts, task, column, term, factor):
    """Adds `term` to the task's first sum, and `term·factor` to its second."""
    store(parts, 2 * task.number, column, load(parts, 2 * task.number, column) + term)
    store(parts, 2 * task.number + 1, column, fma(term, factor, load(parts, 2 * task.number + 1, column)))


@helper
def _normalized(x, row, column, affine):
    """The value less the mean, and the norm's result."""
    centred = load(x, row, column) - load(affine, 0, column)
    return centred, fma(centred, load(affine, 1, column), load(affine, 2, column))


@helper
def _through_relu(grad, x, row, column, affine, has_relu):
    """The gradient ahead of the ReLU, whose input is cheaper to compute again than to read, and the centred value."""
    upstream, (centred, before_relu) = load(grad, row, column), _normalized(x, row, column, affine)
    return where(before_relu > 0, upstream, 0) if has_relu else upstream, centred


@Kernel
def _moments_kernel(task, parts, x):
    """Moments are taken about the first row, so that a large mean does not cancel the variance away."""
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            moved = load(x, row, column) - load(x, 0, column)
            _add_sums(parts, task, column, moved, moved)


@Kernel
def _statistics_kernel(task, mean, rstd, unbiased, parts, x, eps):
    rows = len(x)
    for column in range(0, len(mean), LANES):
        total, squares = _totals(parts, column)
        drift = total / max(1, rows)
        store(mean, 0, column, load(x, 0, column) + drift if rows else drift)
        store(unbiased, 0, column, relu(squares / max(1, rows) - drift * drift))
    for column in range(len(mean)):
        rstd[column] = 1 / np.sqrt(unbiased[column] + eps)
        unbiased[column] *= rows / max(1, rows - 1)


@Kernel
def _apply_kernel(task, out, x, residual, affine, has_relu):
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            value = _normalized(x, row, column, affine)[1]
            if len(residual):
                value += load(residual, row, column)
            store(out, row, column, relu(value) if has_relu else value)


@Kernel
def _gradient_sums_kernel(task, parts, grad, x, affine, has_relu):
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            upstream, centred = _through_relu(grad, x, row, column, affine, has_relu)
            _add_sums(parts, task, column, upstream, centred)


@Kernel
def _totals_kernel(task, grad_weight, grad_bias, parts, rstd, share):
    """The first two rows of `parts` become what flows back through the mean, and through the variance."""
    for column in range(0, len(rstd), LANES):
        (total, moment), scale = _totals(parts, column), load(rstd, 0, column)
        store(grad_bias, 0, column, total)
        store(grad_weight, 0, column, moment * scale)
        store(parts, 0, column, total * share)
        store(parts, 1, column, moment * scale * scale * share)


@Kernel
def _input_gradient_kernel(task, out, through_statistics, grad, x, affine, has_relu):
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            upstream, centred = _through_relu(grad, x, row, column, affine, has_relu)
            lost = fma(centred, load(through_statistics, 1, column), load(through_statistics, 0, column))
            store(out, row, column, (upstream - lost) * load(affine, 1, column))
