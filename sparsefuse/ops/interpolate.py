"""Features carried from a few neighbours by fixed weights."""

from typing import Any

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import operator, wide


def interpolate(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """`Σ_k weights[:, k]·feat[rows[:, k]]`: [V, C], int32 [N, K], [N, K] -> [N, C]. A row of -1 must weigh zero.

    Only `feat` gets a gradient.
    """
    return _Interpolate.apply(feat, rows, weights.detach().to(wide(feat)))


@operator(lambda feat, rows, weights: feat.new_empty((rows.shape[0], feat.shape[1])))
def _interpolate(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    if len(feat) == 0 or len(rows) == 0:
        return feat.new_zeros((len(rows), feat.shape[1]))
    table = feat.detach().to(weights.dtype).contiguous()
    bags = torch.nn.functional.embedding_bag(rows.clamp(min=0), table, mode="sum", per_sample_weights=weights)
    return bags.to(feat.dtype)


@operator(lambda grad, rows, weights, size: weights.new_zeros((size, grad.shape[1])))
def _interpolate_backward(grad: Tensor, rows: Tensor, weights: Tensor, size: int) -> Tensor:
    out = weights.new_zeros((size, grad.shape[1]))
    for column, weight in zip(rows.T.long().clamp(min=0), weights.T, strict=True) if size else ():
        out.index_add_(0, column.contiguous(), grad * weight[:, None])
    return out


class _Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.size = feat.shape[0]
        return _interpolate(feat, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = ctx.saved_tensors
        return _interpolate_backward(grad, rows, weights, ctx.size).to(grad.dtype), None, None
