"""A user's own data set: folders `train` and `val` of labelled scans."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import Interval

from sparsefuse import io
from sparsefuse.data.cache import RoomSource, cache_root, cached_rooms
from sparsefuse.data.cloud import IGNORE, MAX_CLASSES, Cloud
from sparsefuse.data.coordinates import frame_of, parse_unit
from sparsefuse.data.datasets.base import RoomDataset, Split
from sparsefuse.data.datasets.folders import entries_by_name
from sparsefuse.data.features import Inputs
from sparsefuse.data.from_scan import scan_to_cloud, wanted_fields
from sparsefuse.data.room import CHUNK_POINTS, Room
from sparsefuse.errors import InputError
from sparsefuse.io.asprs import NOISE
from sparsefuse.io.format import Chunking
from sparsefuse.io.scan import as_numbers, match
from sparsefuse.io.scratch import scratch_folder
from sparsefuse.registry import register
from sparsefuse.validation import validated

LabelValue = Annotated[int, Interval(gt=-(2**31), lt=2**31)]


_MAX_LISTED = 40


class _UnknownValueError(Exception):
    """A file has a label that the config does not name."""


@register("dataset")
class LabelledScans(RoomDataset):
    """`classes` maps each name to a value of the field `label`, or to several that it merges. `ignore` lists the rest.

    A prediction holds a class's first value. `unit` serves files that state none. Points that are withheld, or classed
    as noise that is not among `classes`, are left out.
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
        self._inputs, self._noise_codes = Inputs(), NOISE.difference(*self._values)
        parse_unit(unit)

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
        try:
            return cached_rooms(sources, self.cache / "scans", (self.label, self._labels, self.unit, self._inputs))
        except _UnknownValueError:
            raise self._unknown_values([inside[name] for name in ("train", "val") if name in inside]) from None

    def coverage(self, scored: int) -> str:
        return f"Scored {scored} scan{'s' * (scored != 1)}."

    def _read(self, file: Path) -> Iterator[Cloud]:
        inputs = self._inputs._replace(optional=(*self._inputs.optional, "color"))  # which the pictures show
        for cloud, values in self._labelled_chunks(file, inputs):
            distinct, inverse = np.unique(values, return_inverse=True)
            if any(map(self._is_unknown, distinct.tolist())):
                raise _UnknownValueError
            cloud["label"] = np.array([self._labels.get(value, IGNORE) for value in distinct.tolist()], np.int16)[
                inverse
            ]
            yield cloud

    def _labelled_chunks(self, file: Path, inputs: Inputs) -> Iterator[tuple[Cloud, np.ndarray]]:
        source, frame = f"'{file}'", None
        with scratch_folder(self.cache / "scans") as scratch:
            for scan in io.read_chunks(
                file, Chunking(CHUNK_POINTS, [self.label, *wanted_fields(inputs)], scratch / "spool")
            ):
                if (values := scan.get(self.label)) is None:
                    names = ", ".join(next(io.read_chunks(file)).fields) or "none"
                    raise InputError(f"{source} has no field '{self.label}' (data.label), only: {names}")
                frame = frame or frame_of(scan, source, self.unit)
                cloud = scan_to_cloud(scan, source, inputs, frame, self._noise_codes)
                yield cloud, as_numbers(values)[cloud.attributes.pop("index")]

    def _is_unknown(self, value: float) -> bool:
        return value == value and value not in self._labels  # NaN is ignored

    def _unknown_values(self, folders: Sequence[Path]) -> InputError:
        """Names those of every file at once, so that the config need only be mended once."""
        points, first_file = Counter[float](), dict[float, Path]()
        for file, _ in io.find(folders):
            for _, values in self._labelled_chunks(file, Inputs()):
                for value, count in zip(
                    *(part.tolist() for part in np.unique(values, return_counts=True)), strict=True
                ):
                    if self._is_unknown(value):
                        points[value] += count
                        first_file.setdefault(value, file)
        unknown = sorted(points, key=lambda value: (isinstance(value, str), value))
        listed = [
            f"{value} ({points[value]:,} points, first in '{first_file[value].name}')"
            for value in unknown[:_MAX_LISTED]
        ]
        more = f", and {len(unknown) - _MAX_LISTED:,} more" if len(unknown) > _MAX_LISTED else ""
        return InputError(
            f"'{self.root}' has '{self.label}' values in neither data.classes nor data.ignore: "
            f"{', '.join(listed)}{more}"
        )
