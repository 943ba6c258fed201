"""Starts a model from a checkpoint's weights, when its classes or its inputs may be other ones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefuse.errors import InputError
from sparsefuse.models.capabilities import Capabilities
from sparsefuse.models.checkpoint import Checkpoint
from sparsefuse.registry import build


class Renaming(NamedTuple):
    """The names of the classes, or of the input channels, in the checkpoint and in the model."""

    old: Sequence[str]
    new: Sequence[str]

    @property
    def added(self) -> list[str]:
        return [name for name in self.new if name not in self.old]

    def among(self, size: int, position: str | None) -> "Renaming | None":
        """The names along an axis of that size, which may hold other channels too. None if their place is unknown."""
        others = [f"#{number}" for number in range(size - len(self.new))]
        if others and position is None:
            return None
        return Renaming(*([*own, *others] if position == "first" else [*others, *own] for own in self))

    def apply(self, old: Tensor, axis: int, fresh: Sequence[Tensor]) -> Tensor:
        """Puts the slices of `old` along `axis` into the new order. An added name gets its slice from `fresh`."""
        slices = dict(zip(self.old, old.unbind(axis), strict=True))
        return torch.stack([slices.get(name, own) for name, own in zip(self.new, fresh, strict=True)], axis)


def initialize(model: nn.Module, config: Mapping[str, Any], stored: Checkpoint, classes: Sequence[str]) -> list[str]:
    """Copies into `model`, which `config` describes, the weights that fit. Returns what starts afresh.

    Classes and input channels are matched by name. A new class keeps its random weights, and a new input gets zeros.
    """
    state = model.state_dict()
    weights = {name: value for name, value in stored.weights.items() if name in state}
    inputs = Renaming(
        *(build(own["preprocess"], kind="preprocessing").channel_names for own in (stored.config, config))
    )
    outputs = Renaming(stored.classes, list(classes))
    for name, axis in _axes_counting("in_channels", config["model"], state) if inputs.old != inputs.new else ():
        if (old := weights.pop(name, None)) is not None:
            columns = inputs.among(state[name].shape[axis], Capabilities.of(model).input_position)
            if columns and len(columns.old) == old.shape[axis]:
                weights[name] = columns.apply(old, axis, [torch.zeros_like(old.select(axis, 0))] * len(columns.new))
    for name, axis in _axes_counting("num_classes", config["model"], state) if outputs.old != outputs.new else ():
        old, fresh = weights.pop(name, None), state[name].unbind(axis)
        if old is not None and len(fresh) == len(outputs.new) and old.select(axis, 0).shape == fresh[0].shape:
            weights[name] = outputs.apply(old, axis, fresh)
    weights = {name: value for name, value in weights.items() if value.shape == state[name].shape}
    if 2 * sum(value.numel() for value in weights.values()) < sum(value.numel() for value in state.values()):
        raise InputError(f"under half of the model fits the checkpoint, whose own model is {stored.config['model']}")
    return [
        *(f"the class {name}" for name in outputs.added),
        *(f"the input {name}" for name in inputs.added),
        *model.load_state_dict(weights, strict=False).missing_keys,
    ]


def _axes_counting(key: str, spec: Mapping[str, Any], state: Mapping[str, Tensor]) -> list[tuple[str, int]]:
    """The weights' names and axes that grow with the model's argument `key`."""
    if key not in spec:
        raise InputError(f"init_from has other classes or inputs, and needs model.{key} to find their weights")
    larger = build({**spec, key: spec[key] + 1}, kind="model").state_dict()
    return [
        (name, axis)
        for name, value in state.items()
        for axis, size in enumerate(value.shape)
        if size != larger[name].shape[axis]
    ]
