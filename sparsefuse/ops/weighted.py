"""PointConv's weighted aggregation. Its kernels read the neighbours in place, and save no gathered [M, K, C] tensor."""

from typing import Any

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import autocast, operator
from sparsefuse.ops.reduce import scatter, with_zero_row


def weighted_aggregate(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """`out[m, j] = Σ_k weights[m, k, j]·feat[rows[m, k]]`: [N, C], int32 [M, K], [M, K, J] -> [M, J, C].

    A row of -1 stands for zeros.
    """
    feat = autocast(feat)
    return _Weighted.apply(feat, rows, weights.to(feat.dtype))


@operator(lambda feat, rows, weights: feat.new_empty((rows.shape[0], weights.shape[2], feat.shape[1])))
def _weighted(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return weights.mT @ with_zero_row(feat)[rows]


@operator(lambda grad, feat, rows, weights: (feat.new_empty(feat.shape), weights.new_empty(weights.shape)))
def _weighted_backward(grad: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    # The shift by one sends the missing neighbours (-1) to an extra first row, which is dropped.
    grad_feat = scatter((weights @ grad).flatten(0, 1), rows.flatten().long() + 1, len(feat) + 1, "sum")
    return grad_feat[1:].clone(), with_zero_row(feat)[rows] @ grad.mT


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(feat, rows, weights)
        return _weighted(feat, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_feat, grad_weights = _weighted_backward(grad, *ctx.saved_tensors)
        return grad_feat, None, grad_weights
