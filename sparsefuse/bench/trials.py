"""The three ways that a module is run, each checked against float64."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from sparsefuse.bench.timing import Trial, Verdict, differing
from sparsefuse.bench.workload import Workload
from sparsefuse.engines import get_engine
from sparsefuse.inference.optimize import optimize
from sparsefuse.integrations.conversion import convert

Mode = Literal["forward", "optimized", "backward", "step"]
Forward = Callable[..., Tensor]  # (module, features, *the rest of the batch) -> rows


def trial(
    work: Workload,
    mode: Mode,
    build: Callable[[], nn.Module],
    forward: Forward,
    plain: Forward | None = None,
    halves: bool = True,
    bfloat16: bool = False,
) -> Trial:
    """A batch is a tuple that starts with the features. `backward` gives their gradient, and `step` trains the module.

    The oracle is `plain` on a float64 copy on the CPU. Without one, it is `forward` on the native engine's plain
    definitions, which the tests hold to dense convolutions and to the papers' equations.
    """
    products = torch.bfloat16 if bfloat16 else work.dtype if halves else torch.float32
    dtype = torch.float32 if mode == "step" else products
    module = _without_dropout(build()).to(work.device, dtype).train(mode in ("backward", "step"))
    fast = optimize(module) if mode == "optimized" else module
    optimizer = torch.optim.Adam(module.parameters(), fused=True) if mode == "step" else None

    def run(batch: tuple) -> Tensor:
        with torch.autocast(work.device.type, products) if products != dtype else nullcontext():
            out = _passes(mode, forward, fast, batch[0].to(dtype), *batch[1:])
        if optimizer:
            optimizer.step()
        return out

    def oracle(batch: tuple) -> Verdict:
        device = torch.device("cpu") if plain else work.device
        exact = _exact(build(), module).to(device)
        rest = [part.to(device) if isinstance(part, Tensor) else part for part in batch[1:]]
        with FlopCounterMode(display=False) as counter:
            expected = _passes(mode, plain or forward, exact, batch[0].to(dtype).to(device, torch.float64), *rest)
        values = batch[0].numel() + expected.numel() + sum(weight.numel() for weight in module.parameters())
        passes = 2 if module.training else 1
        wrong = partial(differing, expected, is_rounded=bfloat16)
        return Verdict(wrong, counter.get_total_flops(), passes * values * products.itemsize, products)

    return Trial(run, oracle, lambda batch: (batch[0].to(dtype), *batch[1:]))


def _passes(mode: Mode, forward: Forward, module: nn.Module, feat: Tensor, *rest: Any) -> Tensor:
    if mode in ("forward", "optimized"):
        with torch.no_grad():
            return forward(module, feat, *rest)
    module.zero_grad()
    out = forward(module, feat := feat.detach().requires_grad_(mode == "backward"), *rest)
    if mode == "backward":
        out.backward(out.detach())
        assert feat.grad is not None
        return feat.grad
    logits = out.flatten(0, -2)
    nn.functional.cross_entropy(logits, torch.arange(len(logits), device=out.device) % logits.shape[1]).backward()
    return out.detach()


def _without_dropout(module: nn.Module) -> nn.Module:
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = 1e-12  # it keeps its cost, and agrees with its oracle
    return module


def _exact(exact: nn.Module, module: nn.Module) -> nn.Module:
    """`exact` is a second build, since MinkowskiEngine's layers do not survive a copy."""
    exact.double().train(module.training).load_state_dict(module.state_dict())
    for layer in _without_dropout(exact).modules():
        if hasattr(layer, "engine"):
            layer.engine = get_engine("native")  # type: ignore[assignment]
    is_foreign = any(type(part).__module__.startswith(("spconv", "Minkowski")) for part in exact.modules())
    return convert(exact) if is_foreign else exact
