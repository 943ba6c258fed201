"""The Muon optimizer's step, which follows each weight's momentum after Newton-Schulz orthogonalisation."""

from collections import defaultdict

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import acc_dtype, operator

QUINTIC = (3.4445, -4.775, 2.0315)  # the coefficients of the Newton-Schulz polynomial
NS_STEPS = 5
# Added to the norm, because a dead layer's momentum decays for ever and its squares would underflow to zero.
EPS = 1e-7


def muon_step(
    weights: list[Tensor], grads: list[Tensor], means: list[Tensor], momentum: float, decay: float, rate: float
) -> None:
    """Updates the momentum buffers `means`, multiplies each weight by `decay`, and takes the step, all in place.

    A weight counts as the matrix `weight.flatten(1)`, and its step's root mean square is about `rate`.
    """
    by_device_and_dtype = defaultdict(list)
    for weight, grad, mean in zip(weights, grads, means, strict=True):
        by_device_and_dtype[weight.device, weight.dtype].append((weight, grad, mean))
    for group in by_device_and_dtype.values():
        weights, grads, means = map(list, zip(*group, strict=True))
        _step(weights[0].new_empty(0), weights, grads, means, momentum, decay, rate)


def orthogonalized(x: Tensor) -> Tensor:
    """Moves the singular values of each matrix in `x` [B, R, C] near one, by Newton-Schulz iteration.

    The iteration runs on the small Gram matrix, which squares the rounding error. A GPU may multiply float32 as TF32,
    so there it runs in float64.
    """
    if x.shape[1] > x.shape[2]:
        return orthogonalized(x.mT).mT
    x_acc = x.double() if x.is_cuda else x.to(acc_dtype(x))
    x_acc = x_acc / (torch.linalg.matrix_norm(x_acc, keepdim=True) + EPS)
    gram = x_acc @ x_acc.mT
    transform = identity = torch.eye(x.shape[1], dtype=gram.dtype, device=x.device).expand_as(gram)
    a, b, c = QUINTIC
    for _ in range(NS_STEPS):
        factor = torch.baddbmm(a * identity + b * gram, gram, gram, alpha=c)
        transform, gram = factor @ transform, factor @ gram @ factor
    return (transform @ x_acc).to(x.dtype)


@operator(None)
def _step(
    dispatch_on: Tensor,
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    momentum: float,
    decay: float,
    rate: float,
) -> None:
    """Steps weights of one device and type, and orthogonalises those of one shape as a batch.

    `dispatch_on` is an empty tensor that only chooses the backend.
    """
    torch._foreach_lerp_(means, grads, 1 - momentum)
    torch._foreach_mul_(weights, decay)
    by_shape = defaultdict(list)
    for weight, nesterov in zip(weights, torch._foreach_lerp(grads, means, momentum), strict=True):
        by_shape[weight.shape].append((weight, nesterov))
    for group in by_shape.values():
        nesterov = torch.stack([nesterov for _, nesterov in group])
        steps = orthogonalized(nesterov.flatten(2))
        step_size = rate * max(steps.shape[1:]) ** 0.5
        torch._foreach_add_([weight for weight, _ in group], steps.reshape(nesterov.shape).unbind(), alpha=-step_size)
