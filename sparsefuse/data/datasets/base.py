"""What a data set provides: its classes, and a lazy sequence of clouds for each split."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from sparsefuse.data.cloud import IGNORE, Cloud
from sparsefuse.data.features import Inputs
from sparsefuse.data.room import Room

Split = Literal["train", "val"]


class LabelledData(ABC):
    """What all data sets have. `classes` holds the names in the order of the labels.

    `label_values` is what a prediction holds for each class, and `ignore_value` for a point that has no label.
    `partial_labels` lists the classes that each of the labels -2, -3 and so on allows. Such points are not scored.
    """

    classes: Sequence[str]
    ignore_value = IGNORE
    partial_labels: Sequence[Sequence[int]] = ()
    is_labelled = True  # false where the held-out data has no labels, and can only be exported

    @property
    def label_values(self) -> list[int]:
        return list(range(len(self.classes)))

    def select_inputs(self, inputs: Inputs) -> None:  # noqa: B027
        """Is told the attributes that the model reads, before any split is loaded. A reader may skip the others."""


class RoomDataset(LabelledData):
    """A data set of scenes whose points are labelled. A subclass sets `classes` and defines `rooms`."""

    @abstractmethod
    def rooms(self, split: Split) -> Sequence[Room]:
        """The rooms of "train" or "val": a list, or for more than memory holds, what `cached_rooms` returns."""

    def sampling_weights(self, rooms: Sequence[Room], sizes: np.ndarray) -> np.ndarray:
        """How often training draws from each of its rooms, which hold `sizes` points."""
        return sizes

    def coverage(self, scored: int) -> str:
        """A sentence for the report, on what the scored rooms stand for."""
        return f"Scored {scored} rooms."

    def export(self, room: Room, predicted: np.ndarray, folder: Path) -> None:
        """Writes what a benchmark wants of a tested room.

        `predicted` [N] holds the classes in the source's order, and -1 for an isolated point.
        """


class ShapeDataset(LabelledData):
    """A data set of single objects. A subclass sets `classes` and defines `shapes`.

    With `parts`, which maps each category to its range of classes, points are labelled. Without, the classes are
    the categories.
    """

    parts: dict[str, range] | None = None

    @abstractmethod
    def shapes(self, split: Split) -> Sequence[Cloud]:
        """The shapes of "train" or "val", each from `make_shape`: a list, or what `cached_shapes` returns."""

    def coverage(self, scored: int) -> str:
        """A sentence for the report, on what the scored shapes stand for."""
        return f"Scored {scored} shapes."


def official_coverage(scored: int, official: int, what: str, verb: str = "Scored") -> str:
    """The report's sentence on how much of an official split was scored."""
    sentence = f"{verb} {scored} of the {official} official {what}."
    return sentence if scored == official else f"{sentence} This is not comparable with published scores."
