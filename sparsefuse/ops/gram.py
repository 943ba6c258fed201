"""Matrix products taken cloud by cloud. Each of the two is the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import autocast, operator, wide
from sparsefuse.ops.segments import Segments, sizes, spans


def segment_gram(x: Tensor, y: Tensor | None, clouds: Segments) -> Tensor:
    """`xᵀ·y / n` for each cloud of n rows: [N, C], [N, D] -> float32 [B, C, D]. No `y` means `x` again."""
    x = autocast(x)
    return _Gram.apply(x, None if y is None else y.to(x.dtype), clouds.bounds)


def segment_linear(x: Tensor, weight: Tensor, clouds: Segments) -> Tensor:
    """`x·weightᵀ` with each cloud's own weight: [N, C], [B, D, C] -> [N, D]."""
    return _Linear.apply(autocast(x), weight, clouds.bounds)


@operator(lambda x, y, bounds, mean: x.new_empty((bounds.shape[0] - 1, x.shape[1], y.shape[1]), dtype=wide(x)))
def _cloud_gram(x: Tensor, y: Tensor, bounds: Tensor, mean: bool) -> Tensor:
    out = torch.stack([x[span].T.to(wide(x)) @ y[span].to(wide(x)) for span in spans(bounds)])
    return out / sizes(bounds)[:, None, None] if mean else out


@operator(lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[1])), strided=("weight",))
def _cloud_linear(x: Tensor, weight: Tensor, bounds: Tensor, mean: bool) -> Tensor:
    weight = weight.to(wide(x)) / (sizes(bounds)[:, None, None] if mean else 1)
    return torch.cat([x[span].to(wide(x)) @ own.T for span, own in zip(spans(bounds), weight, strict=True)]).to(x.dtype)


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor | None, bounds: Tensor) -> Tensor:
        ctx.save_for_backward(x, y, bounds)
        return _cloud_gram(x, x if y is None else y, bounds, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, bounds = ctx.saved_tensors
        if y is None:
            return _cloud_linear(x, grad + grad.mT, bounds, True), None, None
        return _cloud_linear(y, grad, bounds, True), _cloud_linear(x, grad.mT, bounds, True), None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bounds: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bounds)
        return _cloud_linear(x, weight, bounds, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bounds = ctx.saved_tensors
        return _cloud_linear(grad, weight.mT, bounds, False), _cloud_gram(grad, x, bounds, False).to(weight.dtype), None
