"""The forms of a neighbour table."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv

_BLOCK = 256


def list_pairs(out: tuple[Tensor, Tensor], table: Tensor) -> None:
    pairs, starts = out
    voxels, k = table.shape
    rank = torch.ge(table.T, 0, out=table.new_empty((k, voxels), dtype=torch.bool)).view(-1).cumsum(0)
    _pairs_kernel[cdiv(voxels, _BLOCK), k](pairs, starts.zero_(), table, rank, voxels, k, _BLOCK)


def row_order(out: Tensor, table: Tensor) -> None:
    masks = table.new_empty(len(table))
    _masks_kernel[(cdiv(len(table), _BLOCK),)](masks, table, len(table), table.shape[1], _BLOCK)
    torch.sort(masks, stable=True, out=(torch.empty_like(masks), out))


@triton.jit(do_not_specialize=["voxels"])
def _pairs_kernel(pairs, starts, table, rank, voxels, K: tl.constexpr, BLOCK: tl.constexpr):
    rows, k = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    source = tl.load(table + rows * K + k, mask=rows < voxels, other=-1)
    place = tl.load(rank + k * voxels + rows, mask=source >= 0, other=0) - 1
    tl.store(pairs + place, source, mask=source >= 0)
    tl.store(pairs + K * tl.cast(voxels, tl.int64) + place, rows, mask=source >= 0)
    if tl.program_id(0) == 0:
        tl.store(starts + k + 1, tl.load(rank + (k + 1) * voxels - 1))


@triton.jit
def present(table, rows, ok, K: tl.constexpr):
    """1 where a row has a neighbour at an offset, [rows, 32], for K < 32."""
    offsets = tl.arange(0, 32)[None, :]
    return (tl.load(table + rows[:, None] * K + offsets, mask=ok[:, None] & (offsets < K), other=-1) >= 0).to(tl.int32)


@triton.jit(do_not_specialize=["voxels"])
def _masks_kernel(masks, table, voxels, K: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        masks + rows, tl.sum(present(table, rows, rows < voxels, K) << tl.arange(0, 32)[None, :], 1), rows < voxels
    )
