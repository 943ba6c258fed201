"""Clouds end to end in a file of fixed-size records."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from sparsefuse.data.cloud import Cloud
from sparsefuse.errors import InputError

POINTS_FILE = "points.bin"


def write_records(file: IO[bytes], clouds: Iterable[tuple[str, Cloud]], **types: str) -> Iterator[np.ndarray]:
    """Appends each cloud, which comes with its source's name, and yields its records."""
    first: tuple[str, np.dtype] | None = None
    for source, cloud in clouds:
        records = Cloud(**dict(sorted(cloud.attributes.items()))).to_records(**types)
        first = first or (source, records.dtype)
        if records.dtype != first[1]:
            names, other_names = (", ".join(dtype.names or ()) for dtype in (records.dtype, first[1]))
            raise InputError(f"{source} has {names}, but {first[0]} has {other_names}: their attributes must match")
        file.write(records.view(np.uint8).data)
        yield records


def describe_records(folder: Path, dtype: np.dtype, **facts: Any) -> None:
    """Stores what `open_records` needs beside the folder's points, and any other plain `facts`."""
    fields = [(name, dtype[name].base.str, dtype[name].shape) for name in dtype.names or ()]
    (folder / "about.json").write_text(json.dumps({"fields": fields, **facts}), encoding="utf-8")


def open_records(folder: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """The folder's points, memory-mapped, and its facts. The map is closed when the last view of it goes."""
    facts = json.loads((folder / "about.json").read_bytes())
    dtype = np.dtype([(name, kind, tuple(shape)) for name, kind, shape in facts.pop("fields")])
    return np.asarray(np.memmap(str(folder / POINTS_FILE), dtype, "r")), facts
