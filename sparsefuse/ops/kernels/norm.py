"""Batch normalisation: one pass for partial sums and one to apply them, in each direction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import load_row, load_tile, real_rows, store_row, store_tile, strides, tile


def _launch(x: Tensor) -> tuple[tuple[int, int], Tensor, dict[str, int]]:
    """The grid, room for two partial sums from each program, and the kernels' constants."""
    channels, columns = x.shape[1], tile(x.shape[1], 64)
    blocks = cdiv(channels, columns)
    most = 256 if blocks == 1 else 128 if blocks < 8 else 64
    sizes = {"C": channels, "PARTS": most, "ROWS": 128, "COLUMNS": columns, "num_warps": 8}
    return (blocks, strides(len(x), 128, most)), x.new_empty((2 * most, channels), dtype=torch.float32), sizes


def batch_norm(
    out: tuple[Tensor, ...], x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, num_valid: Tensor | None,
    running_mean: Tensor, running_var: Tensor, momentum: float, eps: float, relu: bool,
) -> None:  # fmt: skip
    grid, parts, sizes = _launch(x)
    _moments_kernel[grid](parts, x, num_valid, len(x), **sizes)
    _apply_kernel[grid](
        *out,
        parts,
        x,
        weight,
        bias,
        residual,
        num_valid,
        len(x),
        running_mean,
        running_var,
        momentum,
        eps,
        relu,
        **sizes,
    )


def batch_norm_backward(
    out: tuple[Tensor, ...], grad: Tensor, x: Tensor, relu: bool, weight: Tensor, bias: Tensor,
    num_valid: Tensor | None, mean: Tensor, rstd: Tensor, is_frozen: bool,
) -> None:  # fmt: skip
    assert not is_frozen, "torch differentiates a frozen norm on a GPU"
    grid, parts, sizes = _launch(x)
    inputs = parts, grad, x, weight, bias, mean, rstd, num_valid, len(x), relu
    _gradient_sums_kernel[grid](*inputs, **sizes)
    _input_gradient_kernel[grid](*out, *inputs, **sizes)


@triton.jit
def _store_sums(parts, columns, first, second, C: tl.constexpr, PARTS: tl.constexpr):
    store_row(parts, tl.program_id(1), columns, C, tl.sum(first, 0))
    store_row(parts, PARTS + tl.program_id(1), columns, C, tl.sum(second, 0))


@triton.jit
def _load_sums(parts, columns, C: tl.constexpr, PARTS: tl.constexpr):
    rows = tl.arange(0, PARTS)
    first = tl.sum(load_tile(parts, rows, rows < tl.num_programs(1), columns, C), 0)
    return first, tl.sum(load_tile(parts, PARTS + rows, rows < tl.num_programs(1), columns, C), 0)


@triton.jit
def _pivot(x, real, columns, C: tl.constexpr):
    """The first row. Moments are taken about it, so that a large mean does not cancel the variance away."""
    return tl.load(x + columns, mask=columns < tl.minimum(real, 1) * C, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["size"])
def _moments_kernel(
    parts, x, num_valid, size, C: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    columns, real = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), real_rows(num_valid, size)
    pivot = _pivot(x, real, columns, C)[None, :]
    total, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(1) * ROWS, real, tl.num_programs(1) * ROWS):
        rows = first + tl.arange(0, ROWS)
        moved = tl.where(
            (rows < real)[:, None], load_tile(x, rows, rows < real, columns, C).to(tl.float32) - pivot, 0.0
        )
        total += moved
        squares += moved * moved
    _store_sums(parts, columns, total, squares, C, PARTS)


@triton.jit(do_not_specialize=["size"])
def _apply_kernel(
    out, mean_out, rstd_out, parts, x, weight, bias, residual, num_valid, size, running_mean,
    running_var, momentum, eps,
    RELU: tl.constexpr, C: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns, real = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), real_rows(num_valid, size)
    total, squares = _load_sums(parts, columns, C, PARTS)
    drift = total / tl.maximum(real, 1)
    variance = tl.maximum(squares / tl.maximum(real, 1) - drift * drift, 0.0)
    mean, rstd = _pivot(x, real, columns, C) + drift, 1 / tl.sqrt(variance + eps)
    if tl.program_id(1) == 0:
        store_row(mean_out, 0, columns, C, mean)
        store_row(rstd_out, 0, columns, C, rstd)
        old_mean, old_var = load_row(running_mean, 0, columns, C), load_row(running_var, 0, columns, C)
        tl.debug_barrier()  # several warps hold each column, and all must read it before one writes
        if real > 1:
            store_row(running_mean, 0, columns, C, old_mean + momentum * (mean - old_mean))
            store_row(running_var, 0, columns, C, old_var + momentum * (variance * real / (real - 1) - old_var))
    scale, shift = load_row(weight, 0, columns, C), load_row(bias, 0, columns, C)
    for first in range(tl.program_id(1) * ROWS, size, tl.num_programs(1) * ROWS):
        rows = first + tl.arange(0, ROWS)
        normal = _normalized(x, rows, rows < real, columns, mean, rstd, C)
        value = normal * scale[None, :] + shift[None, :]
        if residual is not None:
            value += load_tile(residual, rows, rows < real, columns, C).to(tl.float32)
        if RELU:
            value = tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL)
        store_tile(out, rows, rows < size, columns, C, tl.where((rows < real)[:, None], value, 0.0))


@triton.jit
def _normalized(x, rows, ok, columns, mean, rstd, C: tl.constexpr):
    return (load_tile(x, rows, ok, columns, C).to(tl.float32) - mean[None, :]) * rstd[None, :]


@triton.jit
def _through_relu(grad, x, weight, bias, mean, rstd, rows, ok, columns, RELU: tl.constexpr, C: tl.constexpr):
    """The gradient ahead of the ReLU, whose input is cheaper to compute again than to read, and the normalised `x`."""
    normal = _normalized(x, rows, ok, columns, load_row(mean, 0, columns, C), load_row(rstd, 0, columns, C), C)
    upstream = load_tile(grad, rows, ok, columns, C).to(tl.float32)
    if RELU:
        value = normal * load_row(weight, 0, columns, C)[None, :] + load_row(bias, 0, columns, C)[None, :]
        upstream = tl.where(value > 0, upstream, 0.0)
    return upstream, normal


@triton.jit(do_not_specialize=["size"])
def _gradient_sums_kernel(
    parts, grad, x, weight, bias, mean, rstd, num_valid, size,
    RELU: tl.constexpr, C: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns, real = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), real_rows(num_valid, size)
    total, moment = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(1) * ROWS, real, tl.num_programs(1) * ROWS):
        rows = first + tl.arange(0, ROWS)
        upstream, normal = _through_relu(grad, x, weight, bias, mean, rstd, rows, rows < real, columns, RELU, C)
        total += upstream
        moment += upstream * normal
    _store_sums(parts, columns, total, moment, C, PARTS)


@triton.jit(do_not_specialize=["size"])
def _input_gradient_kernel(
    grad_x, grad_weight, grad_bias, parts, grad, x, weight, bias, mean, rstd, num_valid, size,
    RELU: tl.constexpr, C: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns, real = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), real_rows(num_valid, size)
    total, moment = _load_sums(parts, columns, C, PARTS)
    if tl.program_id(1) == 0:
        store_row(grad_bias, 0, columns, C, total)
        store_row(grad_weight, 0, columns, C, moment)
    total, moment = total / tl.maximum(real, 1), moment / tl.maximum(real, 1)
    scale = load_row(weight, 0, columns, C) * load_row(rstd, 0, columns, C)
    for first in range(tl.program_id(1) * ROWS, size, tl.num_programs(1) * ROWS):
        rows = first + tl.arange(0, ROWS)
        upstream, normal = _through_relu(grad, x, weight, bias, mean, rstd, rows, rows < real, columns, RELU, C)
        value = (upstream - total[None, :] - normal * moment[None, :]) * scale[None, :]
        store_tile(grad_x, rows, rows < size, columns, C, tl.where((rows < real)[:, None], value, 0.0))
