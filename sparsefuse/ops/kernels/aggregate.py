"""Attentive aggregation. A program holds one voxel's neighbours, for one block of channels, in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import PROGRAMS, add_tile, load_tile, power_of_two, store_row, summed_into


def _launch(feat: Tensor, neighbors: Tensor, most: int) -> tuple[tuple[int, int], dict[str, int]]:
    (voxels, k), channels = neighbors.shape, feat.shape[1]
    slots = power_of_two(k)
    columns = min(power_of_two(channels), max(4, min(64, 2048 // slots)))
    sizes = {"C": channels, "K": k, "SLOTS": slots, "COLUMNS": columns, "num_warps": max(1, slots * columns // 512)}
    return (min(voxels, most), cdiv(channels, columns)), sizes


def aggregate(
    out: Tensor, feat: Tensor, score: Tensor, position: Tensor, coord: Tensor, centres: Tensor, neighbors: Tensor
) -> None:
    grid, sizes = _launch(feat, neighbors, len(neighbors))
    _forward_kernel[grid](out, feat, score, position, coord, centres, neighbors, **sizes)


def aggregate_backward(
    out: tuple[Tensor, ...], grad: Tensor, feat: Tensor, score: Tensor, position: Tensor,
    coord: Tensor, centres: Tensor, neighbors: Tensor,
) -> None:  # fmt: skip
    grad_feat, grad_score, grad_position = out
    grid, sizes = _launch(feat, neighbors, 8 * PROGRAMS)
    parts = grad_position.new_empty((grid[0], 3, feat.shape[1]))
    with summed_into(grad_feat) as for_feat, summed_into(grad_score) as for_score:
        _backward_kernel[grid](
            for_feat, for_score, parts, grad, feat, score, position, coord, centres, neighbors, len(neighbors), **sizes
        )
    torch.sum(parts.mT, 0, out=grad_position)


@triton.jit
def _neighbors(neighbors, voxel, K: tl.constexpr, SLOTS: tl.constexpr):
    slots = tl.arange(0, SLOTS)
    rows = tl.load(neighbors + voxel * K + slots, mask=slots < K, other=-1).to(tl.int64)
    return rows, tl.sum((rows >= 0).to(tl.float32), 0)


@triton.jit
def _offset(coord, centres, voxel, rows, axis: tl.constexpr):
    return (tl.load(coord + rows * 3 + axis, mask=rows >= 0, other=0.0) - tl.load(centres + voxel * 3 + axis))[:, None]


@triton.jit
def _attention(score, position, coord, centres, voxel, rows, columns, C: tl.constexpr):
    """Eq. 4, [SLOTS, COLUMNS]."""
    total = load_tile(score, rows, rows >= 0, columns, C).to(tl.float32)
    for axis in tl.static_range(3):
        weight = tl.load(position + columns * 3 + axis, mask=columns < C, other=0.0).to(tl.float32)
        total += _offset(coord, centres, voxel, rows, axis) * weight[None, :]
    return tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _forward_kernel(
    out, feat, score, position, coord, centres, neighbors,
    C: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    voxel, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows, count = _neighbors(neighbors, voxel, K, SLOTS)
    mean = tl.zeros((COLUMNS,), tl.float32)
    if count > 0:
        attention = _attention(score, position, coord, centres, voxel, rows, columns, C)
        mean = tl.sum(attention * load_tile(feat, rows, rows >= 0, columns, C).to(tl.float32), 0) / count
    store_row(out, voxel, columns, C, mean)


@triton.jit(do_not_specialize=["voxels"])
def _backward_kernel(
    grad_feat, grad_score, parts, grad, feat, score, position, coord, centres, neighbors, voxels,
    C: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    along_x = tl.zeros((SLOTS, COLUMNS), tl.float32)
    along_y, along_z = along_x, along_x
    for number in range(tl.program_id(0), voxels, tl.num_programs(0)):
        voxel = tl.cast(number, tl.int64)
        rows, count = _neighbors(neighbors, voxel, K, SLOTS)
        if count > 0:
            spread = (tl.load(grad + voxel * C + columns, mask=columns < C, other=0.0).to(tl.float32) / count)[None, :]
            attention = _attention(score, position, coord, centres, voxel, rows, columns, C)
            gathered = load_tile(feat, rows, rows >= 0, columns, C).to(tl.float32)
            before_relu = tl.where(attention > 0, spread * gathered, 0.0)
            add_tile(grad_feat, rows, rows >= 0, columns, C, spread * attention)
            add_tile(grad_score, rows, rows >= 0, columns, C, before_relu)
            along_x += before_relu * _offset(coord, centres, voxel, rows, 0)
            along_y += before_relu * _offset(coord, centres, voxel, rows, 1)
            along_z += before_relu * _offset(coord, centres, voxel, rows, 2)
    store_row(parts, tl.program_id(0) * 3, columns, C, tl.sum(along_x, 0))
    store_row(parts, tl.program_id(0) * 3 + 1, columns, C, tl.sum(along_y, 0))
    store_row(parts, tl.program_id(0) * 3 + 2, columns, C, tl.sum(along_z, 0))
