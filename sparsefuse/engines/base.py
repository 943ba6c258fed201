"""What an engine must do."""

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
    """A convolution equals `torch.nn.Conv3d` on the densified input, read at the output sites.

    sparsefuse decides those sites and their order. Engines hold no state: what they derive goes into `Link.cached`.
    """

    name: ClassVar[str]
    package: ClassVar[str] = "torch"  # what it imports
    remedy: ClassVar[str] = "pip install --force-reinstall torch"  # the command that installs or mends it
    operators: ClassVar[tuple[Operator, ...]] = ("submanifold", "strided", "transposed")
    capturable: ClassVar[bool] = False  # true if it never waits for the GPU, so that a CUDA graph can hold it

    def runs_on(self, device: torch.device) -> bool:
        """Whether the installed build has code for that device."""
        return True

    @abstractmethod
    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        """The types that it computes in there."""

    @abstractmethod
    def convolve(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool, epilogue: Epilogue) -> Tensor:
        """[V_in, C], [D, C, kx, ky, kz] -> [V_out, D]: from `link.fine` to `link.coarse`, or back if `transposed`."""


def get_engine(name: str, operator: Operator = "submanifold") -> Engine:
    """The engine of that name, if it is installed and has the operator. `auto` is `native`, which has them all."""
    engine: Engine = lookup("native" if name == "auto" else name, "engine")()
    if operator not in engine.operators:
        able = [other.name for other in all_engines() if operator in other.operators]
        raise InputError(f"engine '{name}' has no {operator} convolution; these have: {', '.join(able)}")
    if find_spec(engine.package) is None:
        raise InputError(f"engine '{name}' is not installed: run `{engine.remedy}`, or use engine 'native'")
    return engine


def all_engines() -> list[Engine]:
    """Every registered engine, installed or not."""
    return [lookup(name, "engine")() for name in names("engine")]


def installed_engines() -> list[str]:
    """Their names, `native` first."""
    found = [engine.name for engine in all_engines() if find_spec(engine.package)]
    return sorted(found, key=lambda name: name != "native")


def engines_of(model: nn.Module) -> list[Engine]:
    """The engine of each layer that has one."""
    return [engine for module in model.modules() if isinstance(engine := getattr(module, "engine", None), Engine)]
