"""Optimizers, and schedules that give the learning rate's factor at each step."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, cos, pi
from typing import Any

import torch

from sparsefuse.errors import InputError
from sparsefuse.registry import build, register, takes
from sparsefuse.training.muon import Muon
from sparsefuse.validation import PositiveFloat, PositiveInt, validated

for _optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, Muon):
    register("optimizer")(_optimizer)


def build_optimizer(spec: dict[str, Any], parameters: Iterable[Any], fused: bool) -> torch.optim.Optimizer:
    """`fused` is the default for an optimizer that has that argument."""
    return build({**({"fused": fused} if takes(spec, "fused", "optimizer") else {}), **spec}, parameters)


def group_parameters(
    named: Sequence[tuple[str, torch.Tensor]], groups: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """The optimizer's groups. A parameter joins the first of `groups` whose `match` fits its name, if any does."""
    remaining, built = dict(named), []
    for group in groups:
        if not (names := fnmatch.filter(remaining, group["match"])):
            raise InputError(f"the group '{group['match']}' matches no parameter. One is called '{named[0][0]}'")
        options = {key: value for key, value in group.items() if key != "match"}
        built.append({"params": [remaining.pop(name) for name in names], **options})
    return [{"params": list(remaining.values())}, *built] if remaining else built


def run_length(batches_per_epoch: int, trainer: dict[str, Any]) -> tuple[int, int]:
    """The optimizer steps in an epoch and in the whole run, from a config's `trainer` section."""
    limit = trainer.get("limit_train_batches", 1.0)
    batches = min(batches_per_epoch, limit if isinstance(limit, int) else int(limit * batches_per_epoch))
    steps = ceil(batches / trainer.get("accumulate_grad_batches", 1))
    limits = [n for n in (trainer.get("max_steps") or -1, (trainer.get("max_epochs") or -1) * steps) if n > 0]
    if not limits or 0 in (trainer.get("max_steps"), trainer.get("max_epochs")):
        raise InputError("a run needs a length: set trainer.max_epochs or trainer.max_steps above zero")
    return steps, min(limits)


@register("schedule")
@validated
@dataclass(frozen=True)
class StepDecay:
    """Multiplies the rate by `factor` every `epochs` epochs."""

    epochs: PositiveInt = 20
    factor: PositiveFloat = 0.5

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        return self.factor ** (step // (self.epochs * steps_per_epoch))


@register("schedule")
@dataclass(frozen=True)
class WarmupCosine:
    """Rises in a line over the first `warmup` share of the run, and falls to zero along half a cosine."""

    warmup: float = 0.05

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        rise = min(1.0, (step + 1) / max(1.0, self.warmup * total_steps))
        return rise * (1 + cos(pi * min(1.0, step / total_steps))) / 2
