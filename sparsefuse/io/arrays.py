"""NumPy files: a table [N, k], a structured array, or an archive of named arrays."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.chunks import Columns, scan_chunks
from sparsefuse.io.columns import Header, infer_header
from sparsefuse.io.format import Chunking, Format
from sparsefuse.io.scan import Scan, distinct_names

_TRIPLES = {
    ("x", "y", "z"): ("xyz", "coord", "coords", "points", "pos"),
    ("red", "green", "blue"): ("rgb", "color", "colors", "colour"),
    ("nx", "ny", "nz"): ("normal", "normals"),
}


def read(path: Path) -> Scan:
    stored = np.load(path, mmap_mode="r")  # pickles are refused
    if isinstance(stored, np.ndarray):
        return from_array(np.array(stored))
    with stored:
        arrays = dict(stored)
    if len(arrays) == 1:
        return from_array(*arrays.values())
    columns: dict[str, np.ndarray] = {}
    for name, values in arrays.items():
        names = next((names for names, aliases in _TRIPLES.items() if name.lower() in aliases), None)
        columns.update(zip(names, values.T, strict=True) if names and values.shape[1:] == (3,) else {name: values})
    return Scan.from_columns(columns)


def read_chunks(path: Path, chunking: Chunking) -> Iterator[Scan]:
    """An archive comes in one piece."""
    if not isinstance(array := np.load(path, mmap_mode="r"), np.ndarray):
        array.close()
        yield read(path)
        return
    _columns(array)  # refuses any other shape before its length is asked for

    def blocks() -> Iterator[Columns]:
        for start in range(0, len(array), chunking.points):  # mapped anew each time, so that its pages do not pile up
            yield _columns(np.array(np.load(path, mmap_mode="r")[start : start + chunking.points]))

    yield from scan_chunks(blocks, partial(_header, array.dtype))


def from_array(array: np.ndarray) -> Scan:
    columns = _columns(array)
    return _header(array.dtype, columns).scan(columns)


def _columns(array: np.ndarray) -> Columns:
    if array.dtype.names:
        return [array[name] for name in array.dtype.names]
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not 0 < array.shape[1] <= 1000:
        raise InputError(f"it must hold numbers with a row for each point, not {array.dtype} {list(array.shape)}")
    return list(array.T)


def _header(dtype: np.dtype, columns: Columns) -> Header:
    return Header(dtype.names) if dtype.names else infer_header(columns)


def write(path: Path, scan: Scan, suffix: str) -> None:
    color = scan.own_rgb()
    with path.open("wb") as file:
        if suffix == ".npz":
            names = distinct_names(scan.fields, ("xyz", "rgb", "file", "allow_pickle"))  # two are `savez`'s own
            arrays = {"xyz": scan.xyz} | ({} if color is None else {"rgb": color})
            arrays |= dict(zip(names, scan.fields.values(), strict=True))
            np.savez(file, **arrays)  # type: ignore[arg-type]
            return
        columns = dict(zip("xyz", scan.xyz.T, strict=True))
        columns |= {} if color is None else dict(zip(("red", "green", "blue"), color.T, strict=True))
        columns |= dict(zip(distinct_names(scan.fields, columns), scan.fields.values(), strict=True))
        dtype = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
        np.save(file, np.rec.fromarrays(list(columns.values()), dtype).view(dtype, np.ndarray))


FORMAT = Format(read, write, read_chunks)
