"""Random changes to a training sample. Each is called with the sample and a generator, and changes it in place."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval

from sparsefuse.data.cloud import Cloud
from sparsefuse.errors import InputError
from sparsefuse.registry import register
from sparsefuse.validation import Fraction, FractionBelowOne, PositiveFloat, PositiveInt, validated

Augmentation = Callable[[Cloud, np.random.Generator], None]
_NOISE_CELLS = 32  # after which an elastic distortion repeats, so that its cost does not grow with a sample's extent


class Symmetry:
    """Marks an augmentation that keeps every point and its label, so that it also serves at test time, for votes."""


class PairAugmentation(ABC):
    """An augmentation that also gets a second sample, which the earlier augmentations have been applied to.

    It is called for the share `probability` of the samples.
    """

    probability: float = 1.0

    @abstractmethod
    def __call__(self, sample: Cloud, other: Cloud, rng: np.random.Generator) -> None: ...


@register("augmentation")
@dataclass(frozen=True)
class RandomTurnAndFlip(Symmetry):
    """One of the eight symmetries of a square, so that walls stay along the axes."""

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        axes = [*rng.permutation(2), 2]
        sample.transform(np.eye(3)[axes] * np.array([*rng.choice([-1, 1], 2), 1])[:, None])
        if "to_bounds" in sample:
            sample["to_bounds"] = sample.to_bounds[:, axes]


@register("augmentation")
@validated
@dataclass(frozen=True)
class RandomRotate(Symmetry):
    """A turn about the vertical of up to `degrees` either way, for the share `probability` of the samples."""

    degrees: float = 180.0
    probability: Fraction = 1.0

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        if self.probability == 1 or rng.random() < self.probability:
            sample.transform(rotation(np.radians(rng.uniform(-self.degrees, self.degrees))))


def rotation(angle: float) -> np.ndarray:
    """The matrix [3, 3] of a turn about the vertical, by `angle` radians."""
    return np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])


@register("augmentation")
@validated
@dataclass(frozen=True)
class RandomScale:
    """One factor, or with `per_axis` one for each axis."""

    low: PositiveFloat = 0.95
    high: PositiveFloat = 1.05
    per_axis: bool = False

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise InputError(f"RandomScale needs low <= high, not {self.low} and {self.high}")

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        sample.transform(np.eye(3) * rng.uniform(self.low, self.high, 3 if self.per_axis else None))


@register("augmentation")
@dataclass(frozen=True)
class RandomShift:
    """Moves the whole sample by up to `distance` along each axis."""

    distance: float = 0.1

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        sample.coord += rng.uniform(-self.distance, self.distance, 3)


@register("augmentation")
@dataclass(frozen=True)
class RandomJitter:
    """Moves each point by Gaussian noise with a standard deviation of `sigma`."""

    sigma: float = 0.01

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        sample.coord += self.sigma * rng.standard_normal(sample.coord.shape, np.float32)


@register("augmentation")
@validated
@dataclass(frozen=True)
class ElasticDistortion:
    """Warps the points by a smooth random field, as in Choy et al. Normals stay as they are.

    The field is Gaussian noise on a grid of `granularity` metres, blurred and multiplied by `magnitude`. That moves a
    point by about a tenth of `magnitude` along each axis.
    """

    granularity: PositiveFloat = 0.2
    magnitude: PositiveFloat = 0.4
    probability: Fraction = 0.95

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        if rng.random() < self.probability:
            noise: np.ndarray = rng.standard_normal((3, *[_NOISE_CELLS] * 3), np.float32)
            for axis in (1, 2, 3) * 2:
                noise = (np.roll(noise, -1, axis) + noise + np.roll(noise, 1, axis)) / 3
            tile = torch.from_numpy(np.pad(noise, [(0, 0), *[(0, 1)] * 3], "wrap"))
            place = torch.from_numpy(sample.coord / (self.granularity * _NOISE_CELLS) % 1 * 2 - 1).float()
            shift = torch.nn.functional.grid_sample(tile[None], place[None, None, None], align_corners=True)
            sample.coord += self.magnitude * shift.flatten(0, 3).T.numpy()


@register("augmentation")
@validated
@dataclass(frozen=True)
class RandomDropout:
    """Removes a random share of the points, from none up to `share`."""

    share: FractionBelowOne = 0.2

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        count = len(sample)
        sample.keep(np.sort(rng.permutation(count)[int(rng.uniform(0, self.share) * count) :]))


@register("augmentation")
@validated
@dataclass(frozen=True)
class RandomCrop:
    """Keeps a random stretch of x and of y, each with from `least` to all of the points. It varies the context.

    The share `vertical` of the samples is also cut along z, as the windows of a tall scan are.
    """

    least: Annotated[float, Interval(gt=0, le=1)] = 0.5
    vertical: Fraction = 0.0

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        rows = np.arange(len(sample))
        for axis in rng.permutation(3 if self.vertical and rng.random() < self.vertical else 2):
            share, along = rng.uniform(self.least, 1), sample.coord[rows, axis]
            start = np.clip(rng.uniform(-share, 1), 0, 1 - share)  # often against one end, which keeps a wall
            low, high = np.quantile(along, [start, min(1, start + share)], method="nearest")
            rows = rows[(along >= low) & (along <= high)]
        sample.keep(rows)


@register("augmentation")
@validated
@dataclass(frozen=True)
class SphereCrop:
    """Keeps the `points` points nearest to a random one. That bounds a step's cost, and leaves the density as it is."""

    points: PositiveInt = 100_000

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        if len(sample) > self.points:
            offsets = sample.coord - sample.coord[rng.integers(len(sample))]
            sample.keep(np.sort(np.einsum("nc,nc->n", offsets, offsets).argpartition(self.points)[: self.points]))


@register("augmentation")
@dataclass(frozen=True)
class ColorJitter:
    """Scales brightness, and shifts each channel, by up to these shares of the full range."""

    brightness: float = 0.1
    shift: float = 0.02

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        if "color" in sample:
            sample.color *= 1 + rng.uniform(-self.brightness, self.brightness)
            sample.color += rng.uniform(-self.shift, self.shift, 3)


@register("augmentation")
@validated
@dataclass(frozen=True)
class ColorAutoContrast:
    """Blends the colours, by a random share, with a copy in which each channel is stretched to the full range."""

    probability: Fraction = 0.2

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        if "color" in sample and rng.random() < self.probability:
            share = rng.random()
            for channel in sample.color.T:
                if spread := np.ptp(channel):
                    channel += share * ((channel - channel.min()) / spread - channel)


@register("augmentation")
@validated
@dataclass(frozen=True)
class ColorDropout:
    """Makes the share `probability` of the samples grey, which the feature `color` gives as zero."""

    probability: Fraction = 0.2

    def __call__(self, sample: Cloud, rng: np.random.Generator) -> None:
        if "color" in sample and rng.random() < self.probability:
            sample.color[:] = 0.5


@register("augmentation")
@validated
@dataclass(frozen=True)
class Mix3D(PairAugmentation):
    """Lays a second sample over the first (Nekrasov et al.), so that the network relies less on context."""

    probability: Fraction = 0.8

    def __call__(self, sample: Cloud, other: Cloud, rng: np.random.Generator) -> None:
        if "label" not in sample:
            raise InputError("Mix3D needs a label for each point, and these shapes have one category each")
        sample.extend(other)
