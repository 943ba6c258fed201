"""The checkpoint format: Lightning's own entries, plus one that makes the file complete in itself."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefuse.errors import InputError
from sparsefuse.registry import build

FORMAT_VERSION = 1
_KEY = "sparsefuse"


class Checkpoint(NamedTuple):
    config: dict[str, Any]  # the run's resolved config, with its `preprocess` section
    classes: list[str]
    weights: dict[str, Tensor]
    step: int
    score: float | None  # the task's headline, if these weights were scored before they were saved
    label_values: list[int]  # what a prediction holds for each class
    ignore_value: int  # and for a point without coordinates
    spacing: float | None  # between the points that the network trained on, in metres

    def restore(self, **changes: Any) -> nn.Module:
        """The model in eval mode, with `classes` and `preprocess` as attributes. `changes` amend its config."""
        spec = {**self.config["model"], **changes}
        _check_fit(spec, self.weights)
        model = build(spec, kind="model")
        model.load_state_dict(self.weights)
        model.classes, model.preprocess = self.classes, self.config["preprocess"]
        return model.eval()

    def initialize(self, model: nn.Module) -> list[str]:
        """Copies the weights that fit into a model for other classes or inputs. Returns the names of its others."""
        own = model.state_dict()
        fitting = {
            name: value for name, value in self.weights.items() if name in own and own[name].shape == value.shape
        }
        if 2 * sum(value.numel() for value in fitting.values()) < sum(value.numel() for value in own.values()):
            raise InputError(f"under half of the model fits the checkpoint, whose own model is {self.config['model']}")
        return model.load_state_dict(fitting, strict=False).missing_keys


def describe(config: Mapping[str, Any], classes: Sequence[str], **facts: Any) -> dict[str, Any]:
    """What a run adds to Lightning's checkpoint. It is plain data, so the file loads with `weights_only=True`."""
    return {_KEY: {"format_version": FORMAT_VERSION, "config": dict(config), "classes": list(classes), **facts}}


def read_checkpoint(path: str | Path) -> Checkpoint:
    if not Path(path).is_file():
        raise InputError(f"checkpoint '{path}' does not exist")
    with open(path, "rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError):
            raise InputError(f"'{path}' is cut off, is not a checkpoint, or holds more than plain data") from None
    if not isinstance(stored, dict) or _KEY not in stored:
        raise InputError(f"'{path}' is not a sparsefuse checkpoint")
    try:
        return _unpack(stored, stored[_KEY], path)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"'{path}' is damaged: {error!r}") from None


def _unpack(stored: dict[str, Any], own: dict[str, Any], path: str | Path) -> Checkpoint:
    if own["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"'{path}' has format {own['format_version']}, newer than {FORMAT_VERSION}: upgrade sparsefuse"
        )
    config = {section: dict(own["config"][section]) for section in ("model", "data", "preprocess", "evaluation")}
    weights = {key.removeprefix("model."): value for key, value in stored["state_dict"].items()}
    if sum(value.nbytes for value in weights.values()) > 8 * Path(path).stat().st_size:
        raise InputError(f"'{path}' is damaged: its weights are larger than the file")
    classes = [str(name) for name in own["classes"]]
    optional = {"score": own["miou"], "label_values": [*range(len(classes))], "ignore_value": -1, "spacing": None}
    facts: list[Any] = [own.get(key, default) for key, default in optional.items()]
    return Checkpoint(own["config"] | config, classes, weights, int(stored["global_step"]), *facts)


def _check_fit(spec: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Builds the model without memory, so that a config cannot ask for more than the weights take."""
    left = len(weights)

    def count(module: nn.Module, name: str, parameter: Tensor) -> None:
        nonlocal left
        if (left := left - 1) < -2 * len(weights):  # a layer may make a parameter and then replace it
            raise InputError("the checkpoint's weights do not fit its model, which has far more layers")

    with nn.modules.module.register_module_parameter_registration_hook(count), torch.device("meta"):
        shapes = {name: value.shape for name, value in build(spec, kind="model").state_dict().items()}
    for name in shapes.keys() | weights.keys():
        if name not in weights or shapes.get(name) != weights[name].shape:
            raise InputError(f"the checkpoint's weights do not fit its model at '{name}'")


def load(path: str | Path, engine: str | None = None) -> nn.Module:
    """A checkpoint's model, on the CPU in eval mode. `engine` replaces the one that it trained on."""
    return read_checkpoint(path).restore(**({"engine": engine} if engine else {}))
