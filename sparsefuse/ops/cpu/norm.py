"""Batch normalisation. Forward and backward each take two passes: one for partial sums, and one to apply them."""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, accumulators, as_array, by_rows, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, fma, load, relu, round_up_to_lanes, splat, store, where
from sparsefuse.ops.dispatch import cdiv


def batch_norm(
    out: tuple[Tensor, ...], x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, num_valid: Tensor | None,
    running_mean: Tensor, running_var: Tensor, momentum: float, eps: float, relu: bool,
) -> None:  # fmt: skip
    normalized, mean, rstd = out
    valid = _valid_rows(x, num_valid)
    launch, rows, parts = by_rows(valid), as_array(valid), _partial_sums(valid)
    _moments_kernel[launch](parts, rows)
    running = running_mean.float(), running_var.float()
    _statistics_kernel.serial(mean, rstd, *running, parts, rows, float(momentum), float(eps))
    for buffer, updated in zip((running_mean, running_var), running, strict=True):
        if updated is not buffer:
            buffer.copy_(updated)
    normalize(_valid_rows(normalized, num_valid, clear=True), valid, weight, bias, residual, mean, rstd, relu)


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
    grad_x, grad_weight, grad_bias = out
    valid = _valid_rows(x, num_valid)
    inputs = as_array(grad), as_array(valid), _affine(weight, bias, mean, rstd), relu
    parts = _partial_sums(valid)
    _gradient_sums_kernel[by_rows(valid)](parts, *inputs)
    inv_count = 0.0 if is_frozen else 1 / max(1, valid.shape[0])
    _totals_kernel.serial(grad_weight, grad_bias, parts, rstd, inv_count)
    _input_gradient_kernel[by_rows(valid)](_valid_rows(grad_x, num_valid, clear=True), parts, *inputs)


def _valid_rows(x: Tensor, num_valid: Tensor | None, clear: bool = False) -> Tensor:
    """Returns the first `num_valid` rows of `x`. With `clear`, the padding rows after them are set to zero."""
    if num_valid is None or (rows := int(num_valid)) == len(x):
        return x
    if clear:
        x[rows:] = 0
    return x[:rows]


def _affine(weight: Tensor, bias: Tensor, mean: Tensor, rstd: Tensor) -> np.ndarray:
    """Returns the rows `mean`, `scale` and `bias` of `(x - mean)·scale + bias`: float32 [3, padded C]."""
    channels = mean.shape[0]
    table = np.zeros((3, round_up_to_lanes(channels)), np.float32)
    table[0, :channels], table[2, :channels] = mean.numpy(), as_array(bias.float())
    np.multiply(as_array(weight.float()), rstd.numpy(), out=table[1, :channels])
    return table


def _partial_sums(x: Tensor) -> np.ndarray:
    """Allocates two zeroed rows of partial sums for each task of a launch over the rows of `x`."""
    return accumulators(2 * max(1, cdiv(*by_rows(x))), x.shape[1])


@helper
def _totals(parts, column):
    """Adds up the first and the second partial sums of all tasks, in task order."""
    first = second = splat(0)
    for row in range(0, len(parts), 2):
        first, second = first + load(parts, row, column), second + load(parts, row + 1, column)
    return first, second


@helper
def _add_sums(parts, task, column, term, factor):
    """Adds `term` to the task's first sum, and `term·factor` to its second."""
    store(parts, 2 * task.id, column, load(parts, 2 * task.id, column) + term)
    store(parts, 2 * task.id + 1, column, fma(term, factor, load(parts, 2 * task.id + 1, column)))


@helper
def _normalized(x, row, column, affine):
    """Returns `x - mean` and the normalised output, for one vector of channels."""
    centred = load(x, row, column) - load(affine, 0, column)
    return centred, fma(centred, load(affine, 1, column), load(affine, 2, column))


@helper
def _through_relu(grad, x, row, column, affine, has_relu):
    """Returns the gradient with respect to the ReLU's input, and `x - mean`.

    The ReLU's input is recomputed, which is cheaper than reading a saved copy.
    """
    upstream = load(grad, row, column)
    centred, before_relu = _normalized(x, row, column, affine)
    return where(before_relu > 0, upstream, 0) if has_relu else upstream, centred


@Kernel
def _moments_kernel(task, parts, x):
    """Sums values and squares relative to the first row, so that a large mean does not cancel the variance away."""
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            shifted = load(x, row, column) - load(x, 0, column)
            _add_sums(parts, task, column, shifted, shifted)


@Kernel
def _statistics_kernel(task, mean, rstd, running_mean, running_var, parts, x, momentum, eps):
    rows = len(x)
    for column in range(0, len(mean), LANES):
        total, squares = _totals(parts, column)
        shifted_mean = total / max(1, rows)
        store(mean, 0, column, load(x, 0, column) + shifted_mean if rows else shifted_mean)
        store(rstd, 0, column, relu(squares / max(1, rows) - shifted_mean * shifted_mean))
    for column in range(len(mean)):
        variance = rstd[column]
        rstd[column] = 1 / np.sqrt(variance + eps)
        if rows > 1:
            running_mean[column] += momentum * (mean[column] - running_mean[column])
            running_var[column] += momentum * (variance * rows / (rows - 1) - running_var[column])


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
def _totals_kernel(task, grad_weight, grad_bias, parts, rstd, inv_count):
    """Finishes the gradients of the weight and the bias.

    It also overwrites the first two rows of `parts` with the terms that flow back through the mean and the variance,
    for `_input_gradient_kernel`.
    """
    for column in range(0, len(rstd), LANES):
        total, moment = _totals(parts, column)
        scale = load(rstd, 0, column)
        store(grad_bias, 0, column, total)
        store(grad_weight, 0, column, moment * scale)
        store(parts, 0, column, total * inv_count)
        store(parts, 1, column, moment * scale * scale * inv_count)


@Kernel
def _input_gradient_kernel(task, out, grad_statistics, grad, x, affine, has_relu):
    for row in range(task.start, task.stop):
        for column in range(0, x.shape[1], LANES):
            upstream, centred = _through_relu(grad, x, row, column, affine, has_relu)
            correction = fma(centred, load(grad_statistics, 1, column), load(grad_statistics, 0, column))
            store(out, row, column, (upstream - correction) * load(affine, 1, column))
