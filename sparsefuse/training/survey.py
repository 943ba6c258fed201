"""What is counted and measured in the training data before the first step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from sparsefuse.data import Blocks, Room
from sparsefuse.data.room import point_spacing
from sparsefuse.errors import InputError, unknown

_PATCH = 20_000  # points of a room that are measured


@dataclass(frozen=True)
class Survey:
    counts: np.ndarray  # int64 [classes], in the training data
    held_out: np.ndarray | None = None  # the same in the held-out data
    scales: dict[str, list[float]] = field(default_factory=dict)  # the mean and spread of each input field
    spacing: float | None = None  # between the points that the network sees, in metres

    def table(self, classes: Sequence[str], weights: Sequence[float] | None) -> Table:
        columns: dict[str, Any] = {"train": self.counts, "val": self.held_out, "weight": weights}
        columns = {name: values for name, values in columns.items() if values is not None}
        table = Table("class")
        for heading in columns:
            table.add_column(heading, justify="right")
        for name, *values in zip(classes, *columns.values(), strict=True):
            table.add_row(
                Text(name), *(f"{value:.2f}" if isinstance(value, float) else f"{value:,}" for value in values)
            )
        return table


def survey_rooms(train: Sequence[Room], val: Sequence[Room], classes: Sequence[str], blocks: Blocks) -> Survey:
    counts = [
        sum(np.bincount(room.points["label"] + 1, minlength=len(classes) + 1)[1:] for room in rooms)
        for rooms in (train, val)
    ]
    for name, own in zip(("training", "held-out"), counts, strict=True):
        if not np.any(own):
            raise InputError(f"no point of the {name} data has a label that is not ignored")
    scales = {}
    for name in blocks.fields:
        values = np.concatenate([room.points["fields"][name][:: 1 + len(room) // _PATCH] for room in train])
        values = values[np.isfinite(values)].astype(np.float64)
        scales[name] = [float(values.mean()), float(values.std()) or 1.0] if len(values) else [0.0, 1.0]
    rng = np.random.default_rng(0)
    spacings = [point_spacing(blocks.sample(blocks.random(room, rng)).coord) for room in train[:: 1 + len(train) // 8]]
    spacings = [spacing for spacing in spacings if spacing == spacing]
    return Survey(np.array(counts[0]), np.array(counts[1]), scales, float(np.median(spacings)) if spacings else None)


def class_weights(wanted: Any, classes: Sequence[str], counts: np.ndarray) -> list[float] | None:
    """`loss.weights` as a list. `balanced` is one over the root of a class's count, scaled to a mean of one a point."""
    if wanted == "balanced":
        weights = np.maximum(counts, counts.sum() * 1e-4) ** -0.5
        return (weights * counts.sum() / (weights @ counts)).tolist()
    if isinstance(wanted, Mapping):
        if strays := set(wanted) - set(classes):
            raise unknown("class in loss.weights", strays.pop(), classes)
        wanted = [wanted.get(name, 1) for name in classes]
    if wanted is not None and not (
        isinstance(wanted, list)
        and len(wanted) == len(classes)
        and all(isinstance(w, int | float) and w >= 0 for w in wanted)
    ):
        raise InputError(f"loss.weights must be 'balanced', a dict by class or {len(classes)} numbers, not {wanted!r}")
    return wanted and [float(weight) for weight in wanted]
