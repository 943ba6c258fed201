"""Reductions and blends over clouds.

A program takes one cloud and one block of channels. Except in the argmax, several programs share a cloud's rows in a
grid-stride loop.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import (
    add_tile,
    atomic_accumulator,
    block_size,
    cloud_rows,
    load_row,
    load_tile,
    num_row_programs,
    store_row,
    store_tile,
)

_BLOCK_M = 32


def _launch_config(x: Tensor, num_rows: int, ptr: Tensor) -> tuple[tuple[int, int, int], dict[str, int]]:
    num_clouds, block_c = len(ptr) - 1, block_size(x.shape[1], 128)
    grid = num_clouds, num_row_programs(num_rows, _BLOCK_M, max(32, 256 // num_clouds)), cdiv(x.shape[1], block_c)
    return grid, {"C": x.shape[1], "BLOCK_M": _BLOCK_M, "BLOCK_C": block_c}


def cloud_mean(out: Tensor, x: Tensor, rows: Tensor | None, ptr: Tensor) -> None:
    grid, meta = _launch_config(x, len(x if rows is None else rows), ptr)
    partials = out.new_empty((*grid[:2], x.shape[1]))
    _mean_kernel[grid](partials, x, rows, ptr, **meta)
    torch.sum(partials, 1, out=out)


def cloud_argmax(out: Tensor, x: Tensor, ptr: Tensor) -> None:
    _argmax_kernel[len(out), cdiv(x.shape[1], 16)](out, x, ptr, x.shape[1], BLOCK_M=128, BLOCK_C=16)


def mix(out: Tensor, a: Tensor, b: Tensor | None, gate: Tensor, rows: Tensor | None, ptr: Tensor) -> None:
    grid, meta = _launch_config(a, len(a), ptr)
    _mix_kernel[grid](out, a, b, gate, rows, ptr, **meta)


def mix_backward(
    out: tuple[Tensor, ...],
    grad: Tensor,
    mixed: Tensor,
    b: Tensor | None,
    gate: Tensor,
    rows: Tensor | None,
    ptr: Tensor,
) -> None:
    grad_a, grad_b, grad_dot = out
    grid, meta = _launch_config(mixed, len(mixed), ptr)
    partials = gate.new_empty((*grid[:2], mixed.shape[1]))
    with atomic_accumulator(grad_b) as acc_b:
        _mix_backward_kernel[grid](grad_a, acc_b, partials, grad, mixed, b, gate, rows, ptr, **meta)
    torch.sum(partials, 1, out=grad_dot)


@triton.jit
def _source_rows(rows, point_rows, mask):
    """The rows to read for these points: `rows[point_rows]`, or `point_rows` itself if `rows` is None."""
    if rows is not None:
        point_rows = tl.load(rows + point_rows, mask=mask, other=0).to(tl.int32)
    return point_rows


@triton.jit
def _mean_kernel(partials, x, rows, ptr, C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr):
    cloud = tl.program_id(0)
    part = tl.program_id(1)
    num_parts = tl.num_programs(1)
    cols = tl.program_id(2) * BLOCK_C + tl.arange(0, BLOCK_C)
    start, end = cloud_rows(ptr, cloud)
    acc = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for block_start in range(start + part * BLOCK_M, end, num_parts * BLOCK_M):
        point_rows = block_start + tl.arange(0, BLOCK_M)
        acc += load_tile(x, _source_rows(rows, point_rows, point_rows < end), point_rows < end, cols, C).to(tl.float32)
    store_row(partials, cloud * num_parts + part, cols, C, tl.sum(acc, 0) / tl.maximum(end - start, 1))


@triton.jit
def _argmax_kernel(out, x, ptr, C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr):
    cloud = tl.program_id(0)
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    start, end = cloud_rows(ptr, cloud)
    best = tl.full((BLOCK_M, BLOCK_C), float("-inf"), tl.float32)
    best_rows = tl.zeros((BLOCK_M, BLOCK_C), tl.int32)
    for block_start in range(start, end, BLOCK_M):
        point_rows = block_start + tl.arange(0, BLOCK_M)
        values = load_tile(x, point_rows, point_rows < end, cols, C).to(tl.float32)
        values = tl.where(values == values, values, float("inf"))  # a NaN wins, so that it reaches the output
        is_higher = (point_rows < end)[:, None] & (values > best)
        best = tl.where(is_higher, values, best)
        best_rows = tl.where(is_higher, point_rows[:, None], best_rows)
    argmax = tl.min(tl.where(best == tl.max(best, 0)[None, :], best_rows, end), 0)
    store_row(out, cloud, cols, C, argmax)


@triton.jit
def _mix_kernel(out, a, b, gate, rows, ptr, C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr):
    cloud = tl.program_id(0)
    part = tl.program_id(1)
    num_parts = tl.num_programs(1)
    cols = tl.program_id(2) * BLOCK_C + tl.arange(0, BLOCK_C)
    start, end = cloud_rows(ptr, cloud)
    weight = load_row(gate, cloud, cols, C)[None, :]
    for block_start in range(start + part * BLOCK_M, end, num_parts * BLOCK_M):
        point_rows = block_start + tl.arange(0, BLOCK_M)
        mask = point_rows < end
        mixed = weight * load_tile(a, point_rows, mask, cols, C).to(tl.float32)
        if b is not None:
            mixed += (1 - weight) * load_tile(b, _source_rows(rows, point_rows, mask), mask, cols, C).to(tl.float32)
        store_tile(out, point_rows, mask, cols, C, mixed)


@triton.jit
def _mix_backward_kernel(
    grad_a, grad_b, partials, grad, mixed, b, gate, rows, ptr,
    C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    cloud = tl.program_id(0)
    part = tl.program_id(1)
    num_parts = tl.num_programs(1)
    cols = tl.program_id(2) * BLOCK_C + tl.arange(0, BLOCK_C)
    start, end = cloud_rows(ptr, cloud)
    weight = load_row(gate, cloud, cols, C)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for block_start in range(start + part * BLOCK_M, end, num_parts * BLOCK_M):
        point_rows = block_start + tl.arange(0, BLOCK_M)
        mask = point_rows < end
        grad_out = load_tile(grad, point_rows, mask, cols, C).to(tl.float32)
        out_minus_b = load_tile(mixed, point_rows, mask, cols, C).to(tl.float32)
        if b is not None:
            b_rows = _source_rows(rows, point_rows, mask)
            out_minus_b -= load_tile(b, b_rows, mask, cols, C).to(tl.float32)
            add_tile(grad_b, b_rows, mask, cols, C, grad_out * (1 - weight))
        acc += grad_out * out_minus_b
        store_tile(grad_a, point_rows, mask, cols, C, grad_out * weight)
    store_row(partials, cloud * num_parts + part, cols, C, tl.sum(acc, 0))
