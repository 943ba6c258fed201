"""A user's own data set: folders `train` and `val` of labelled scans."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
from annotated_types import Interval

from sparsefuse import io
from sparsefuse.data.cache import RoomSource, cache_root, cached_rooms
from sparsefuse.data.cloud import IGNORE, MAX_CLASSES, Cloud
from sparsefuse.data.datasets.base import RoomDataset, Split
from sparsefuse.data.datasets.folders import entries_by_name
from sparsefuse.data.features import Inputs
from sparsefuse.data.from_scan import scan_to_cloud
from sparsefuse.data.room import CHUNK_POINTS, Room
from sparsefuse.errors import InputError
from sparsefuse.io.format import Chunking
from sparsefuse.io.scan import match
from sparsefuse.registry import register
from sparsefuse.validation import validated

LabelValue = Annotated[int, Interval(gt=-(2**31), lt=2**31)]


@register("dataset")
class LabelledScans(RoomDataset):
    """`classes` maps each name to a value of the field `label`, or to several that it merges. `ignore` lists the rest.

    A prediction holds a class's first value. `unit` serves files that state none.
    """

    @validated
    def __init__(
        self,
        root: str | Path,
        classes: Mapping[str, LabelValue | Sequence[LabelValue]],
        label: str = "classification",
        ignore: Sequence[LabelValue] = (),
        unit: str | None = None,
        cache: str | Path | None = None,
    ) -> None:
        if not 1 < len(classes) <= MAX_CLASSES or not all(values != [] for values in classes.values()):
            raise InputError(f"data.classes must map 2 to {MAX_CLASSES} names to values, such as dict(ground=2, ...)")
        self.root, self.label, self.unit, self.cache = Path(root).expanduser(), label, unit, cache_root(cache)
        self.classes = list(classes)
        self._values = [list(values) if isinstance(values, Sequence) else [values] for values in classes.values()]
        self._labels: dict[int, int] = {}
        for number, values in [*enumerate(self._values), (IGNORE, list(ignore))]:
            if twice := [value for value in values if self._labels.setdefault(value, number) != number]:
                raise InputError(f"the value {twice[0]} is in two places among data.classes and data.ignore")
        self.ignore_value = ignore[0] if ignore else min(0, *self._labels) - 1
        self._inputs = Inputs()

    @property
    def label_values(self) -> list[int]:
        return [values[0] for values in self._values]

    def select_inputs(self, inputs: Inputs) -> None:
        if match(self.label, inputs.fields):
            raise InputError(f"'{self.label}' is the label, so it cannot also be one of the model's inputs")
        self._inputs = inputs

    def rooms(self, split: Split) -> Sequence[Room]:
        if split not in (inside := entries_by_name(self.root)):
            raise InputError(
                f"'{self.root}' has no folder '{split}': put labelled scans into train/ and val/ there, "
                "or pass --cfg-options data.root=FOLDER"
            )
        sources = (RoomSource(short.as_posix(), (file,), self._read) for file, short in io.find([inside[split]]))
        return cached_rooms(sources, self.cache / "scans", (self.label, self._labels, self.unit, self._inputs))

    def coverage(self, scored: int) -> str:
        return f"Scored {scored} scan{'s' * (scored != 1)}."

    def _read(self, file: Path) -> Iterator[Cloud]:
        source, unknown_values = f"'{file}'", Counter[float]()
        inputs = self._inputs._replace(optional=(*self._inputs.optional, "color"))  # which the pictures show
        with TemporaryDirectory(prefix=".", dir=self.cache / "scans") as scratch:
            chunking = Chunking(CHUNK_POINTS, [self.label, *inputs.fields], Path(scratch, "spool"))
            for scan in io.read_chunks(file, chunking):
                if (values := scan.get(self.label)) is None:
                    names = ", ".join(next(io.read_chunks(file)).fields) or "none"
                    raise InputError(f"{source} has no field '{self.label}' (data.label), only: {names}")
                cloud = scan_to_cloud(scan, source, inputs, self.unit)
                cloud["label"] = self._class_numbers(values[cloud.attributes.pop("index")], unknown_values)
                yield cloud
        if unknown_values:
            listed = ", ".join(f"{value} ({count:,} points)" for value, count in sorted(unknown_values.items())[:10])
            raise InputError(f"{source} has '{self.label}' values in neither data.classes nor data.ignore: {listed}")

    def _class_numbers(self, values: np.ndarray, unknown_values: Counter) -> np.ndarray:
        """The class of each value, with NaN ignored. Values that the config does not name are tallied."""
        distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        for value, count in zip(distinct.tolist(), counts.tolist(), strict=True):
            if value == value and value not in self._labels:
                unknown_values[value] += count
        return np.array([self._labels.get(value, IGNORE) for value in distinct.tolist()], np.int16)[inverse]
