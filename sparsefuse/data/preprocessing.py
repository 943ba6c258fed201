"""What every `preprocess` section does: turning samples into a batch of features."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.data.features import MissingInput
from sparsefuse.data.sample import Sample
from sparsefuse.errors import InputError, require_positive
from sparsefuse.registry import lookup
from sparsefuse.structures import Points


class Batch(NamedTuple):
    points: Points
    label: Tensor  # int64 [N], or [B] for shapes that are classified


class Preprocessing:
    """`features` are registered ones. `fields` are a scan's own, each less its mean and over its spread in `scales`."""

    def __init__(
        self,
        points: int,
        features: Sequence[str],
        fields: Sequence[str] = (),
        scales: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        require_positive(points=points)
        if not (features or fields):
            raise InputError("preprocess.features must name at least one feature")
        self.points, self.features, self.fields, self.scales = points, list(features), list(fields), dict(scales or {})
        self._features = [lookup(name, "feature") for name in features]

    @property
    def channels(self) -> int:
        """The width of the features."""
        return self._feat(self._probe()).shape[1]

    @property
    def needs(self) -> list[str]:
        """Which of `color` and `normal` the features read."""
        needed = []
        for name in ("color", "normal"):
            setattr(probe := self._probe(), name, None)
            try:
                self._feat(probe)
            except (MissingInput, TypeError, AttributeError):  # a user's feature just uses what it finds
                needed.append(name)
        return needed

    def check(self, sample: Sample, source: str) -> None:
        """Refuses a sample, of any size, that lacks what the features read."""
        try:
            self._feat(sample)
        except MissingInput as missing:
            inputs = ", ".join(self.features + self.fields)
            raise InputError(f"{source} has no {missing}, which the model's input needs ({inputs})") from None

    def collate(self, samples: Sequence[Sample]) -> Batch:
        coord = np.concatenate([sample.coord for sample in samples])
        feat = np.concatenate([self._feat(sample) for sample in samples])
        offset = np.cumsum([len(sample.coord) for sample in samples])
        return Batch(Points(coord, feat, offset), torch.from_numpy(np.concatenate([s.label for s in samples])))

    def _probe(self) -> Sample:
        ones = np.ones((1, 3), np.float32)
        return Sample(ones, ones, ones, np.zeros(1, np.int64), ones, dict.fromkeys(self.fields, ones[:, 0]))

    def _feat(self, sample: Sample) -> np.ndarray:
        parts = [feature(sample) for feature in self._features]
        for name in self.fields:
            if name not in sample.fields:
                raise MissingInput(f"field '{name}'")
            mean, spread = self.scales.get(name, (0, 1))
            parts.append(np.nan_to_num((sample.fields[name][:, None] - mean) / spread).clip(-8, 8))
        return np.concatenate(parts, axis=1, dtype=np.float32)
