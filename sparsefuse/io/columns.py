"""Tables of numbers: reading and writing them, and telling what their columns are when they have no names."""

import warnings
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.scan import Scan, check_count

NORMAL_TEST_ROWS = 1000  # that decide whether three columns are normals
_MAX_LABEL = 64  # a column that stays under this, beside three that do not, is a label and no colour


class Header(NamedTuple):
    """What a table's columns are."""

    names: Sequence[str]  # of its first columns. Any after them are dropped.
    metadata: Mapping[str, Any] = {}  # other arguments of its `Scan`, such as the unit

    def scan(self, columns: Sequence[np.ndarray], color_peak: float | None = None) -> Scan:
        return Scan.from_columns(dict(zip(self.names, columns, strict=False)), color_peak=color_peak, **self.metadata)


def read_rows(file: IO[bytes] | Sequence[bytes], count: int, width: int) -> np.ndarray:
    """The next `count` lines of numbers, float64 [count, width]. A declared float32 would round UTM to half a metre."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about blank lines
        rows = np.loadtxt(file, max_rows=count, ndmin=2) if count else np.empty((0, width))
    check_count(len(rows), count)
    if rows.shape[1] != width:
        raise InputError(f"its header names {width} columns, but its rows have {rows.shape[1]}")
    return rows


def write_rows(file: IO[bytes], columns: Sequence[np.ndarray], separator: str = " ") -> None:
    """Each number is written with the fewest digits that read back as it."""
    import pyarrow.csv  # binary files, which are the usual ones, need not wait for it to load

    table = pyarrow.table([np.ascontiguousarray(column) for column in columns], list(map(str, range(len(columns)))))
    pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False, delimiter=separator))


def infer_header(columns: Sequence[np.ndarray], is_pts: bool = False) -> Header:
    """x y z, and then whatever the values show the other columns to be. The rest are `column_4` and so on."""
    if len(columns) < 3:
        raise InputError(f"it has {len(columns)} columns, too few for x, y and z")
    names = ["x", "y", "z", *(f"column_{n}" for n in range(4, len(columns) + 1))]
    triples = {start: columns[start : start + 3] for start in range(3, len(columns) - 2)}
    normal_start = next((start for start, triple in triples.items() if _are_unit_vectors(triple)), None)
    if normal_start is not None:
        names[normal_start : normal_start + 3] = "nx", "ny", "nz"
        triples = {start: triple for start, triple in triples.items() if abs(start - normal_start) >= 3}
    color_starts = [start for start, triple in triples.items() if all(map(_is_color_channel, triple))]
    if is_pts and len(columns) in (4, 7, 10) and normal_start != 3:
        names[3] = "intensity"
        color_starts = [start for start in color_starts if start == 4]
    elif len(color_starts) > 1:
        bright = [start for start in color_starts if all(c.max(initial=0) >= _MAX_LABEL for c in triples[start])]
        if len(bright) != 1:
            choices = " or ".join(str(start + 1) for start in color_starts)
            return Header(names, {"doubt": f"its colour could start at column {choices}: name the columns"})
        color_starts = bright
    for start in color_starts:
        names[start : start + 3] = "red", "green", "blue"
    return Header(names)


def _is_color_channel(column: np.ndarray) -> bool:
    return column.dtype.kind in "fiu" and bool(((column >= 0) & (column <= 255) & (column == column.round())).all())


def _are_unit_vectors(columns: Sequence[np.ndarray]) -> bool:
    if len(columns[0]) == 0 or any(column.dtype.kind not in "fi" for column in columns):
        return False
    lengths = np.linalg.norm([column[:NORMAL_TEST_ROWS] for column in columns], axis=0)
    return bool(np.mean(abs(lengths - 1) < 0.01) > 0.9)
