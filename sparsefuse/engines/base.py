"""The interface of a sparse convolution engine, and how engines are looked up."""

from abc import ABC, abstractmethod
from importlib.util import find_spec
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from sparsefuse.errors import InputError
from sparsefuse.ops import Epilogue
from sparsefuse.registry import lookup, names
from sparsefuse.structures import Link

Operator = Literal["submanifold", "strided", "transposed"]


class Engine(ABC):
    """A sparse convolution backend. To add one, subclass this, set `name`, and register it as an "engine".

    Its convolution must equal `torch.nn.Conv3d` on the dense input, read at the output coordinates. sparsefuse decides
    those coordinates and their order. An engine holds no state: it keeps what it derives from a kernel map in
    `Link.cached`.
    """

    name: ClassVar[str]
    package: ClassVar[str] = "torch"  # the module that must be importable
    remedy: ClassVar[str] = "pip install --force-reinstall torch"  # the command that installs or repairs it
    operators: ClassVar[tuple[Operator, ...]] = ("submanifold", "strided", "transposed")
    capturable: ClassVar[bool] = False  # true if it never waits for the GPU, so that a CUDA graph can capture it

    def runs_on(self, device: torch.device) -> bool:
        """Whether the installed build has code for that device."""
        return True

    @abstractmethod
    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        """Returns the dtypes that the engine can compute in on `device`."""

    @abstractmethod
    def convolve(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool, epilogue: Epilogue) -> Tensor:
        """Convolves `feat` [V_in, C] with `weight` [D, C, kx, ky, kz], applies `epilogue`, and returns [V_out, D].

        It maps `link.fine` to `link.coarse`, or the other way if `transposed`.
        """


def get_engine(name: str, operator: Operator = "submanifold") -> Engine:
    """Returns the named engine, which must be installed and support `operator`. "auto" means "native"."""
    engine: Engine = lookup("native" if name == "auto" else name, "engine")()
    if operator not in engine.operators:
        supporting = [other.name for other in all_engines() if operator in other.operators]
        raise InputError(f"engine '{name}' has no {operator} convolution; these have: {', '.join(supporting)}")
    if find_spec(engine.package) is None:
        raise InputError(f"engine '{name}' is not installed: run `{engine.remedy}`, or use engine 'native'")
    return engine


def all_engines() -> list[Engine]:
    """Returns every registered engine, whether or not its package is installed."""
    return [lookup(name, "engine")() for name in names("engine")]


def installed_engines() -> list[str]:
    """Returns the names of the engines whose packages are installed, with "native" first."""
    found = [engine.name for engine in all_engines() if find_spec(engine.package)]
    return sorted(found, key=lambda name: name != "native")


def engines_of(model: nn.Module) -> list[Engine]:
    """Returns the engine of each layer of `model` that has one."""
    return [engine for module in model.modules() if isinstance(engine := getattr(module, "engine", None), Engine)]
