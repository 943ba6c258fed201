"""Batch normalisation in training, fused with a residual and a ReLU, over the real rows of a padded tensor."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsefuse.ops.dense import pad_rows
from sparsefuse.ops.dispatch import operator, uses_kernels, wide
from sparsefuse.ops.ranks import is_distributed, sum_over_ranks


def batch_norm(
    x: Tensor, norm: nn.BatchNorm1d, used: Tensor | None = None, residual: Tensor | None = None, relu: bool = True
) -> Tensor:
    """`relu(norm(x) + residual)`: [N, C] -> [N, C].

    In training only the first `used` rows, int32 [1], enter the statistics, and the others come out as zeros.
    Fewer than two rows are no error: they normalise to the bias and leave the running statistics alone.
    A `SyncBatchNorm`, or a norm with `is_synchronized`, takes its statistics over all ranks, on a CPU too.
    """
    statistics = norm.running_mean, norm.running_var
    residual = None if residual is None else residual.to(x.dtype)
    if not norm.training:
        return _finish(nn.functional.batch_norm(x, *statistics, norm.weight, norm.bias, eps=norm.eps), residual, relu)
    if (isinstance(norm, nn.SyncBatchNorm) or getattr(norm, "is_synchronized", False)) and is_distributed():
        return _synchronized(x, norm, used, residual, relu)
    return _Norm.apply(x, norm.weight, norm.bias, residual, used, statistics, norm.momentum, norm.eps, relu)


def _synchronized(x: Tensor, norm: Any, used: Tensor | None, residual: Tensor | None, relu: bool) -> Tensor:
    exact = x.to(wide(x))
    real = torch.arange(len(x), device=x.device)[:, None] < (len(x) if used is None else used)
    exact, rows = exact.where(real, 0), real.sum(0).double()
    own_mean = exact.sum(0) / rows.clamp(min=1)
    own_squares = (exact - own_mean.to(exact.dtype)).where(real, 0).square().sum(0) + rows * own_mean.square()
    totals = sum_over_ranks(torch.cat([rows, rows * own_mean, own_squares]), getattr(norm, "process_group", None))
    count, sums, squares = totals.split([1, x.shape[1], x.shape[1]])
    mean = sums / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
    with torch.no_grad():
        momentum = (norm.momentum * (count > 1)).to(norm.running_mean.dtype)
        norm.running_mean.lerp_(mean.to(momentum.dtype), momentum)
        norm.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(momentum.dtype), momentum)
    scale = (norm.weight * (variance + norm.eps).rsqrt()).to(exact.dtype)
    out = torch.addcmul(norm.bias.to(exact.dtype), exact - mean.to(exact.dtype), scale).to(x.dtype)
    return _finish(out, residual, relu).where(real, 0)


def _finish(out: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    out = out if residual is None else out.add_(residual[: len(out)])
    return out.relu_() if relu else out


def _allocate(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[1], dtype=wide(x)), x.new_empty(x.shape[1], dtype=wide(x))


@operator(_allocate, mutates=("running_mean", "running_var"))
def _batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    used: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the mean [C] and the reciprocal standard deviation [C]."""
    real = x if used is None else x[: int(used)]
    if len(real) == 0:
        out, mean, rstd = _allocate(x)
        return out.zero_(), mean.zero_(), rstd.zero_()
    running = [statistic.to(wide(x), copy=True) for statistic in (running_mean, running_var)]
    out, mean, rstd = torch.native_batch_norm(
        real.contiguous(), weight.to(wide(x)), bias.to(wide(x)), running[0], running[1], True, momentum, eps
    )
    if len(real) > 1:
        running_mean.copy_(running[0])
        running_var.copy_(running[1])
    return pad_rows(_finish(out, residual, relu), len(x)), mean, rstd


@operator(_allocate)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    out: Tensor | None,
    relu: bool,
    weight: Tensor,
    bias: Tensor,
    used: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """`relu` says that the gradient has still to pass the ReLU."""
    real = len(x) if used is None else int(used)
    if real == 0:
        return torch.zeros_like(x), torch.zeros_like(mean), torch.zeros_like(mean)
    grad = (
        grad[:real].clone()
        if out is None or not relu
        else torch.ops.aten.threshold_backward(grad[:real], out[:real], 0)
    )
    grad, inputs = grad.to(mean.dtype).contiguous(), x[:real].to(mean.dtype).contiguous()
    _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
        grad, inputs, weight.to(mean.dtype), None, None, mean, rstd, True, 0.0, [False, True, True]
    )
    scale = weight * rstd  # the input's gradient is written in place, which is up to three times as fast as torch's
    slope = -scale * rstd * grad_weight / real
    torch.addcmul(-scale * grad_bias / real - slope * mean, grad, scale, out=grad).addcmul_(inputs, slope)
    return pad_rows(grad.to(x.dtype), len(x)), grad_weight, grad_bias


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        used: Tensor | None,
        running: tuple[Tensor, Tensor],
        momentum: float,
        eps: float,
        relu: bool,
    ) -> Tensor:
        out, mean, rstd = _batch_norm(x, weight, bias, residual, used, *running, momentum, eps, relu)
        ctx.has_residual, ctx.relu = residual is not None, relu
        needs_out = relu and (ctx.has_residual or not uses_kernels(x))  # the kernel finds the ReLU's input from `x`
        ctx.save_for_backward(x, out if needs_out else None, weight, bias, used, mean, rstd)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, out, *rest = ctx.saved_tensors
        relu = ctx.relu and not ctx.has_residual
        if ctx.relu and ctx.has_residual:
            grad = torch.ops.aten.threshold_backward(grad, out, 0)
        return *_batch_norm_backward(grad, x, out, relu, *rest), grad if ctx.has_residual else None, *[None] * 5
