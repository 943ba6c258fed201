"""Point-cloud labelling on a sparse-convolution engine you can swap. Names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparsefuse import data, engines, inference, io, models, nn, ops, structures
    from sparsefuse.config import load_config
    from sparsefuse.errors import InputError
    from sparsefuse.inference.labeller import Labeller, predict
    from sparsefuse.inference.optimize import optimize
    from sparsefuse.integrations.conversion import convert
    from sparsefuse.integrations.porting import port_weights
    from sparsefuse.models.checkpoint import load
    from sparsefuse.registry import build, register
    from sparsefuse.structures import Points, SparseTensor
    from sparsefuse.training.run import train

__all__ = [
    "InputError", "Labeller", "Points", "SparseTensor", "build", "convert", "data", "engines", "inference", "io",
    "load", "load_config", "models", "nn", "ops", "optimize", "port_weights", "predict", "register", "structures",
    "train",
]  # fmt: skip

_HOMES = {
    "InputError": "errors",
    "Labeller": "inference.labeller",
    "Points": "structures",
    "SparseTensor": "structures",
    "build": "registry",
    "convert": "integrations.conversion",
    "load": "models.checkpoint",
    "load_config": "config",
    "optimize": "inference.optimize",
    "port_weights": "integrations.porting",
    "predict": "inference.labeller",
    "register": "registry",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'sparsefuse' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(import_module(f"sparsefuse.{_HOMES[name]}"), name)
    return import_module(f"sparsefuse.{name}")


def __dir__() -> list[str]:
    return __all__
