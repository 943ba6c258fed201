"""NumPy files: a table [N, k], a structured array, or an archive of named arrays."""

from pathlib import Path

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.columns import from_unnamed
from sparsefuse.io.scan import Scan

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


def from_array(array: np.ndarray) -> Scan:
    if array.dtype.names:
        return Scan.from_columns({name: array[name] for name in array.dtype.names})
    if array.ndim != 2 or array.dtype.kind not in "fiu" or array.shape[1] > 1000:
        raise InputError(f"it must hold numbers with a row for each point, not {array.dtype} {list(array.shape)}")
    return from_unnamed(list(array.T))


def write(path: Path, scan: Scan, suffix: str) -> None:
    color = scan.own_rgb()
    with path.open("wb") as file:
        if suffix == ".npz":
            arrays = {"xyz": scan.xyz, **({} if color is None else {"rgb": color}), **scan.fields}
            np.savez(file, **arrays)  # type: ignore[arg-type]
            return
        columns = dict(zip("xyz", scan.xyz.T, strict=True))
        columns |= {} if color is None else dict(zip(("red", "green", "blue"), color.T, strict=True))
        columns |= scan.fields
        dtype = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
        np.save(file, np.rec.fromarrays(list(columns.values()), dtype).view(dtype, np.ndarray))
