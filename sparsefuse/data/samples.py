"""The endless list of augmented samples that training draws from."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch.utils.data import Dataset

from sparsefuse.data.augment import Augmentation, PairAugmentation
from sparsefuse.data.cloud import Cloud
from sparsefuse.data.preprocessing import Preprocessing


class TrainingSamples(Dataset[Cloud]):
    """Item `index` depends on `seed` and `index` alone, so a run resumes exactly.

    With `weights`, each item comes from a cloud that is drawn by them. Without, every pass holds each cloud once.
    """

    def __init__(
        self,
        clouds: Sequence[Cloud],
        preprocess: Preprocessing,
        augment: Sequence[Augmentation | PairAugmentation],
        seed: int,
        weights: np.ndarray | None = None,
    ) -> None:
        self.clouds, self.preprocess, self.augment, self.seed = clouds, preprocess, augment, seed
        self._cumulative = None if weights is None else np.cumsum(weights) / np.sum(weights)

    def __getitem__(self, index: int) -> Cloud:
        return self._sample(index, len(self.augment))

    def cloud_number(self, index: int) -> int:
        """Which of the clouds that item comes from."""
        return self._draw(index)[0]

    def _sample(self, index: int, steps: int) -> Cloud:
        """The item after its first `steps` augmentations."""
        number, rng = self._draw(index)
        sample = self.preprocess.random_sample(self.clouds[number], rng)
        for step, augmentation in enumerate(self.augment[:steps]):
            if not isinstance(augmentation, PairAugmentation):
                augmentation(sample, rng)
            elif rng.random() < augmentation.probability:
                augmentation(sample, self._sample(int(rng.integers(1 << 62)), step), rng)
        return sample

    def _draw(self, index: int) -> tuple[int, np.random.Generator]:
        rng = np.random.default_rng([self.seed, index])
        if self._cumulative is not None:
            return int(self._cumulative.searchsorted(rng.random(), side="right")), rng
        epoch, position = divmod(index, len(self.clouds))
        return int(_shuffled(self.seed, epoch, len(self.clouds))[position]), rng


@lru_cache(2)
def _shuffled(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, size]).permutation(size)
