"""Attentive aggregation. A program holds one voxel's neighbours, for one block of channels, in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import (
    TARGET_PROGRAMS,
    add_tile,
    atomic_accumulator,
    load_tile,
    next_power_of_2,
    store_row,
)


def _launch_config(feat: Tensor, neighbors: Tensor, max_programs: int) -> tuple[tuple[int, int], dict[str, int]]:
    (num_voxels, k), channels = neighbors.shape, feat.shape[1]
    block_k = next_power_of_2(k)
    block_c = min(next_power_of_2(channels), max(4, min(64, 2048 // block_k)))
    meta = {
        "C": channels,
        "K": k,
        "BLOCK_K": block_k,
        "BLOCK_C": block_c,
        "num_warps": max(1, block_k * block_c // 512),
    }
    return (min(num_voxels, max_programs), cdiv(channels, block_c)), meta


def aggregate(
    out: Tensor, feat: Tensor, score: Tensor, position: Tensor, coord: Tensor, centres: Tensor, neighbors: Tensor
) -> None:
    grid, meta = _launch_config(feat, neighbors, len(neighbors))
    _forward_kernel[grid](out, feat, score, position, coord, centres, neighbors, **meta)


def aggregate_backward(
    out: tuple[Tensor, ...],
    grad: Tensor,
    feat: Tensor,
    score: Tensor,
    position: Tensor,
    coord: Tensor,
    centres: Tensor,
    neighbors: Tensor,
) -> None:
    grad_feat, grad_score, grad_position = out
    grid, meta = _launch_config(feat, neighbors, 8 * TARGET_PROGRAMS)
    partials = grad_position.new_empty((grid[0], 3, feat.shape[1]))
    with atomic_accumulator(grad_feat) as acc_feat, atomic_accumulator(grad_score) as acc_score:
        _backward_kernel[grid](
            acc_feat, acc_score, partials,
            grad, feat, score, position, coord, centres, neighbors, len(neighbors), **meta,
        )  # fmt: skip
    torch.sum(partials.mT, 0, out=grad_position)


@triton.jit
def _load_neighbors(neighbors, voxel, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """One voxel's neighbour rows [BLOCK_K], padded with -1, and how many of them exist."""
    ks = tl.arange(0, BLOCK_K)
    rows = tl.load(neighbors + voxel * K + ks, mask=ks < K, other=-1).to(tl.int64)
    return rows, tl.sum((rows >= 0).to(tl.float32), 0)


@triton.jit
def _offset(coord, centres, voxel, rows, axis: tl.constexpr):
    """Each neighbour's offset from the voxel's centre along one axis, [BLOCK_K, 1]."""
    return (tl.load(coord + rows * 3 + axis, mask=rows >= 0, other=0.0) - tl.load(centres + voxel * 3 + axis))[:, None]


@triton.jit
def _attention(score, position, coord, centres, voxel, rows, cols, C: tl.constexpr):
    """Each neighbour's attention weights (PVC eq. 4), [BLOCK_K, BLOCK_C]."""
    logit = load_tile(score, rows, rows >= 0, cols, C).to(tl.float32)
    for axis in tl.static_range(3):
        weight = tl.load(position + cols * 3 + axis, mask=cols < C, other=0.0).to(tl.float32)
        logit += _offset(coord, centres, voxel, rows, axis) * weight[None, :]
    return tl.maximum(logit, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _forward_kernel(
    out, feat, score, position, coord, centres, neighbors,
    C: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    voxel = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    rows, count = _load_neighbors(neighbors, voxel, K, BLOCK_K)
    mean = tl.zeros((BLOCK_C,), tl.float32)
    if count > 0:
        attention = _attention(score, position, coord, centres, voxel, rows, cols, C)
        mean = tl.sum(attention * load_tile(feat, rows, rows >= 0, cols, C).to(tl.float32), 0) / count
    store_row(out, voxel, cols, C, mean)


@triton.jit(do_not_specialize=["num_voxels"])
def _backward_kernel(
    grad_feat, grad_score, partials, grad, feat, score, position, coord, centres, neighbors, num_voxels,
    C: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Adds to `grad_feat` and `grad_score` atomically, in a grid-stride loop over the voxels.

    Each program writes its own sum of the position weight's gradient to `partials`, [programs, 3, C].
    """
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    acc_x = tl.zeros((BLOCK_K, BLOCK_C), tl.float32)
    acc_y, acc_z = acc_x, acc_x
    for index in range(tl.program_id(0), num_voxels, tl.num_programs(0)):
        voxel = tl.cast(index, tl.int64)
        rows, count = _load_neighbors(neighbors, voxel, K, BLOCK_K)
        if count > 0:
            grad_term = (tl.load(grad + voxel * C + cols, mask=cols < C, other=0.0).to(tl.float32) / count)[None, :]
            attention = _attention(score, position, coord, centres, voxel, rows, cols, C)
            gathered = load_tile(feat, rows, rows >= 0, cols, C).to(tl.float32)
            grad_logit = tl.where(attention > 0, grad_term * gathered, 0.0)
            add_tile(grad_feat, rows, rows >= 0, cols, C, grad_term * attention)
            add_tile(grad_score, rows, rows >= 0, cols, C, grad_logit)
            acc_x += grad_logit * _offset(coord, centres, voxel, rows, 0)
            acc_y += grad_logit * _offset(coord, centres, voxel, rows, 1)
            acc_z += grad_logit * _offset(coord, centres, voxel, rows, 2)
    store_row(partials, tl.program_id(0) * 3, cols, C, tl.sum(acc_x, 0))
    store_row(partials, tl.program_id(0) * 3 + 1, cols, C, tl.sum(acc_y, 0))
    store_row(partials, tl.program_id(0) * 3 + 2, cols, C, tl.sum(acc_z, 0))
