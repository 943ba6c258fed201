"""Interpolation: each output row is a weighted sum of a few neighbours' features, with fixed weights."""

from typing import Any

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import acc_dtype, operator
from sparsefuse.ops.reduce import scatter, with_zero_row


def interpolate(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """`Σ_k weights[:, k]·feat[rows[:, k]]`: [V, C], int32 [N, K], [N, K] -> [N, C].

    A missing neighbour has the row -1 and must have the weight zero. Only `feat` gets a gradient.
    """
    return _Interpolate.apply(feat, rows, weights.detach().to(acc_dtype(feat)))


@operator(lambda feat, rows, weights: feat.new_empty((rows.shape[0], feat.shape[1])))
def _interpolate(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return (with_zero_row(feat)[rows] * weights[..., None]).sum(1).to(feat.dtype)


@operator(lambda grad, rows, weights, size: grad.new_empty((size, grad.shape[1])))
def _interpolate_backward(grad: Tensor, rows: Tensor, weights: Tensor, size: int) -> Tensor:
    terms = (grad[:, None] * weights[..., None]).flatten(0, 1)
    # The shift by one sends the missing neighbours (-1) to an extra first row, which is dropped.
    return scatter(terms, rows.flatten().long() + 1, size + 1, "sum")[1:].to(grad.dtype, copy=True)


class _Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.size = feat.shape[0]
        return _interpolate(feat, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = ctx.saved_tensors
        return _interpolate_backward(grad, rows, weights, ctx.size), None, None
