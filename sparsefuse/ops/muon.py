"""Muon's step: along each weight's momentum, with its singular values moved near one by Newton-Schulz rounds."""

from collections import defaultdict

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import acc_dtype, operator

QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5
FLOOR = 1e-7  # a dead layer's momentum fades for ever, and its squares would underflow to a norm of zero


def muon_step(
    weights: list[Tensor], grads: list[Tensor], means: list[Tensor], momentum: float, decay: float, rate: float
) -> None:
    """Moves each of `means` towards its gradient, multiplies its weight by `decay`, and takes the step, all in place.

    A weight counts as the matrix `weight.flatten(1)`, and its step's root mean square is about `rate`.
    """
    alike = defaultdict(list)
    for own in zip(weights, grads, means, strict=True):
        alike[own[0].device, own[0].dtype].append(own)
    for group in alike.values():
        weights, grads, means = map(list, zip(*group, strict=True))
        _step(weights[0].new_empty(0), weights, grads, means, momentum, decay, rate)


def orthogonalized(x: Tensor) -> Tensor:
    """[B, R, C] with its singular values moved near one.

    The rounds run on the small Gram matrix, which squares the rounding error. A GPU's float32 products may be TF32's,
    so there they run in float64.
    """
    if x.shape[1] > x.shape[2]:
        return orthogonalized(x.mT).mT
    exact = x.double() if x.is_cuda else x.to(acc_dtype(x))
    exact = exact / (torch.linalg.matrix_norm(exact, keepdim=True) + FLOOR)
    gram = exact @ exact.mT
    total = unit = torch.eye(x.shape[1], dtype=gram.dtype, device=x.device).expand_as(gram)
    a, b, c = QUINTIC
    for _ in range(ROUNDS):
        factor = torch.baddbmm(a * unit + b * gram, gram, gram, alpha=c)
        total, gram = factor @ total, factor @ gram @ factor
    return (total @ exact).to(x.dtype)


@operator(None)
def _step(
    like: Tensor,
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    momentum: float,
    decay: float,
    rate: float,
) -> None:
    """`like` chooses the path. Weights of one shape go through the rounds together."""
    torch._foreach_lerp_(means, grads, 1 - momentum)
    torch._foreach_mul_(weights, decay)
    alike = defaultdict(list)
    for weight, ahead in zip(weights, torch._foreach_lerp(grads, means, momentum), strict=True):
        alike[weight.shape].append((weight, ahead))
    for group in alike.values():
        ahead = torch.stack([ahead for _, ahead in group])
        steps = orthogonalized(ahead.flatten(2))
        size = rate * max(steps.shape[1:]) ** 0.5
        torch._foreach_add_([weight for weight, _ in group], steps.reshape(ahead.shape).unbind(), alpha=-size)
