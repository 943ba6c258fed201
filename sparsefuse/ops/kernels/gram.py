"""Matrix products taken cloud by cloud, with the clouds' bounds read on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import cloud_rows, dot_precision, load_tile, splits, store_tile, strides, tile
from sparsefuse.ops.packing import contiguous_as


def cloud_gram(out: Tensor, x: Tensor, y: Tensor, ptr: Tensor, mean: bool) -> None:
    clouds, c, d = out.shape
    largest = 256 // x.element_size()
    down, across = tile(c, largest), tile(d, largest)
    tiles = cdiv(c, down) * cdiv(d, across)
    split = splits(2 * clouds * tiles, strides(len(x), 64, 32))
    parts = out if split == 1 else out.new_empty((clouds, split, c, d))
    _gram_kernel[tiles, split, clouds](
        parts, x, y, ptr, c, d, mean, dot_precision(x), down, across, ROWS=64,
        num_warps=8 if down * across > 8192 else 4, num_stages=3,
    )  # fmt: skip
    if split > 1:
        torch.sum(parts, 1, out=out)


def cloud_linear(out: Tensor, x: Tensor, weight: Tensor, ptr: Tensor, mean: bool) -> None:
    clouds, d, c = weight.shape
    across, inner = tile(d, 256 // x.element_size()), tile(c, 128 // x.element_size())
    _linear_kernel[cdiv(d, across), strides(len(x), 128, max(64, 512 // clouds)), clouds](
        out, x, contiguous_as(weight, x.dtype), ptr, c, d, mean, dot_precision(x), across, inner,
        ROWS=128, num_warps=8 if across > 64 else 4, num_stages=3 if c > inner else 2,
    )  # fmt: skip


@triton.jit
def _gram_kernel(
    parts, x, y, ptr, C: tl.constexpr, D: tl.constexpr, MEAN: tl.constexpr, PRECISION: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    part, split, cloud = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    left = tl.program_id(0) // tl.cdiv(D, ACROSS) * DOWN + tl.arange(0, DOWN)
    right = tl.program_id(0) % tl.cdiv(D, ACROSS) * ACROSS + tl.arange(0, ACROSS)
    start, end = cloud_rows(ptr, cloud)
    total = tl.zeros((DOWN, ACROSS), tl.float32)
    for first in range(start + part * ROWS, end, split * ROWS):
        rows = first + tl.arange(0, ROWS)
        a, b = load_tile(x, rows, rows < end, left, C), load_tile(y, rows, rows < end, right, D)
        total = tl.dot(tl.trans(a), b, total, input_precision=PRECISION)
    if MEAN:
        total *= 1.0 / tl.maximum(end - start, 1)
    store_tile(parts, (cloud * split + part) * C + left, left < C, right, D, total)


@triton.jit
def _linear_kernel(
    out, x, weight, ptr, C: tl.constexpr, D: tl.constexpr, MEAN: tl.constexpr, PRECISION: tl.constexpr,
    ACROSS: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    part, split, cloud = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    columns = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS)
    start, end = cloud_rows(ptr, cloud)
    for first in range(start + part * ROWS, end, split * ROWS):
        rows = first + tl.arange(0, ROWS)
        total = tl.zeros((ROWS, ACROSS), tl.float32)
        for step in range(tl.cdiv(C, INNER)):
            inner = step * INNER + tl.arange(0, INNER)
            a, b = (
                load_tile(x, rows, rows < end, inner, C),
                load_tile(weight, cloud * D + columns, columns < D, inner, C),
            )
            total = tl.dot(a, tl.trans(b), total, input_precision=PRECISION)
        if MEAN:
            total *= 1.0 / (end - start)
        store_tile(out, rows, rows < end, columns, D, total)
