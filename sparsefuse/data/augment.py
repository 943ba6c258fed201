"""Random changes to a training sample. Each is called with the sample and its own generator.

One with `is_symmetry` changes nothing that a label depends on, and is also drawn for each extra vote in scoring.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sparsefuse.data.sample import Sample
from sparsefuse.errors import InputError
from sparsefuse.registry import register

Augmentation = Callable[[Sample, np.random.Generator], None]


@register("augmentation")
@dataclass(frozen=True)
class RandomTurnAndFlip:
    """One of the eight symmetries of a square, so that walls stay along the axes."""

    is_symmetry = True

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        axes = [*rng.permutation(2), 2]
        sample.transform(np.eye(3)[axes] * np.array([*rng.choice([-1, 1], 2), 1])[:, None])
        sample.place = None if sample.place is None else sample.place[:, axes]


@register("augmentation")
@dataclass(frozen=True)
class RandomRotate:
    """A turn about the vertical of up to `degrees` either way."""

    degrees: float = 180.0
    is_symmetry = True

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        angle = np.radians(rng.uniform(-self.degrees, self.degrees))
        sample.transform(np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]]))


@register("augmentation")
@dataclass(frozen=True)
class RandomScale:
    """One factor, or with `per_axis` one for each axis."""

    low: float = 0.95
    high: float = 1.05
    per_axis: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.low <= self.high:
            raise InputError(f"RandomScale needs 0 < low <= high, not {self.low} and {self.high}")

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        sample.transform(np.eye(3) * rng.uniform(self.low, self.high, 3 if self.per_axis else None))


@register("augmentation")
@dataclass(frozen=True)
class RandomShift:
    """Moves the whole sample by up to `distance` along each axis."""

    distance: float = 0.1

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        sample.coord += rng.uniform(-self.distance, self.distance, 3)


@register("augmentation")
@dataclass(frozen=True)
class RandomJitter:
    """Moves each point by Gaussian noise with a standard deviation of `sigma`."""

    sigma: float = 0.01

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        sample.coord += self.sigma * rng.standard_normal(sample.coord.shape, np.float32)


@register("augmentation")
@dataclass(frozen=True)
class RandomDropout:
    """Removes a random share of the points, from none up to `share`."""

    share: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.share < 1:
            raise InputError(f"RandomDropout needs a share from 0 to below 1, not {self.share}")

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        count = len(sample.coord)
        sample.keep(np.sort(rng.permutation(count)[int(rng.uniform(0, self.share) * count) :]))


@register("augmentation")
@dataclass(frozen=True)
class RandomCrop:
    """Keeps a random stretch of x and of y, each with from `least` to all of the points. It varies the context."""

    least: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.least <= 1:
            raise InputError(f"RandomCrop needs a share above 0 and up to 1, not {self.least}")

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        rows = np.arange(len(sample.coord))
        for axis in rng.permutation(2):
            share, along = rng.uniform(self.least, 1), sample.coord[rows, axis]
            start = np.clip(rng.uniform(-share, 1), 0, 1 - share)  # often against one end, which keeps a wall
            low, high = np.quantile(along, [start, min(1, start + share)], method="nearest")
            rows = rows[(along >= low) & (along <= high)]
        sample.keep(rows)


@register("augmentation")
@dataclass(frozen=True)
class ColorJitter:
    """Scales brightness, and shifts each channel, by up to these shares of the full range."""

    brightness: float = 0.1
    shift: float = 0.02

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        if sample.color is not None:
            sample.color *= 1 + rng.uniform(-self.brightness, self.brightness)
            sample.color += rng.uniform(-self.shift, self.shift, 3)
