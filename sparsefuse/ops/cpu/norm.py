"""Batch normalisation: one pass for partial sums and one to apply them, in each direction."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, by_rows, cdiv, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, fma, load, relu, store, where, whole_vectors


def batch_norm(
    out: tuple[Tensor, ...], x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, used: Tensor | None,
    running_mean: Tensor, running_var: Tensor, momentum: float, eps: float, relu: bool,
) -> None:  # fmt: skip
    (normal, mean, rstd), real = out, _real(x, used)
    rows = len(real)
    pivot = real[0].float().numpy(force=True) if rows else np.zeros(x.shape[1], np.float32)
    _moments_kernel[by_rows(real)](parts := _partial_sums(real), real, pivot)
    drift, squares = _totals(parts, x) / max(1, rows)
    variance = np.maximum(squares - drift * drift, 0)
    mean.numpy()[:], rstd.numpy()[:] = pivot + drift, (variance + eps) ** -0.5
    if rows > 1:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_(torch.from_numpy(variance * (rows / (rows - 1))).to(running_var.dtype), momentum)
    normalize(_real(normal, used, clear=True), real, weight, bias, residual, mean, rstd, relu)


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
    used: Tensor | None, mean: Tensor, rstd: Tensor, is_frozen: bool,
) -> None:  # fmt: skip
    (grad_x, grad_weight, grad_bias), real = out, _real(x, used)
    inputs = grad, real, _affine(weight, bias, mean, rstd), relu
    _gradient_sums_kernel[by_rows(real)](parts := _partial_sums(real), *inputs)
    total, moment = _totals(parts, x)
    grad_bias.numpy()[:], grad_weight.numpy()[:] = total, moment * rstd.numpy()
    share = 0.0 if is_frozen else 1 / max(1, len(real))
    through_statistics = _table(total * share, moment * rstd.numpy() ** 2 * share)
    _input_gradient_kernel[by_rows(real)](_real(grad_x, used, clear=True), through_statistics, *inputs)


def _real(x: Tensor, used: Tensor | None, clear: bool = False) -> Tensor:
    """`x` without its padding rows, which `clear` fills with zeros."""
    if used is None or (rows := int(used)) == len(x):
        return x
    if clear:
        x[rows:] = 0
    return x[:rows]


def _table(*rows: np.ndarray) -> np.ndarray:
    """Values for each channel, in rows of whole vectors."""
    table = np.zeros((len(rows), whole_vectors(len(rows[0]))), np.float32)
    table[:, : len(rows[0])] = rows
    return table


def _affine(weight: Tensor, bias: Tensor, mean: Tensor, rstd: Tensor) -> np.ndarray:
    """What is taken from a value, what it is then scaled by, and what is then added."""
    return _table(mean.numpy(), weight.float().numpy(force=True) * rstd.numpy(), bias.float().numpy(force=True))


def _partial_sums(x: Tensor) -> np.ndarray:
    """Two rows for each task."""
    return np.zeros((2 * cdiv(*by_rows(x)), whole_vectors(x.shape[1])), np.float32)


def _totals(parts: np.ndarray, x: Tensor) -> np.ndarray:
    return parts.reshape(-1, 2, parts.shape[1]).sum(0, dtype=np.float64)[:, : x.shape[1]]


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
def _moments_kernel(task, parts, x, pivot):
    """Moments are taken about one row, so that a large mean does not cancel the variance away."""
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            moved = load(x, row, column) - load(pivot, 0, column)
            _add_sums(parts, task, column, moved, moved)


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
def _input_gradient_kernel(task, out, through_statistics, grad, x, affine, has_relu):
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            upstream, centred = _through_relu(grad, x, row, column, affine, has_relu)
            lost = fma(centred, load(through_statistics, 1, column), load(through_statistics, 0, column))
            store(out, row, column, (upstream - lost) * load(affine, 1, column))
