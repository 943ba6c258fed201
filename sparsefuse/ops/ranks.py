"""A differentiable all-reduce over the processes of a distributed run."""

from typing import Any

import torch
from torch import Tensor, distributed


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def sum_over_ranks(x: Tensor, group: Any = None) -> Tensor:
    """Sums `x` over all ranks. The backward pass sums the gradients likewise.

    Every rank must make these calls in the same order, and must run their backward passes too.
    """
    return _Sum.apply(x, group) if is_distributed() else x


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None
