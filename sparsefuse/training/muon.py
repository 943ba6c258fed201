"""The Muon optimizer, for convolution weights too. torch's own takes only matrices, and needs version 2.9."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from sparsefuse.ops.dispatch import wide
from sparsefuse.ops.gram import matmul
from sparsefuse.ops.polar import orthogonalizer

_NARROW = 16  # a weight with fewer inputs or outputs is left to AdamW
_FLOOR = 1e-7  # a dead layer's momentum fades for ever, and its squares would underflow to a norm of zero
_ADAM_SIZE = 0.2  # the usual root mean square of AdamW's step


class Muon(torch.optim.Optimizer):
    """Steps each wide weight along its momentum made orthogonal, and everything else as AdamW does.

    That step is scaled to the size of AdamW's, so one `lr` and one `weight_decay` serve both.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float = 1e-3, weight_decay: float = 0.05, momentum: float = 0.9
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            narrow: list[Tensor] = []
            alike: dict[int, list[Tensor]] = defaultdict(list)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                is_wide = weight.ndim > 1 and min(weight.shape[:2]) >= _NARROW
                (alike[min(len(weight), weight.numel() // len(weight))] if is_wide else narrow).append(weight)
            self._adamw(narrow, group)
            for weights in alike.values():
                self._orthogonal(weights, group)
        return loss

    def _orthogonal(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        grads, means = [weight.grad for weight in weights], self._kept(weights, "exp_avg")
        torch._foreach_lerp_(means, grads, 1 - group["momentum"])  # type: ignore[arg-type]
        ahead = torch._foreach_lerp(grads, means, group["momentum"])  # type: ignore[arg-type]
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        for weight, step in zip(weights, orthogonalized([own.flatten(1) for own in ahead]), strict=True):
            weight.add_(step.reshape(weight.shape), alpha=-group["lr"] * _ADAM_SIZE * max(step.shape) ** 0.5)

    def _adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        counts = [self.state[weight].setdefault("step", torch.zeros(())) for weight in weights]
        moments = self._kept(weights, "exp_avg"), self._kept(weights, "exp_avg_sq")
        settings = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False, "foreach": True}
        grads: Any = [weight.grad for weight in weights]
        adamw(weights, grads, *moments, [], counts, lr=group["lr"], weight_decay=group["weight_decay"], **settings)  # type: ignore[arg-type]

    def _kept(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def orthogonalized(matrices: Sequence[Tensor]) -> Iterator[Tensor]:
    """Each of some matrices whose shorter sides are equal, with its singular values moved near one.

    The rounds run on the small Gram matrices, all at once, which squares the rounding error. A GPU's float32 products
    may be TF32's, so there they run in float64.
    """
    exact = [x.double()[None] if x.is_cuda else x.to(wide(x))[None] for x in matrices]
    gram = torch.cat([matmul(x, x.mT) if x.shape[1] <= x.shape[2] else matmul(x.mT, x) for x in exact])
    scale = 1 / (gram.diagonal(dim1=1, dim2=2).sum(1).sqrt() + _FLOOR)[:, None, None]
    total = orthogonalizer(gram * scale.square()) * scale
    for given, x, own in zip(matrices, exact, total.split(1), strict=True):
        yield (matmul(own, x) if x.shape[1] <= x.shape[2] else matmul(x, own.mT))[0].to(given.dtype)
