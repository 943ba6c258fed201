"""PointConv's weighted aggregation, without a gathered [M, K, C] tensor in either direction."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import autocast, operator, wide

_CHUNK = 1 << 18  # elements that the portable version gathers at a time, so that they stay in cache


def weighted_aggregate(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """`out[m, j] = Σ_k weights[m, k, j]·feat[rows[m, k]]`: [N, C], int32 [M, K], [M, K, J] -> [M, J, C].

    A row of -1 stands for zeros.
    """
    feat = autocast(feat)
    return _Weighted.apply(feat, rows, weights.to(feat.dtype))


def _chunks(feat: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of outputs, their neighbours' rows [m·K] in `feat` behind a row of zeros, and those features [m, K, C]."""
    k, channels = rows.shape[1], feat.shape[1]
    padded, step = torch.nn.functional.pad(feat, (0, 0, 1, 0)), max(1, _CHUNK // (k * channels))
    for start in range(0, len(rows), step):
        sources = rows[start : start + step].flatten().long() + 1
        yield slice(start, start + step), sources, padded.index_select(0, sources).view(-1, k, channels)


def _allocate(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return feat.new_empty((rows.shape[0], weights.shape[2], feat.shape[1]))


@operator(_allocate)
def _weighted(feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    out = _allocate(feat, rows, weights)
    for run, _, gathered in _chunks(feat, rows):
        torch.bmm(weights[run].mT, gathered, out=out[run])
    return out


def _allocate_gradients(grad: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return feat.new_zeros(feat.shape, dtype=wide(feat)), weights.new_empty(weights.shape)


@operator(_allocate_gradients)
def _weighted_backward(grad: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    grad_feat, grad_weights = _allocate_gradients(grad, feat, rows, weights)
    grad_feat = torch.nn.functional.pad(grad_feat, (0, 0, 1, 0))
    for run, sources, gathered in _chunks(feat, rows):
        torch.bmm(gathered, grad[run].mT, out=grad_weights[run])
        grad_feat.index_add_(0, sources, torch.bmm(weights[run], grad[run]).flatten(0, 1).to(grad_feat.dtype))
    return grad_feat[1:].clone(), grad_weights


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feat: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(feat, rows, weights)
        return _weighted(feat, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_feat, grad_weights = _weighted_backward(grad, *ctx.saved_tensors)
        return grad_feat.to(grad.dtype), None, grad_weights
