"""Batch normalisation: one pass for partial sums and one to apply them, in each direction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import (
    block_size,
    load_row,
    load_tile,
    num_row_programs,
    num_valid_rows,
    store_row,
    store_tile,
)


def _launch_config(x: Tensor) -> tuple[tuple[int, int], Tensor, dict[str, int]]:
    """The grid, a buffer for two partial sums from each program, and the kernels' constants."""
    channels, block_c = x.shape[1], block_size(x.shape[1], 64)
    channel_blocks = cdiv(channels, block_c)
    max_parts = 256 if channel_blocks == 1 else 128 if channel_blocks < 8 else 64
    meta = {"C": channels, "MAX_PARTS": max_parts, "BLOCK_M": 128, "BLOCK_C": block_c, "num_warps": 8}
    grid = channel_blocks, num_row_programs(len(x), 128, max_parts)
    partials = x.new_empty((2 * max_parts, channels), dtype=torch.float32)
    return grid, partials, meta


def batch_norm(
    out: tuple[Tensor, ...],
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    num_valid: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    relu: bool,
) -> None:
    grid, partials, meta = _launch_config(x)
    _moments_kernel[grid](partials, x, num_valid, len(x), **meta)
    _apply_kernel[grid](
        *out, partials, x, weight, bias, residual, num_valid, len(x),
        running_mean, running_var, momentum, eps, relu, **meta,
    )  # fmt: skip


def batch_norm_backward(
    out: tuple[Tensor, ...],
    grad: Tensor,
    x: Tensor,
    relu: bool,
    weight: Tensor,
    bias: Tensor,
    num_valid: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    is_frozen: bool,
) -> None:
    assert not is_frozen, "torch differentiates a frozen norm on a GPU"
    grid, partials, meta = _launch_config(x)
    inputs = partials, grad, x, weight, bias, mean, rstd, num_valid, len(x), relu
    _gradient_sums_kernel[grid](*inputs, **meta)
    _input_gradient_kernel[grid](*out, *inputs, **meta)


@triton.jit
def _store_sums(partials, cols, first_sum, second_sum, C: tl.constexpr, MAX_PARTS: tl.constexpr):
    """Reduces two tiles over their rows, and writes this program's row in each half of `partials`."""
    store_row(partials, tl.program_id(1), cols, C, tl.sum(first_sum, 0))
    store_row(partials, MAX_PARTS + tl.program_id(1), cols, C, tl.sum(second_sum, 0))


@triton.jit
def _load_sums(partials, cols, C: tl.constexpr, MAX_PARTS: tl.constexpr):
    """Adds up the two partial sums of every program, [BLOCK_C] each."""
    rows = tl.arange(0, MAX_PARTS)
    first_sum = tl.sum(load_tile(partials, rows, rows < tl.num_programs(1), cols, C), 0)
    return first_sum, tl.sum(load_tile(partials, MAX_PARTS + rows, rows < tl.num_programs(1), cols, C), 0)


@triton.jit
def _pivot(x, valid_rows, cols, C: tl.constexpr):
    """Loads the first row, or zeros if no row is valid.

    Moments are taken about this row, so that a large mean does not cancel the variance away.
    """
    return tl.load(x + cols, mask=cols < tl.minimum(valid_rows, 1) * C, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["num_rows"])
def _moments_kernel(
    partials, x, num_valid, num_rows,
    C: tl.constexpr, MAX_PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    cols = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    valid_rows = num_valid_rows(num_valid, num_rows)
    pivot = _pivot(x, valid_rows, cols, C)[None, :]
    sum_x = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    sum_sq = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for block_start in range(tl.program_id(1) * BLOCK_M, valid_rows, tl.num_programs(1) * BLOCK_M):
        rows = block_start + tl.arange(0, BLOCK_M)
        shifted = tl.where(
            (rows < valid_rows)[:, None], load_tile(x, rows, rows < valid_rows, cols, C).to(tl.float32) - pivot, 0.0
        )
        sum_x += shifted
        sum_sq += shifted * shifted
    _store_sums(partials, cols, sum_x, sum_sq, C, MAX_PARTS)


@triton.jit(do_not_specialize=["num_rows"])
def _apply_kernel(
    out, mean_out, rstd_out, partials, x, weight, bias, residual, num_valid, num_rows,
    running_mean, running_var, momentum, eps,
    RELU: tl.constexpr, C: tl.constexpr, MAX_PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Finishes the statistics and writes the output. The first program of each channel block also stores them."""
    cols = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    valid_rows = num_valid_rows(num_valid, num_rows)
    sum_x, sum_sq = _load_sums(partials, cols, C, MAX_PARTS)
    shifted_mean = sum_x / tl.maximum(valid_rows, 1)
    variance = tl.maximum(sum_sq / tl.maximum(valid_rows, 1) - shifted_mean * shifted_mean, 0.0)
    mean = _pivot(x, valid_rows, cols, C) + shifted_mean
    rstd = 1 / tl.sqrt(variance + eps)
    if tl.program_id(1) == 0:
        store_row(mean_out, 0, cols, C, mean)
        store_row(rstd_out, 0, cols, C, rstd)
        old_mean = load_row(running_mean, 0, cols, C)
        old_var = load_row(running_var, 0, cols, C)
        tl.debug_barrier()  # several warps hold each column, and all must read it before one writes
        if valid_rows > 1:
            store_row(running_mean, 0, cols, C, old_mean + momentum * (mean - old_mean))
            store_row(
                running_var, 0, cols, C, old_var + momentum * (variance * valid_rows / (valid_rows - 1) - old_var)
            )
    scale, shift = load_row(weight, 0, cols, C), load_row(bias, 0, cols, C)
    for block_start in range(tl.program_id(1) * BLOCK_M, num_rows, tl.num_programs(1) * BLOCK_M):
        rows = block_start + tl.arange(0, BLOCK_M)
        x_hat = _normalized(x, rows, rows < valid_rows, cols, mean, rstd, C)
        value = x_hat * scale[None, :] + shift[None, :]
        if residual is not None:
            value += load_tile(residual, rows, rows < valid_rows, cols, C).to(tl.float32)
        if RELU:
            value = tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL)
        store_tile(out, rows, rows < num_rows, cols, C, tl.where((rows < valid_rows)[:, None], value, 0.0))


@triton.jit
def _normalized(x, rows, mask, cols, mean, rstd, C: tl.constexpr):
    return (load_tile(x, rows, mask, cols, C).to(tl.float32) - mean[None, :]) * rstd[None, :]


@triton.jit
def _grad_and_x_hat(grad, x, weight, bias, mean, rstd, rows, mask, cols, RELU: tl.constexpr, C: tl.constexpr):
    """The gradient at the ReLU's input, and the normalised `x`.

    The ReLU's input is computed again, which is cheaper than reading it.
    """
    x_hat = _normalized(x, rows, mask, cols, load_row(mean, 0, cols, C), load_row(rstd, 0, cols, C), C)
    grad_out = load_tile(grad, rows, mask, cols, C).to(tl.float32)
    if RELU:
        value = x_hat * load_row(weight, 0, cols, C)[None, :] + load_row(bias, 0, cols, C)[None, :]
        grad_out = tl.where(value > 0, grad_out, 0.0)
    return grad_out, x_hat


@triton.jit(do_not_specialize=["num_rows"])
def _gradient_sums_kernel(
    partials, grad, x, weight, bias, mean, rstd, num_valid, num_rows,
    RELU: tl.constexpr, C: tl.constexpr, MAX_PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    cols = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    valid_rows = num_valid_rows(num_valid, num_rows)
    sum_dy = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    sum_dy_x_hat = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for block_start in range(tl.program_id(1) * BLOCK_M, valid_rows, tl.num_programs(1) * BLOCK_M):
        rows = block_start + tl.arange(0, BLOCK_M)
        grad_out, x_hat = _grad_and_x_hat(grad, x, weight, bias, mean, rstd, rows, rows < valid_rows, cols, RELU, C)
        sum_dy += grad_out
        sum_dy_x_hat += grad_out * x_hat
    _store_sums(partials, cols, sum_dy, sum_dy_x_hat, C, MAX_PARTS)


@triton.jit(do_not_specialize=["num_rows"])
def _input_gradient_kernel(
    grad_x, grad_weight, grad_bias, partials, grad, x, weight, bias, mean, rstd, num_valid, num_rows,
    RELU: tl.constexpr, C: tl.constexpr, MAX_PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of `x`. The two sums are the gradients of the bias and the weight; `x` needs their means."""
    cols = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    valid_rows = num_valid_rows(num_valid, num_rows)
    dy_term, dy_x_hat_term = _load_sums(partials, cols, C, MAX_PARTS)
    if tl.program_id(1) == 0:
        store_row(grad_bias, 0, cols, C, dy_term)
        store_row(grad_weight, 0, cols, C, dy_x_hat_term)
    dy_term = dy_term / tl.maximum(valid_rows, 1)
    dy_x_hat_term = dy_x_hat_term / tl.maximum(valid_rows, 1)
    scale = load_row(weight, 0, cols, C) * load_row(rstd, 0, cols, C)
    for block_start in range(tl.program_id(1) * BLOCK_M, num_rows, tl.num_programs(1) * BLOCK_M):
        rows = block_start + tl.arange(0, BLOCK_M)
        grad_out, x_hat = _grad_and_x_hat(grad, x, weight, bias, mean, rstd, rows, rows < valid_rows, cols, RELU, C)
        value = (grad_out - dy_term[None, :] - x_hat * dy_x_hat_term[None, :]) * scale[None, :]
        store_tile(grad_x, rows, rows < num_rows, cols, C, tl.where((rows < valid_rows)[:, None], value, 0.0))
