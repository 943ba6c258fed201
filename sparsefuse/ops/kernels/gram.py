"""Matrix products taken cloud by cloud. `ptr` is read on the device, so no launch waits for a cloud's size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import (
    block_size,
    cloud_rows,
    dot_precision,
    load_tile,
    num_row_programs,
    num_splits,
    store_tile,
)
from sparsefuse.ops.packing import contiguous_as


def cloud_gram(out: Tensor, x: Tensor, y: Tensor, ptr: Tensor, mean: bool) -> None:
    num_clouds, c, d = out.shape
    max_block = 256 // x.element_size()
    block_m, block_n = block_size(c, max_block), block_size(d, max_block)
    num_tiles = cdiv(c, block_m) * cdiv(d, block_n)
    num_parts = num_splits(2 * num_clouds * num_tiles, num_row_programs(len(x), 64, 32))
    partials = out if num_parts == 1 else out.new_empty((num_clouds, num_parts, c, d))
    _gram_kernel[num_tiles, num_parts, num_clouds](
        partials, x, y, ptr, c, d, mean, dot_precision(x), block_m, block_n, BLOCK_K=64,
        num_warps=8 if block_m * block_n > 8192 else 4, num_stages=3,
    )  # fmt: skip
    if num_parts > 1:
        torch.sum(partials, 1, out=out)


def cloud_linear(out: Tensor, x: Tensor, weight: Tensor, ptr: Tensor, mean: bool) -> None:
    num_clouds, d, c = weight.shape
    block_n = block_size(d, 256 // x.element_size())
    block_k = block_size(c, 128 // x.element_size())
    _linear_kernel[cdiv(d, block_n), num_row_programs(len(x), 128, max(64, 512 // num_clouds)), num_clouds](
        out, x, contiguous_as(weight, x.dtype), ptr, c, d, mean, dot_precision(x), block_n, block_k,
        BLOCK_M=128, num_warps=8 if block_n > 64 else 4, num_stages=3 if c > block_k else 2,
    )  # fmt: skip


@triton.jit
def _gram_kernel(
    partials, x, y, ptr,
    C: tl.constexpr, D: tl.constexpr, MEAN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Computes one tile of one cloud's `xᵀ·y` over this part's share of its rows, into [B, parts, C, D]."""
    part = tl.program_id(1)
    num_parts = tl.num_programs(1)
    cloud = tl.program_id(2)
    x_cols = tl.program_id(0) // tl.cdiv(D, BLOCK_N) * BLOCK_M + tl.arange(0, BLOCK_M)
    y_cols = tl.program_id(0) % tl.cdiv(D, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, end = cloud_rows(ptr, cloud)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block_start in range(start + part * BLOCK_K, end, num_parts * BLOCK_K):
        rows = block_start + tl.arange(0, BLOCK_K)
        a = load_tile(x, rows, rows < end, x_cols, C)
        b = load_tile(y, rows, rows < end, y_cols, D)
        acc = tl.dot(tl.trans(a), b, acc, input_precision=PRECISION)
    if MEAN:
        acc *= 1.0 / tl.maximum(end - start, 1)
    store_tile(partials, (cloud * num_parts + part) * C + x_cols, x_cols < C, y_cols, D, acc)


@triton.jit
def _linear_kernel(
    out, x, weight, ptr,
    C: tl.constexpr, D: tl.constexpr, MEAN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Computes one block of columns of one cloud's `x·weightᵀ`, for this part's share of its rows."""
    part = tl.program_id(1)
    num_parts = tl.num_programs(1)
    cloud = tl.program_id(2)
    out_cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, end = cloud_rows(ptr, cloud)
    for block_start in range(start + part * BLOCK_M, end, num_parts * BLOCK_M):
        rows = block_start + tl.arange(0, BLOCK_M)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(C, BLOCK_K)):
            in_cols = step * BLOCK_K + tl.arange(0, BLOCK_K)
            a = load_tile(x, rows, rows < end, in_cols, C)
            b = load_tile(weight, cloud * D + out_cols, out_cols < D, in_cols, C)
            acc = tl.dot(a, tl.trans(b), acc, input_precision=PRECISION)
        if MEAN:
            acc *= 1.0 / (end - start)
        store_tile(out, rows, rows < end, out_cols, D, acc)
