"""Tables of numbers: reading them, and telling what their columns are when they have no names."""

import warnings
from collections.abc import Sequence
from typing import IO

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.scan import Scan, check_count

_LABELS = 64  # a column that stays under this, beside three that do not, is no colour


def read_rows(file: IO[bytes] | Sequence[bytes], count: int, width: int) -> np.ndarray:
    """The next `count` lines of numbers, float64 [count, width]. A declared float32 would round UTM to half a metre."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about blank lines
        rows = np.loadtxt(file, max_rows=count, ndmin=2) if count else np.empty((0, width))
    check_count(len(rows), count)
    if rows.shape[1] != width:
        raise InputError(f"its header names {width} columns, but its rows have {rows.shape[1]}")
    return rows


def from_unnamed(columns: Sequence[np.ndarray], is_pts: bool = False) -> Scan:
    """x y z, and then whatever the values show the other columns to be. The rest are `column_4` and so on."""
    if len(columns) < 3:
        raise InputError(f"it has {len(columns)} columns, too few for x, y and z")
    names, doubt = ["x", "y", "z", *(f"column_{n}" for n in range(4, len(columns) + 1))], ""
    triples = {start: columns[start : start + 3] for start in range(3, len(columns) - 2)}
    for start in [start for start, triple in triples.items() if _is_unit(triple)][:1]:
        names[start : start + 3] = "nx", "ny", "nz"
        triples = {other: triple for other, triple in triples.items() if abs(other - start) >= 3}
    starts = [start for start, triple in triples.items() if all(map(_is_channel, triple))]
    if is_pts and len(columns) in (4, 7, 10) and names[3] != "nx":
        names[3], starts = "intensity", [start for start in starts if start == 4]
    elif len(starts) > 1:
        peaks = {start: min(column.max(initial=0) for column in triples[start]) for start in starts}
        if len(bright := [start for start in starts if peaks[start] >= _LABELS]) != 1:
            doubt = (
                f"its colour could start at column {' or '.join(str(start + 1) for start in starts)}: name the columns"
            )
        starts = [] if doubt else bright
    for start in starts:
        names[start : start + 3] = "red", "green", "blue"
    return Scan.from_columns(dict(zip(names, columns, strict=True)), doubt=doubt)


def _is_channel(column: np.ndarray) -> bool:
    return column.dtype.kind in "fiu" and bool(((column >= 0) & (column <= 255) & (column == column.round())).all())


def _is_unit(columns: Sequence[np.ndarray]) -> bool:
    if len(columns[0]) == 0 or any(column.dtype.kind not in "fi" for column in columns):
        return False
    return bool(np.mean(abs(np.linalg.norm([column[:1000] for column in columns], axis=0) - 1) < 0.01) > 0.9)
