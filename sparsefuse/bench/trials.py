"""Runs a module for inference, for a backward pass or for a training step, and checks it against float64."""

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
Forward = Callable[..., Tensor]  # (module, features, *the rest of the batch) -> output rows


def trial(
    work: Workload,
    mode: Mode,
    build: Callable[[], nn.Module],
    forward: Forward,
    reference: Forward | None = None,
    allow_half: bool = True,
    bfloat16: bool = False,
) -> Trial:
    """Builds a module and the trial that times it. A batch is a tuple that starts with the features.

    The mode "backward" returns the features' gradient, and "step" trains the module. Without `allow_half`, it computes
    in float32 where the workload would use half precision.

    The oracle runs `reference` on a float64 copy on the CPU. Without a `reference`, it runs `forward` on the native
    engine's plain torch definitions, which the tests compare with dense convolutions and the papers' equations.
    """
    default_dtype = work.dtype if allow_half else torch.float32
    compute_dtype = torch.bfloat16 if bfloat16 else default_dtype
    dtype = torch.float32 if mode == "step" else compute_dtype
    module = _without_dropout(build()).to(work.device, dtype).train(mode in ("backward", "step"))
    timed_module = optimize(module) if mode == "optimized" else module
    optimizer = torch.optim.Adam(module.parameters(), fused=True) if mode == "step" else None

    def run(batch: tuple) -> Tensor:
        with torch.autocast(work.device.type, compute_dtype) if compute_dtype != dtype else nullcontext():
            out = _run_mode(mode, forward, timed_module, batch[0].to(dtype), *batch[1:])
        if optimizer:
            optimizer.step()
        return out

    def oracle(batch: tuple) -> Verdict:
        device = torch.device("cpu") if reference else work.device
        twin = _float64_copy(build(), module).to(device)
        rest = [part.to(device) if isinstance(part, Tensor) else part for part in batch[1:]]
        with FlopCounterMode(display=False) as counter:
            expected = _run_mode(mode, reference or forward, twin, batch[0].to(dtype).to(device, torch.float64), *rest)
        num_elements = batch[0].numel() + expected.numel() + sum(weight.numel() for weight in module.parameters())
        passes = 2 if module.training else 1
        wrong = partial(differing, expected, is_rounded=bfloat16)
        return Verdict(wrong, counter.get_total_flops(), passes * num_elements * compute_dtype.itemsize, compute_dtype)

    return Trial(run, oracle, lambda batch: (batch[0].to(dtype), *batch[1:]))


def _run_mode(mode: Mode, forward: Forward, module: nn.Module, feat: Tensor, *rest: Any) -> Tensor:
    if mode in ("forward", "optimized"):
        with torch.no_grad():
            return forward(module, feat, *rest)
    module.zero_grad()
    feat = feat.detach().requires_grad_(mode == "backward")
    out = forward(module, feat, *rest)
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
            part.p = 1e-12  # not zero, so that dropout still takes its time, but it drops nothing
    return module


def _float64_copy(twin: nn.Module, module: nn.Module) -> nn.Module:
    """Loads the weights of `module` into `twin`, in float64 and on the native engine.

    `twin` is a second build of the module, since MinkowskiEngine's layers cannot be deep-copied.
    """
    twin.double().train(module.training).load_state_dict(module.state_dict())
    for layer in _without_dropout(twin).modules():
        if hasattr(layer, "engine"):
            layer.engine = get_engine("native")  # type: ignore[assignment]
    is_foreign = any(type(part).__module__.startswith(("spconv", "Minkowski")) for part in twin.modules())
    return convert(twin) if is_foreign else twin
