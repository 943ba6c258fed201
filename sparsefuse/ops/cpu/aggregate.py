"""Attentive aggregation. The forward pass goes voxel by voxel, and the backward pass point by point."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.groups import check_rows, group
from sparsefuse.ops.cpu.runtime import Kernel, helper
from sparsefuse.ops.cpu.simd import LANES, fma, load, relu, splat, store, where
from sparsefuse.ops.dispatch import cdiv

_VOXELS, _POINTS = 32, 128  # in a task


def aggregate(
    out: Tensor, feat: Tensor, score: Tensor, position: Tensor, coord: Tensor, centres: Tensor, neighbors: Tensor
) -> None:
    check_rows(neighbors, min(len(feat), len(score), len(coord)), -1)
    _forward_kernel[len(centres), _VOXELS](out, feat, score, *_geometry(position, coord, centres), neighbors)


def aggregate_backward(
    out: tuple[Tensor, ...], grad: Tensor, feat: Tensor, score: Tensor, position: Tensor,
    coord: Tensor, centres: Tensor, neighbors: Tensor,
) -> None:  # fmt: skip
    grad_feat, grad_score, grad_position = out
    starts, members = group(neighbors, len(feat))
    spread = grad.float() / (neighbors >= 0).sum(1, keepdim=True).clamp_(min=1)
    parts = torch.empty((cdiv(len(feat), _POINTS), 3, feat.shape[1]), dtype=torch.float32)
    _backward_kernel[len(feat), _POINTS](
        grad_feat, grad_score, parts.flatten(0, 1), spread, feat, score, *_geometry(position, coord, centres),
        starts, np.floor_divide(members, neighbors.shape[1], out=members),
    )  # fmt: skip
    grad_position.copy_(torch.from_numpy(parts.numpy().sum(0).T))


def _geometry(position: Tensor, coord: Tensor, centres: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return position.T.float().contiguous(), coord.float(), centres.float()


@helper
def _offset(coord, point, centres, voxel):
    return coord[point, 0] - centres[voxel, 0], coord[point, 1] - centres[voxel, 1], coord[point, 2] - centres[voxel, 2]


@Kernel
def _forward_kernel(task, out, feat, score, position, coord, centres, neighbors):
    for voxel in range(task.start, task.stop):
        for column in range(0, feat.shape[1], LANES):
            along_x, along_y, along_z = load(position, 0, column), load(position, 1, column), load(position, 2, column)
            total, count = splat(0), 0
            for k in range(neighbors.shape[1]):
                point = neighbors[voxel, k]
                if point >= 0:
                    x, y, z = _offset(coord, point, centres, voxel)
                    attention = fma(along_x, x, fma(along_y, y, fma(along_z, z, load(score, point, column))))
                    total, count = fma(relu(attention), load(feat, point, column), total), count + 1
            store(out, voxel, column, total / max(1, count))


@Kernel
def _backward_kernel(task, grad_feat, grad_score, parts, spread, feat, score, position, coord, centres, starts, voxels):
    for column in range(0, feat.shape[1], LANES):
        along_x, along_y, along_z = load(position, 0, column), load(position, 1, column), load(position, 2, column)
        for_x = for_y = for_z = splat(0)
        for point in range(task.start, task.stop):
            own_feat, own_score = load(feat, point, column), load(score, point, column)
            for_feat = for_score = splat(0)
            for place in range(starts[point], starts[point + 1]):
                x, y, z = _offset(coord, point, centres, voxels[place])
                attention = fma(along_x, x, fma(along_y, y, fma(along_z, z, own_score)))
                upstream = where(attention > 0, load(spread, voxels[place], column), 0)
                before_relu = upstream * own_feat
                for_feat, for_score = fma(upstream, attention, for_feat), for_score + before_relu
                for_x, for_y, for_z = fma(before_relu, x, for_x), fma(before_relu, y, for_y), fma(before_relu, z, for_z)
            store(grad_feat, point, column, for_feat)
            store(grad_score, point, column, for_score)
        store(parts, 3 * task.number, column, for_x)
        store(parts, 3 * task.number + 1, column, for_y)
        store(parts, 3 * task.number + 2, column, for_z)
