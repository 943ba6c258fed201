"""What every `preprocess` section does: drawing samples, and turning them into a batch of features."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.data.cloud import Cloud, field_attribute, target_labels
from sparsefuse.data.features import Inputs, declaration_of, missing_input
from sparsefuse.data.field_scales import MAX_DEVIATIONS
from sparsefuse.errors import InputError
from sparsefuse.registry import lookup
from sparsefuse.structures import Points


class Batch(NamedTuple):
    points: Points
    label: Tensor  # int64 [N], or [B] for shapes that are classified


class Preprocessing(ABC):
    """`features` are registered ones. `fields` are a scan's own, standardised by the mean and spread in `scales`."""

    def __init__(
        self,
        points: int,
        features: Sequence[str],
        fields: Sequence[str] = (),
        scales: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if not (features or fields):
            raise InputError("preprocess.features must name at least one feature")
        self.points, self.features, self.fields, self.scales = points, list(features), list(fields), dict(scales or {})
        self._functions = [lookup(name, "feature") for name in features]
        declared = [declaration_of(function).inputs for function in self._functions]
        required = dict.fromkeys(
            [*(name for inputs in declared for name in inputs.required), *map(field_attribute, fields)]
        )
        optional = dict.fromkeys(name for inputs in declared for name in inputs.optional if name not in required)
        self.inputs = Inputs(tuple(required), tuple(optional))
        if "label" in required:
            raise InputError("a feature cannot have 'label' among its inputs: scans to label have none")

    @abstractmethod
    def random_sample(self, cloud: Any, rng: np.random.Generator) -> Cloud:
        """A training sample from a room or a shape."""

    @property
    def channels(self) -> int:
        """The width of the features."""
        return len(self.channel_names)

    @property
    def channel_names(self) -> list[str]:
        """A name for each column of the features, such as `color[0]`."""
        one_point = Cloud(**dict.fromkeys(("coord", "color", "normal"), np.ones((1, 3), np.float32)))
        return [
            f"{name}[{column}]"
            for name, function in zip(self.features, self._functions, strict=True)
            for column in range(declaration_of(function).width or _columns(function(one_point)).shape[1])
        ] + self.fields

    def check(self, cloud: Cloud, source: str) -> None:
        """Refuses a room or a shape that lacks what the features read."""
        for name in self.inputs.required:
            if name not in cloud:
                raise missing_input(name, source)

    def to_points(self, samples: Sequence[Cloud]) -> Points:
        coord = np.concatenate([sample.coord for sample in samples])
        feat = np.concatenate([self._features_of(sample) for sample in samples])
        return Points(coord, feat, np.cumsum([len(sample) for sample in samples]))

    def collate(self, samples: Sequence[Cloud]) -> Batch:
        """Samples without a label for each point are classified by their `category`."""
        labels = [target_labels(sample) for sample in samples]
        return Batch(self.to_points(samples), torch.from_numpy(np.concatenate(labels)))

    def _features_of(self, sample: Cloud) -> np.ndarray:
        parts = [_columns(function(sample)) for function in self._functions]
        widths = [declaration_of(function).width for function in self._functions]
        for name in self.fields:
            mean, deviation = self.scales.get(name, (0, 1))
            standardised = (_columns(sample[field_attribute(name)]) - mean) / (deviation or inf)
            parts.append(np.nan_to_num(standardised).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))
            widths.append(1)
        for name, part, width in zip(self.features + self.fields, parts, widths, strict=True):
            if part.shape != (expected := (len(sample), width or part.shape[1])):
                raise InputError(f"the input '{name}' must have the shape {list(expected)}, not {list(part.shape)}")
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _columns(values: np.ndarray) -> np.ndarray:
    """[n] as [n, 1]."""
    return values[:, None] if values.ndim == 1 else values
