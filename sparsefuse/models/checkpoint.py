"""The checkpoint format: a Lightning checkpoint with one more entry, from which the model can be rebuilt."""

import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsefuse.errors import InputError
from sparsefuse.pretrained import MODELS, checkpoint_file
from sparsefuse.registry import build

FORMAT_VERSION = 1
_KEY = "sparsefuse"


class Spacing(NamedTuple):
    """The distance between the points that a network trained on, in metres."""

    usual: float
    sparsest: float  # after thinning


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file, as `read_checkpoint` returns them."""

    config: dict[str, Any]  # the run's resolved config, with its `preprocess` section
    classes: list[str]
    weights: dict[str, Tensor]
    step: int
    score: float | None  # the task's main metric, if these weights were scored before they were saved
    label_values: list[int]  # the value that is written to an output file for each class
    ignore_value: int  # the value that is written for a point that has no label
    spacing: float | None  # the distance between the points that the network trained on, in metres
    sparsest_spacing: float | None  # the same in its most thinned samples

    @property
    def known_values(self) -> set[int]:
        """Every label value that one of its classes stands for, with those that a class has merged."""
        classes = self.config["data"].get("classes")
        groups = classes.values() if isinstance(classes, Mapping) else ()
        return {*self.label_values, *(value for group in groups if isinstance(group, list) for value in group)}

    def summary(self) -> list[str]:
        """What a user must know to apply it, as lines of text."""
        preprocess, data = self.config["preprocess"], self.config["data"]
        score = "" if self.score is None else f", with a held-out score of {100 * self.score:.1f}"
        lines = [f"Model: {self.config['model']['type']}, after {self.step:,} steps on {data['type']}{score}"]
        inputs = [
            *preprocess.get("features", ["color"]),
            *(f"the field {name}" for name in preprocess.get("fields", ())),
        ]
        lines.append(f"Inputs: {', '.join(['coordinates', *inputs])}")
        if self.spacing:
            lines.append(f"Spacing of the points in training: {self.spacing:.2g} m")
        named = zip(self.label_values, self.classes, strict=True)
        lines.append("Classes: " + ", ".join(f"{value} {name}" for value, name in named))
        postprocess = self.config.get("postprocess", {})
        if heights := postprocess.get("vegetation_heights"):
            lines.append(f"Vegetation becomes 3, 4 or 5 by its height, divided at {heights[0]} and {heights[-1]} m")
        if postprocess.get("noise"):
            lines.append("Isolated points become noise: 7 under the ground, and 18 over it")
        return lines

    def restore(self, **changes: Any) -> nn.Module:
        """Builds the model in eval mode, with `classes` and `preprocess` as attributes.

        `changes` override keys of the model's config.
        """
        spec = {**self.config["model"], **changes}
        if (outline := _outline(spec, len(self.weights))) is not None:
            _check_weights_match(outline, self.weights)
        model = build(spec, kind="model")
        _check_weights_match(model, self.weights)
        model.load_state_dict(self.weights)
        model.classes, model.preprocess = self.classes, self.config["preprocess"]
        return model.eval()


def describe(config: Mapping[str, Any], classes: Sequence[str], **facts: Any) -> dict[str, Any]:
    """Returns the entry that a run adds to its checkpoints. It is plain data, which loads with `weights_only=True`."""
    entry = {"format_version": FORMAT_VERSION, "config": dict(config), "classes": list(classes), **facts}
    return {_KEY: entry | {"turns_shapes_upright": True}}


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Reads a checkpoint, or a shipped model by name, without running any code from it.

    A missing or damaged file raises an `InputError`.
    """
    if not (path := checkpoint_file(path)).is_file():
        shipped = "" if path.suffix else f", and is not among the shipped models: {', '.join(MODELS)}"
        raise InputError(f"checkpoint '{path}' does not exist{shipped}")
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


def _unpack(stored: dict[str, Any], metadata: dict[str, Any], path: str | Path) -> Checkpoint:
    if metadata["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"'{path}' has format {metadata['format_version']}, newer than {FORMAT_VERSION}: upgrade sparsefuse"
        )
    config = {section: dict(metadata["config"][section]) for section in ("model", "data", "preprocess", "evaluation")}
    if config["data"].get("type") in ("ModelNet40", "ModelNet10") and "turns_shapes_upright" not in metadata:
        config["data"].setdefault("upright", False)  # it has trained on the files' own axes
    state = stored["state_dict"]
    weights = {key.removeprefix("model."): value for key, value in state.items() if not key.startswith("loss.")}
    if sum(value.nbytes for value in weights.values()) > 8 * Path(path).stat().st_size:
        raise InputError(f"'{path}' is damaged: its weights are larger than the file")
    classes = [str(name) for name in metadata["classes"]]
    return Checkpoint(
        config=metadata["config"] | config,
        classes=classes,
        weights=weights,
        step=int(stored["global_step"]),
        score=metadata.get("score", metadata["miou"]),
        label_values=metadata.get("label_values", list(range(len(classes)))),
        ignore_value=metadata.get("ignore_value", -1),
        spacing=metadata.get("spacing"),
        sparsest_spacing=metadata.get("sparsest_spacing"),
    )


class _WithoutInit(TorchFunctionMode):
    """Skips `torch.nn.init`. On the meta device it sets nothing, and would load SymPy, which takes most of a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _outline(spec: dict[str, Any], num_weights: int) -> nn.Module | None:
    """The model on the meta device, so that a config cannot claim more memory than the checkpoint's weights take.

    It is None for a plugin that reads a tensor's values while it is built.
    """
    num_registered = 0

    def count(module: nn.Module, name: str, parameter: Tensor) -> None:
        nonlocal num_registered
        num_registered += 1
        if num_registered > 3 * num_weights:  # a layer may make a parameter and then replace it
            raise InputError("the checkpoint's weights do not fit its model, which has far more layers")

    with nn.modules.module.register_module_parameter_registration_hook(count), torch.device("meta"), _WithoutInit():
        try:
            return build(spec, kind="model")
        except (RuntimeError, TypeError) as error:
            if not re.search("meta (tensor|device)", str(error)):
                raise
            return None


def _check_weights_match(model: nn.Module, weights: dict[str, Tensor]) -> None:
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    for name in shapes.keys() | weights.keys():
        if name not in weights or shapes.get(name) != weights[name].shape:
            raise InputError(f"the checkpoint's weights do not fit its model at '{name}'")


def load(path: str | Path, engine: str | None = None) -> nn.Module:
    """Loads a checkpoint's model on the CPU, in eval mode. `engine` replaces the engine that it was trained with."""
    checkpoint = read_checkpoint(path)
    return checkpoint.restore(engine=engine) if engine else checkpoint.restore()
