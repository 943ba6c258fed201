"""Sparse convolution as an implicit GEMM. Nothing here uses atomics, so results repeat bit for bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops import tables
from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import PROGRAMS, dot_precision, load_row, load_tile, splits, store_tile, tile
from sparsefuse.ops.kernels.tables import present
from sparsefuse.ops.packing import contiguous_as, packed

_MASK_BITS = tl.constexpr(tables.MASK_BITS)


def convolve(
    out: Tensor, feat: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
    table: Tensor, order: Tensor | None, relu: bool, mirrored: bool,
) -> None:  # fmt: skip
    weight = packed(contiguous_as, weight.flip(0) if mirrored else weight, feat.dtype)
    (k, d, c), voxels = weight.shape, len(out)
    narrow = 128 // feat.element_size()
    # A large, wide layer is bound by the traffic from L2, which bigger tiles cut. A small one needs many tiles.
    large = order is not None and d > narrow
    down, across = 128 if large else 64, tile(d, (4 if large and d % (4 * narrow) == 0 else 2) * narrow)
    inner = next((size for size in (narrow, narrow // 2) if c % size == 0), tile(c, narrow // 2))
    blocks = cdiv(voxels, down), cdiv(d, across)
    # A small level cannot fill the GPU, so sums long enough to repay a second launch are cut into parts.
    split = splits(2 * blocks[0] * blocks[1], min(k, k * c // 512)) if k * c > 4096 else 1
    parts = out if split == 1 else out.new_empty((split, voxels, d), dtype=torch.float32)
    _convolve_kernel[(*blocks, split)](
        parts, feat, weight, bias, residual, table, order, voxels, k, c, d, relu, split > 1, dot_precision(feat),
        across, inner, down, num_warps=down // 16, num_stages=4,
    )  # fmt: skip
    if split > 1:
        _add_parts_kernel[cdiv(voxels, 16), blocks[1]](
            out, parts, bias, residual, voxels, split, d, relu, across, ROWS=16
        )


def weight_gradient(out: Tensor, grad: Tensor, feat: Tensor, _weight: Tensor, pairs: Tensor, starts: Tensor) -> None:
    k, d, c = out.shape
    largest = 256 // feat.element_size()
    down, across = tile(d, largest), tile(c, largest)
    tiles = cdiv(d, down) * cdiv(c, across)
    split = max(1, min(2 * PROGRAMS // (k * tiles), len(grad) // 512))
    parts = out.new_empty((split, k, d, c))
    _weight_kernel[tiles, split, k](
        parts, feat, grad, pairs, starts, pairs.shape[1], c, d, dot_precision(feat), down, across, ROWS=64,
        num_warps=8 if down * across > 8192 else 4, num_stages=3,
    )  # fmt: skip
    torch.sum(parts, 0, out=out)  # which also lays it out as the weight lies


@triton.jit
def _finish(out, total, bias, residual, rows, ok, columns, D: tl.constexpr, RELU: tl.constexpr):
    if bias is not None:
        total += load_row(bias, 0, columns, D)[None, :]
    if residual is not None:
        total += load_tile(residual, rows, ok, columns, D).to(tl.float32)
    if RELU:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    store_tile(out, rows, ok, columns, D, total)


@triton.jit(do_not_specialize=["voxels"])
def _convolve_kernel(
    out, feat, weight, bias, residual, table, order, voxels,
    K: tl.constexpr, C: tl.constexpr, D: tl.constexpr, RELU: tl.constexpr, SPLIT: tl.constexpr, PRECISION: tl.constexpr,
    ACROSS: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A tile of output rows, over this part's share of the offsets. Offsets that none of its rows reads are skipped."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * ACROSS + tl.arange(0, ACROSS)
    part, split, ok = tl.program_id(2), tl.num_programs(2), rows < voxels
    if order is not None:
        rows = tl.load(order + rows, mask=ok, other=0)
    if K <= _MASK_BITS:
        wanted = tl.max(present(table, rows, ok, K), 0) * (tl.arange(0, 32) % split == part).to(tl.int32)
        pending, offsets = tl.sum(wanted << tl.arange(0, 32), 0), tl.sum(wanted, 0)
    else:
        pending, offsets = part, tl.cdiv(K - part, split)

    BLOCKS: tl.constexpr = (C + INNER - 1) // INNER
    total = tl.zeros((ROWS, ACROSS), tl.float32)
    for step in range(offsets * BLOCKS):  # one flat loop, so that its loads are pipelined
        if K <= _MASK_BITS:
            lowest = pending & -pending
            k = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent is its position
            pending -= tl.where(step % BLOCKS == BLOCKS - 1, lowest, 0)
        else:
            k = part + step // BLOCKS * split
        inner = step % BLOCKS * INNER + tl.arange(0, INNER)
        source = tl.load(table + rows * K + k, mask=ok, other=-1)
        a, b = load_tile(feat, source, source >= 0, inner, C), load_tile(weight, k * D + columns, columns < D, inner, C)
        total = tl.dot(a, tl.trans(b), total, input_precision=PRECISION)
    if SPLIT:
        store_tile(out, part.to(tl.int64) * voxels + rows, ok, columns, D, total)
    else:
        _finish(out, total, bias, residual, rows, ok, columns, D, RELU)


@triton.jit(do_not_specialize=["voxels", "split"])
def _add_parts_kernel(
    out, parts, bias, residual, voxels, split,
    D: tl.constexpr, RELU: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * ACROSS + tl.arange(0, ACROSS)
    total = tl.zeros((ROWS, ACROSS), tl.float32)
    for part in range(split):
        total += load_tile(parts, part * voxels + rows, rows < voxels, columns, D)
    _finish(out, total, bias, residual, rows, rows < voxels, columns, D, RELU)


@triton.jit(do_not_specialize=["room"])
def _weight_kernel(
    parts, feat, grad, pairs, starts, room, C: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One tile of one offset's gradient, over this part's share of that offset's pairs. It multiplies no zeros."""
    part, split, k = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    outer = tl.program_id(0) // tl.cdiv(C, ACROSS) * DOWN + tl.arange(0, DOWN)
    inner = tl.program_id(0) % tl.cdiv(C, ACROSS) * ACROSS + tl.arange(0, ACROSS)
    start = tl.load(starts + k)
    count = (tl.load(starts + k + 1) - start).to(tl.int32)
    total = tl.zeros((DOWN, ACROSS), tl.float32)
    for first in range(part * ROWS, count, split * ROWS):
        entries = first + tl.arange(0, ROWS)
        ok = entries < count
        a = load_tile(grad, tl.load(pairs + room + start + entries, mask=ok, other=0), ok, outer, D)
        b = load_tile(feat, tl.load(pairs + start + entries, mask=ok, other=0), ok, inner, C)
        total = tl.dot(tl.trans(a), b, total, input_precision=PRECISION)
    store_tile(parts, (part * tl.num_programs(2) + k) * D + outer, outer < D, inner, C, total)
