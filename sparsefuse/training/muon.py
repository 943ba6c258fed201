"""The Muon optimizer, for convolution weights too. torch's own takes only matrices, and needs version 2.9."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from sparsefuse.ops.dispatch import wide

_NARROW = 16  # a weight with fewer inputs or outputs is left to AdamW
_QUINTIC = (3.4445, -4.775, 2.0315)  # five rounds of it bring singular values near one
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
            alike: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                is_wide = weight.ndim > 1 and min(weight.shape[:2]) >= _NARROW
                (alike[weight.shape] if is_wide else narrow).append(weight)
            self._adamw(narrow, group)
            for weights in alike.values():
                self._orthogonal(weights, group)
        return loss

    def _orthogonal(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        grads, means = [weight.grad for weight in weights], self._kept(weights, "exp_avg")
        torch._foreach_lerp_(means, grads, 1 - group["momentum"])  # type: ignore[arg-type]
        ahead = torch.stack(torch._foreach_lerp(grads, means, group["momentum"]))  # type: ignore[arg-type]
        steps = orthogonalized(ahead.flatten(2))
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        size = _ADAM_SIZE * max(steps.shape[1:]) ** 0.5
        torch._foreach_add_(weights, steps.reshape(ahead.shape).unbind(), alpha=-group["lr"] * size)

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


def orthogonalized(x: Tensor) -> Tensor:
    """[B, R, C] with its singular values moved near one.

    The rounds run on the small Gram matrix, which squares the rounding error. A GPU's float32 products may be TF32's,
    so there they run in float64.
    """
    if x.shape[1] > x.shape[2]:
        return orthogonalized(x.mT).mT
    exact = x.double() if x.is_cuda else x.to(wide(x))
    exact = exact / (torch.linalg.matrix_norm(exact, keepdim=True) + _FLOOR)
    gram = exact @ exact.mT
    total = unit = torch.eye(x.shape[1], dtype=gram.dtype, device=x.device).expand_as(gram)
    a, b, c = _QUINTIC
    for _ in range(5):
        factor = torch.baddbmm(a * unit + b * gram, gram, gram, alpha=c)
        total, gram = factor @ total, factor @ gram @ factor
    return (total @ exact).to(x.dtype)
