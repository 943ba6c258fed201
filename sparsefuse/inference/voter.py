"""Putting samples to a trained network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sparsefuse.config import EvaluationSettings
from sparsefuse.data import Preprocessing, Sample
from sparsefuse.data.augment import Augmentation, RandomJitter
from sparsefuse.errors import InputError
from sparsefuse.models import Prediction
from sparsefuse.models.prediction import by_class
from sparsefuse.structures import Points


@dataclass(frozen=True)
class Voter:
    """A network, and the way that samples are put to it. `augment` are the changes that it trained with."""

    model: Callable[[Points], Prediction]
    preprocess: Preprocessing
    settings: EvaluationSettings = field(default_factory=EvaluationSettings)
    augment: Sequence[Augmentation] = ()
    device: torch.device | str = "cpu"

    @property
    def passes_at_once(self) -> int:
        """How many threads may call the network together. Past four, they would mostly wait for the interpreter."""
        return 4 if getattr(self.model, "is_reentrant", False) else 1

    def vary(self, sample: Sample, vote: int, rng: np.random.Generator) -> Sample:
        """Adds the noise that was asked for. Votes after the first are also turned, as the training samples were."""
        if self.settings.noise:
            RandomJitter(self.settings.noise)(sample, rng)
        for change in self.augment if vote else ():
            if getattr(change, "is_symmetry", False):
                change(sample, rng)
        return sample

    @torch.no_grad()
    def probabilities(self, samples: Sequence[Sample], source: str) -> Tensor:
        """Float32 [points or samples, classes], on the CPU."""
        points = self.preprocess.collate(samples).points
        probabilities = by_class(self.model(points.to(self.device)).logits.float()).softmax(0).cpu()
        if probabilities[0].isnan().any():
            raise InputError(f"the model's output on {source} is NaN: its weights diverged or overflow")
        return probabilities.T.contiguous()
