"""Registers each op with `torch.library`, and chooses among its definition, its CPU kernel and its Triton kernel."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any, Literal, cast

import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops import guard

Backend = Literal["torch", "numba", "triton"]

_LIBRARY = torch.library.Library("sparsefuse", "DEF")
_HAS_TRITON = find_spec("triton") is not None
_FOLDERS = {"numba": "cpu", "triton": "kernels"}
# For each op's module and name: its definition, and a function of a backend and the arguments that runs that kernel.
FORMS: dict[tuple[str, str], tuple[Callable[..., Any], Callable[..., Any]]] = {}


def backend(tensor: Tensor) -> Backend:
    """Which implementation of an op runs on this tensor: the torch definition, the Numba kernel or the Triton one."""
    if tensor.is_cpu:
        return "torch" if tensor.dtype in (torch.float64, torch.float16) else "numba"
    return "triton" if tensor.is_cuda and _HAS_TRITON and tensor.dtype != torch.float64 else "torch"


def can_read_back(tensor: Tensor) -> bool:
    """Whether a size can be read from this tensor without waiting for a device or breaking a compiled graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def has_tensor_cores(device: torch.device | int = 0) -> bool:
    """Whether Triton can multiply half types on that GPU's tensor cores, which it cannot before sm_80."""
    return torch.version.hip is not None or torch.cuda.get_device_capability(device) >= (8, 0)


def has_fast_bfloat16() -> bool:
    """Whether this processor has a bfloat16 dot-product instruction that the CPU kernels use."""
    return import_module("sparsefuse.ops.cpu.simd").HAS_BFLOAT16_DOT


def operator[Op: Callable[..., Any]](
    allocate: Callable[..., Any] | None, mutates: tuple[str, ...] = (), strided: tuple[str, ...] = ()
) -> Callable[[Op], Op]:
    """Decorator for the plain-torch definition of an op, whose first argument decides where it runs.

    Its kernels are the functions of the same name in the same-named modules of `cpu/` and `kernels/`. Where there is
    none, or the `guard` has found a Triton kernel at fault, the definition runs. A kernel gets its tensors contiguous,
    except those named in `strided`.

    `allocate(*args)` makes the op's empty outputs. That tells `torch.compile` their shapes, and they go to a kernel
    ahead of the arguments. It must read sizes from `shape`: `len` would fix the compiled graph to one row count.
    Without `allocate` the shapes depend on the values: a kernel returns its outputs, and the compiler sees the
    definition.
    """

    def register(definition: Op) -> Op:
        name, family = definition.__name__.lstrip("_"), definition.__module__.rpartition(".")[2]
        parameters = signature(definition).parameters.values()
        needs_contiguous = [
            position
            for position, parameter in enumerate(parameters)
            if parameter.annotation in (Tensor, Tensor | None) and parameter.name not in strided
        ]

        @cache
        def launcher(chosen: Backend) -> Any:
            if chosen == "torch":
                return None
            module = definition.__module__.replace(".ops.", f".ops.{_FOLDERS[chosen]}.")
            return getattr(import_module(module), name, None) if find_spec(module) else None

        def run_kernel(chosen: Backend, *given: Any) -> Any:
            launch, args = launcher(chosen), list(given)
            for position in needs_contiguous:
                if args[position] is not None:
                    args[position] = args[position].contiguous()
            if allocate is None:
                return launch(*args)
            outputs = allocate(*args)
            if args[0].is_cuda:
                with torch.cuda.device_of(args[0]):
                    launch(outputs, *args)
            else:
                launch(outputs, *args)
            return outputs

        def run(*args: Any) -> Any:
            first = args[0]
            chosen = backend(first)
            if launcher(chosen) is not None and not _is_differentiated(args):
                if chosen == "numba":
                    return run_kernel(chosen, *args)
                if guard.may_run(family, first.device, first.dtype):
                    try:
                        return run_kernel(chosen, *args)
                    except (InputError, torch.cuda.OutOfMemoryError):
                        raise
                    except Exception as error:
                        guard.give_up(family, first.device, first.dtype, error)
            with torch.autocast(first.device.type, enabled=False):
                return definition(*args)

        FORMS[family, name] = definition, run_kernel
        compiled: Callable[..., Any] = definition
        if allocate is not None:
            _LIBRARY.define(name + torch.library.infer_schema(definition, mutates_args=mutates))
            _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
            torch.library.register_fake(f"sparsefuse::{name}", allocate, lib=_LIBRARY)
            compiled = getattr(torch.ops.sparsefuse, name).default

        def call(*args: Any) -> Any:
            # Only the compiler needs torch's dispatcher, which costs as much as a launch.
            return compiled(*args) if torch.compiler.is_compiling() else run(*args)

        return cast(Op, call)

    return register


def _is_differentiated(args: tuple) -> bool:
    """Whether autograd is recording the op itself, as it does for a second derivative. It cannot see into a kernel."""
    return torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)


def composite[Op: Callable[..., Any]](on_cpu: Callable[..., Any]) -> Callable[[Op], Op]:
    """Decorator for an op that torch differentiates itself, and runs well on a GPU.

    `on_cpu` is the same op built from `@operator` functions. It runs instead when the first argument is features [N, C]
    of a type that the CPU kernels take.
    """

    def register(definition: Op) -> Op:
        @wraps(definition)
        def call(*args: Any) -> Any:
            x = args[0]
            if backend(x) == "numba" and x.ndim == 2 and x.is_floating_point():
                return on_cpu(*args)
            return definition(*args)

        return cast(Op, call)

    return register


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def refuse_second_derivative(name: str) -> None:
    """Raises if this backward pass is itself being differentiated.

    Call it from a backward pass whose saved results autograd would wrongly treat as constants.
    """
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise InputError(f"{name} has no second derivative, so create_graph=True cannot pass through it")


def relu_backward(grad: Tensor, out: Tensor | None) -> Tensor:
    """Backpropagates `grad` through the ReLU whose output was `out`, if there was one. The result is contiguous."""
    return (grad if out is None else torch.ops.aten.threshold_backward(grad, out, 0)).contiguous()


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def autocast(x: Tensor) -> Tensor:
    """Casts `x` to autocast's type while autocast is on. Float64 is left as it is."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def acc_dtype(x: Tensor) -> torch.dtype:
    """The type that sums of `x` accumulate in: float32 or better."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32
