"""A user's own data set: folders `train` and `val` of labelled scans."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sparsefuse import io
from sparsefuse.data.base import Split, entries
from sparsefuse.data.cache import RoomSource, cache_root, cached_rooms
from sparsefuse.data.preprocessing import Preprocessing
from sparsefuse.data.room import Room, RoomDataset
from sparsefuse.data.sample import IGNORE
from sparsefuse.data.scan_inputs import MAX_SCAN_EXTENT, scan_inputs
from sparsefuse.errors import InputError
from sparsefuse.io.scan import match
from sparsefuse.registry import register

MAX_CLASSES = 4096


@register("dataset")
class LabelledScans(RoomDataset):
    """`classes` maps each name to a value of the field `label`, or to several that it merges. `ignore` lists the rest.

    A prediction holds a class's first value. `unit` serves files that state none.
    """

    def __init__(
        self,
        root: str | Path,
        classes: Mapping[str, int | Sequence[int]],
        label: str = "classification",
        ignore: Sequence[int] = (),
        unit: str | None = None,
        cache: str | Path | None = None,
    ) -> None:
        if not isinstance(classes, Mapping) or not 1 < len(classes) <= MAX_CLASSES:
            raise InputError(f"data.classes must map 2 to {MAX_CLASSES} names to values, such as dict(ground=2, ...)")
        self.root, self.label, self.unit, self.cache = Path(str(root)).expanduser(), label, unit, cache_root(cache)
        self.classes = [str(name) for name in classes]
        self._values = [list(values) if isinstance(values, Sequence) else [values] for values in classes.values()]
        self._labels: dict[int, int] = {}
        for number, values in [*enumerate(self._values), (IGNORE, list(ignore))]:
            if not (values or number == IGNORE) or not all(
                type(value) is int and abs(value) < 2**31 for value in values
            ):
                raise InputError(f"data.classes and data.ignore take whole numbers, not {values}")
            if twice := [value for value in values if self._labels.setdefault(value, number) != number]:
                raise InputError(f"the value {twice[0]} is in two places among data.classes and data.ignore")
        self.ignore_value = ignore[0] if ignore else min(0, *self._labels) - 1
        self._needs: list[str] = []
        self._fields: list[str] = []

    @property
    def label_values(self) -> list[int]:
        return [values[0] for values in self._values]

    def serve(self, preprocess: Preprocessing) -> None:
        self._needs, self._fields = preprocess.needs, preprocess.fields
        if match(self.label, self._fields):
            raise InputError(f"'{self.label}' is the label, so it cannot also be in preprocess.fields")

    def rooms(self, split: Split) -> list[Room]:
        if split not in (inside := entries(self.root)):
            raise InputError(
                f"'{self.root}' has no folder '{split}': put labelled scans into train/ and val/ there, "
                "or pass --cfg-options data.root=FOLDER"
            )
        sources = [RoomSource(short.as_posix(), (file,), self._read) for file, short in io.find([inside[split]])]
        settings = self.label, self._labels, self.unit, self._needs, self._fields
        return cached_rooms(sources, self.cache / "scans", settings)

    def coverage(self, scored: int) -> str:
        return f"Scored {scored} scan{'s' * (scored != 1)}."

    def _read(self, name: str, files: tuple[Path, ...]) -> Room:
        scan, source = io.read(files[0]), f"'{files[0]}'"
        if not scan.find(self.label):
            raise InputError(
                f"{source} has no field '{self.label}' (data.label), only: {', '.join(scan.fields) or 'none'}"
            )
        inputs = scan_inputs(scan, source, self._needs, self._fields, self.unit)
        if len(inputs.rows) == 0:
            raise InputError(f"{source} has no points")
        values, places, counts = np.unique(
            scan.values(self.label)[inputs.rows], return_inverse=True, return_counts=True
        )
        labels = [IGNORE if value != value else self._labels.get(value) for value in values.tolist()]
        if strays := [f"{v} ({n:,} points)" for v, n, own in zip(values, counts, labels, strict=True) if own is None]:
            raise InputError(
                f"{source} has '{self.label}' values in neither data.classes nor data.ignore: {', '.join(strays[:10])}"
            )
        label = np.array(labels, np.int16)[places]
        return Room.from_arrays(name, inputs.coord, inputs.color, label, inputs.normal, inputs.fields, MAX_SCAN_EXTENT)
