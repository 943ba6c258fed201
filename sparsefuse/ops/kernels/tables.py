"""Turns a neighbour table into its list of (input, output) pairs, and sorts its rows by neighbour mask."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv

_BLOCK = 256


def list_pairs(out: tuple[Tensor, Tensor], table: Tensor) -> None:
    pairs, starts = out
    num_voxels, k = table.shape
    prefix_sum = torch.ge(table.T, 0, out=table.new_empty((k, num_voxels), dtype=torch.bool)).view(-1).cumsum(0)
    _pairs_kernel[cdiv(num_voxels, _BLOCK), k](pairs, starts.zero_(), table, prefix_sum, num_voxels, k, _BLOCK)


def row_order(out: Tensor, table: Tensor) -> None:
    masks = table.new_empty(len(table))
    _masks_kernel[(cdiv(len(table), _BLOCK),)](masks, table, len(table), table.shape[1], _BLOCK)
    torch.sort(masks, stable=True, out=(torch.empty_like(masks), out))


@triton.jit(do_not_specialize=["num_voxels"])
def _pairs_kernel(pairs, starts, table, prefix_sum, num_voxels, K: tl.constexpr, BLOCK: tl.constexpr):
    """Compacts one offset's entries into `pairs`. `prefix_sum` [K·V] counts existing entries, offset by offset."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    k = tl.program_id(1).to(tl.int64)
    in_rows = tl.load(table + rows * K + k, mask=rows < num_voxels, other=-1)
    pair_ids = tl.load(prefix_sum + k * num_voxels + rows, mask=in_rows >= 0, other=0) - 1
    tl.store(pairs + pair_ids, in_rows, mask=in_rows >= 0)
    tl.store(pairs + K * tl.cast(num_voxels, tl.int64) + pair_ids, rows, mask=in_rows >= 0)
    if tl.program_id(0) == 0:
        tl.store(starts + k + 1, tl.load(prefix_sum + (k + 1) * num_voxels - 1))


@triton.jit
def neighbor_mask(table, rows, mask, K: tl.constexpr):
    """Holds 1 where a row has a neighbour at an offset and 0 elsewhere: int32 [rows, 32], for K < 32."""
    offsets = tl.arange(0, 32)[None, :]
    in_rows = tl.load(table + rows[:, None] * K + offsets, mask=mask[:, None] & (offsets < K), other=-1)
    return (in_rows >= 0).to(tl.int32)


@triton.jit(do_not_specialize=["num_voxels"])
def _masks_kernel(masks, table, num_voxels, K: tl.constexpr, BLOCK: tl.constexpr):
    """Writes each row's neighbour mask, in which bit k says that the row has a neighbour at offset k."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = neighbor_mask(table, rows, rows < num_voxels, K) << tl.arange(0, 32)[None, :]
    tl.store(masks + rows, tl.sum(bits, 1), rows < num_voxels)
