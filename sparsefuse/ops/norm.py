"""Batch normalisation, fused with a residual and a ReLU, over the valid rows of a padded tensor."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from sparsefuse.errors import InputError
from sparsefuse.ops.dense import pad_rows
from sparsefuse.ops.dispatch import acc_dtype, composite, operator, refuse_second_derivative, relu_backward
from sparsefuse.ops.ranks import is_distributed, sum_over_ranks


def batch_norm(
    x: Tensor, norm: nn.BatchNorm1d, num_valid: Tensor | None = None, residual: Tensor | None = None, relu: bool = True
) -> Tensor:
    """`relu(norm(x) + residual)`: [N, C] -> [N, C].

    In training only the first `num_valid` rows, int32 [1], enter the statistics, and the others come out as zeros.
    Fewer than two rows are not an error: they normalise to the bias and leave the running statistics alone.
    A `SyncBatchNorm`, or a norm with `is_synchronized`, takes its statistics over all ranks, on a CPU too.
    """
    if x.shape[1:] != norm.weight.shape or (residual is not None and residual.shape != x.shape):
        raise InputError(
            f"features of shape {list(x.shape)} do not fit their residual or a norm of {norm.num_features}"
        )
    statistics = cast(tuple[Tensor, Tensor], (norm.running_mean, norm.running_var))
    residual = None if residual is None else residual.to(x.dtype)
    if not norm.training:
        return _frozen(x, norm.weight, norm.bias, residual, *statistics, norm.eps, relu)
    if (isinstance(norm, nn.SyncBatchNorm) or getattr(norm, "is_synchronized", False)) and is_distributed():
        return synchronized_norm(x, norm, num_valid, residual, relu)
    return _Norm.apply(x, norm.weight, norm.bias, residual, num_valid, statistics, _momentum(norm), norm.eps, relu)


def _momentum(norm: Any) -> float:
    """This batch's weight in the running statistics. As in torch, `momentum=None` weighs all batches equally."""
    return 1 / float(norm.num_batches_tracked.add_(1)) if norm.momentum is None else norm.momentum


@composite(lambda *args: _FrozenNorm.apply(*args))
def _frozen(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    relu: bool,
) -> Tensor:
    """Batch normalisation in evaluation mode, with the running statistics."""
    return _residual_and_relu(nn.functional.batch_norm(x, mean, variance, weight, bias, eps=eps), residual, relu)


def synchronized_norm(
    x: Tensor, norm: Any, num_valid: Tensor | None = None, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """Batch normalisation in training mode, with the statistics summed over all ranks in float64."""
    x_acc = x.to(acc_dtype(x))
    is_valid = torch.arange(len(x), device=x.device)[:, None] < (len(x) if num_valid is None else num_valid)
    x_acc, local_count = x_acc.where(is_valid, 0), is_valid.sum(0).double()
    local_mean = x_acc.sum(0) / local_count.clamp(min=1)
    centred_squares = (x_acc - local_mean.to(x_acc.dtype)).where(is_valid, 0).square().sum(0)
    local_squares = centred_squares + local_count * local_mean.square()
    local_totals = torch.cat([local_count, local_count * local_mean, local_squares])
    totals = sum_over_ranks(local_totals, getattr(norm, "process_group", None))
    count, sums, squares = totals.split([1, x.shape[1], x.shape[1]])
    mean = sums / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
    if norm.track_running_stats:
        with torch.no_grad():
            momentum = (_momentum(norm) * (count > 1).double()).to(norm.running_mean.dtype)
            norm.running_mean.lerp_(mean.to(momentum.dtype), momentum)
            norm.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(momentum.dtype), momentum)
    weight, bias = (norm.weight, norm.bias) if norm.affine else (1, x_acc.new_zeros(()))
    scale = (weight * (variance + norm.eps).rsqrt()).to(x_acc.dtype)
    out = torch.addcmul(bias.to(x_acc.dtype), x_acc - mean.to(x_acc.dtype), scale).to(x.dtype)
    return _residual_and_relu(out, residual, relu).where(is_valid, 0)


def _residual_and_relu(out: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is not None:
        out = out.add_(residual[: len(out)])
    return out.relu_() if relu else out


def _allocate(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape),
        x.new_empty(x.shape[1], dtype=acc_dtype(x)),
        x.new_empty(x.shape[1], dtype=acc_dtype(x)),
    )


@operator(_allocate, mutates=("running_mean", "running_var"))
def _batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    num_valid: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the mean [C] and the reciprocal standard deviation [C]."""
    valid = (x if num_valid is None else x[: int(num_valid)]).to(acc_dtype(x))
    mean = valid.sum(0) / max(1, len(valid))
    variance = (valid - mean).square().sum(0) / max(1, len(valid))
    if len(valid) > 1:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * len(valid) / (len(valid) - 1)).to(running_var.dtype), momentum)
    rstd = (variance + eps).rsqrt()
    return pad_rows(_normalize(x[: len(valid)], weight, bias, residual, mean, rstd, relu), len(x)), mean, rstd


@operator(lambda x, *_: x.new_empty(x.shape))
def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, mean: Tensor, rstd: Tensor, relu: bool
) -> Tensor:
    return _residual_and_relu((x - mean) * rstd * weight + bias, residual, relu).to(x.dtype)


@operator(_allocate)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    relu: bool,
    weight: Tensor,
    bias: Tensor,
    num_valid: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    is_frozen: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x`, the weight and the bias.

    `relu` says that `grad` has not yet been taken back through the ReLU. `is_frozen` says that `mean` and `rstd` are
    running statistics, which do not depend on `x`.
    """
    valid_rows = len(x) if num_valid is None else int(num_valid)
    x_hat = (x[:valid_rows] - mean) * rstd
    grad = grad[:valid_rows].to(mean.dtype)
    if relu:
        grad = grad.where(x_hat * weight + bias > 0, 0)
    grad_weight, grad_bias = (grad * x_hat).sum(0), grad.sum(0)
    if not is_frozen:
        grad = grad - (grad_bias + x_hat * grad_weight) / valid_rows
    return pad_rows((grad * weight * rstd).to(x.dtype), len(x)), grad_weight, grad_bias


def _save(ctx: Any, out: Tensor, residual: Tensor | None, relu: bool, *tensors: Tensor | None) -> None:
    """Saves what `_gradients` needs. Without a residual it skips `out`, and the ReLU's input is recomputed."""
    ctx.has_residual, ctx.relu = residual is not None, relu
    ctx.save_for_backward(out if relu and ctx.has_residual else None, *tensors)


def _gradients(ctx: Any, grad: Tensor, is_frozen: bool) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `x`, the weight, the bias and the residual."""
    refuse_second_derivative("batch_norm")
    out, x, weight, bias, num_valid, mean, rstd = ctx.saved_tensors
    grad = relu_backward(grad, out)
    grads = _batch_norm_backward(grad, x, ctx.relu and out is None, weight, bias, num_valid, mean, rstd, is_frozen)
    return *grads, grad if ctx.has_residual else None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        num_valid: Tensor | None,
        running: tuple[Tensor, Tensor],
        momentum: float,
        eps: float,
        relu: bool,
    ) -> Tensor:
        out, mean, rstd = _batch_norm(x, weight, bias, residual, num_valid, *running, momentum, eps, relu)
        _save(ctx, out, residual, relu, x, weight, bias, num_valid, mean, rstd)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad, False), None, None, None, None, None


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        relu: bool,
    ) -> Tensor:
        mean = mean.to(acc_dtype(x), copy=True)
        rstd = (variance.to(acc_dtype(x)) + eps).rsqrt()
        out = _normalize(x, weight, bias, residual, mean, rstd, relu)
        _save(ctx, out, residual, relu, x, weight, bias, None, mean, rstd)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad, True), None, None, None, None
