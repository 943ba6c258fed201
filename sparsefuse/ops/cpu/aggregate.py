"""PVC's attentive aggregation. The forward pass loops over voxels, and the backward pass over points."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.groups import check_rows, group
from sparsefuse.ops.cpu.runtime import Kernel, helper
from sparsefuse.ops.cpu.simd import LANES, fma, load, relu, splat, store, where
from sparsefuse.ops.dispatch import cdiv

_TASK_VOXELS = 32
_TASK_POINTS = 128


def aggregate(
    out: Tensor, feat: Tensor, score: Tensor, position: Tensor, coord: Tensor, centres: Tensor, neighbors: Tensor
) -> None:
    check_rows(neighbors, min(len(feat), len(score), len(coord)), -1)
    _forward_kernel[len(centres), _TASK_VOXELS](out, feat, score, *_geometry(position, coord, centres), neighbors)


def aggregate_backward(
    out: tuple[Tensor, ...], grad: Tensor, feat: Tensor, score: Tensor, position: Tensor,
    coord: Tensor, centres: Tensor, neighbors: Tensor,
) -> None:  # fmt: skip
    grad_feat, grad_score, grad_position = out
    starts, members = group(neighbors, len(feat))
    grad_per_neighbor = grad.float() / (neighbors >= 0).sum(1, keepdim=True).clamp_(min=1)
    parts = torch.empty((cdiv(len(feat), _TASK_POINTS), 3, feat.shape[1]), dtype=torch.float32)
    voxels = np.floor_divide(members, neighbors.shape[1], out=members)
    _backward_kernel[len(feat), _TASK_POINTS](
        grad_feat, grad_score, parts.flatten(0, 1), grad_per_neighbor, feat, score,
        *_geometry(position, coord, centres), starts, voxels,
    )  # fmt: skip
    grad_position.copy_(torch.from_numpy(parts.numpy().sum(0).T))


def _geometry(position: Tensor, coord: Tensor, centres: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return position.T.float().contiguous(), coord.float(), centres.float()


@helper
def _relative_position(coord, point, centres, voxel):
    return coord[point, 0] - centres[voxel, 0], coord[point, 1] - centres[voxel, 1], coord[point, 2] - centres[voxel, 2]


@Kernel
def _forward_kernel(task, out, feat, score, position, coord, centres, neighbors):
    for voxel in range(task.start, task.stop):
        for column in range(0, feat.shape[1], LANES):
            weight_x = load(position, 0, column)
            weight_y = load(position, 1, column)
            weight_z = load(position, 2, column)
            acc = splat(0)
            count = 0
            for k in range(neighbors.shape[1]):
                point = neighbors[voxel, k]
                if point >= 0:
                    x, y, z = _relative_position(coord, point, centres, voxel)
                    attention = fma(weight_x, x, fma(weight_y, y, fma(weight_z, z, load(score, point, column))))
                    acc = fma(relu(attention), load(feat, point, column), acc)
                    count += 1
            store(out, voxel, column, acc / max(1, count))


@Kernel
def _backward_kernel(
    task, grad_feat, grad_score, parts, grad_per_neighbor, feat, score, position, coord, centres, starts, voxels
):
    """`voxels[starts[point] : starts[point + 1]]` are the voxels that have `point` as a neighbour.

    Each task writes its partial sum of the position weights' gradient to three rows of `parts`.
    """
    for column in range(0, feat.shape[1], LANES):
        weight_x = load(position, 0, column)
        weight_y = load(position, 1, column)
        weight_z = load(position, 2, column)
        acc_x = acc_y = acc_z = splat(0)
        for point in range(task.start, task.stop):
            point_feat = load(feat, point, column)
            point_score = load(score, point, column)
            acc_feat = acc_score = splat(0)
            for pair in range(starts[point], starts[point + 1]):
                x, y, z = _relative_position(coord, point, centres, voxels[pair])
                attention = fma(weight_x, x, fma(weight_y, y, fma(weight_z, z, point_score)))
                upstream = where(attention > 0, load(grad_per_neighbor, voxels[pair], column), 0)
                grad_attention = upstream * point_feat
                acc_feat = fma(upstream, attention, acc_feat)
                acc_score = acc_score + grad_attention
                acc_x = fma(grad_attention, x, acc_x)
                acc_y = fma(grad_attention, y, acc_y)
                acc_z = fma(grad_attention, z, acc_z)
            store(grad_feat, point, column, acc_feat)
            store(grad_score, point, column, acc_score)
        store(parts, 3 * task.id, column, acc_x)
        store(parts, 3 * task.id + 1, column, acc_y)
        store(parts, 3 * task.id + 2, column, acc_z)
