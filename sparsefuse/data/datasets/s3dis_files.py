"""Reads one S3DIS room as it is downloaded."""

import logging
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from sparsefuse.data.cloud import Cloud, check_points
from sparsefuse.data.room import make_room_cloud
from sparsefuse.errors import InputError

CLASSES = (
    "ceiling", "floor", "wall", "beam", "column", "window", "door",
    "table", "chair", "sofa", "bookcase", "board", "clutter",
)  # fmt: skip
_LABELS = {name: label for label, name in enumerate(CLASSES)} | {"stairs": CLASSES.index("clutter")}
_OBJECT = re.compile(r"([a-z]+)_(\d+)( ?\(\d+\)| (- )?copy.*)?")
_COLUMNS = ("x", "y", "z", "r", "g", "b")
_WHOLE_ROW = "V48"  # six float64 values as one item, which can be compared
_SEPARATORS = bytes.maketrans(b'\t;|"', b"    ")
_log = logging.getLogger(__name__)


def read_annotations(room: Path, *files: Path) -> Cloud:
    """The download's layout: one `class_number.txt` of `x y z r g b` rows for each object."""
    objects = defaultdict(list)
    for file in files:
        stem = file.stem.lower()
        if stem.startswith("copy_room") or stem.replace("_", "") == file.parents[1].name.lower().replace("_", ""):
            continue  # the whole room again, without labels
        match = _OBJECT.fullmatch(stem)
        kind = match[1] if match else stem
        if kind not in _LABELS:
            raise InputError(f"'{file}' names the class '{kind}', which is not one of: {', '.join(_LABELS)}")
        objects[kind, match[2] if match else ""].append(_read_text(file))
    if not objects:
        raise InputError(f"room '{room}' has no object files in its Annotations folder")
    tables = [_join_copies(copies) for copies in objects.values()]
    labels = np.repeat([_LABELS[kind] for kind, _ in objects], [len(table) for table in tables])
    table = np.concatenate(tables)
    return make_room_cloud(f"room '{room}'", table[:, :3], table[:, 3:], labels)


def _join_copies(copies: list[np.ndarray]) -> np.ndarray:
    """One object from files such as `wall_3.txt` and `wall_3 (1).txt`: the longest, and rows that only others have."""
    table, *others = sorted(copies, key=len, reverse=True)
    for other in others:
        rows, known = (np.ascontiguousarray(copy).view(_WHOLE_ROW)[:, 0] for copy in (other, table))
        table = np.concatenate([table, other[~np.isin(rows, known)]])
    return table


def _read_text(file: Path) -> np.ndarray:
    """One object's rows, float64 [N, 6]."""
    import pyarrow  # only parsing needs it, and it is slow to load
    from pyarrow import csv

    try:
        table = csv.read_csv(
            file,
            csv.ReadOptions(column_names=_COLUMNS, use_threads=False),
            csv.ParseOptions(delimiter=" "),
            csv.ConvertOptions(column_types=dict.fromkeys(_COLUMNS, pyarrow.float64()), null_values=[]),
        )
        rows = np.stack([column.to_numpy() for column in table.columns]).T
    except pyarrow.ArrowInvalid:
        rows = _read_untidy_text(file)
    if len(rows) == 0:
        raise InputError(f"'{file}' is empty: unpack it again, or remove it")
    check_points(rows[:, :3], rows[:, 3:], f"'{file}'")
    return rows


def _read_untidy_text(file: Path) -> np.ndarray:
    """Line by line, for other separators, title lines and the download's damaged rows."""
    rows, dropped = [], []
    for number, line in enumerate(file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        fields = line.translate(_SEPARATORS).split()
        # Six fields leave commas as decimal marks; otherwise they separate.
        fields = [field.strip(b",").replace(b",", b".") for field in fields]
        fields = fields if len(fields) == 6 else line.translate(_SEPARATORS).replace(b",", b" ").split()
        try:
            x, y, z, r, g, b = map(float, fields)
            rows.append((x, y, z, r, g, b))
        except ValueError:
            if fields:
                dropped.append(number)
    if dropped and (not rows or len(dropped) > max(5, len(rows) // 100)):
        raise InputError(f"'{file}' is not rows of `x y z r g b`: {len(dropped)} differ, from line {dropped[0]}")
    for number in dropped:
        _log.warning("Dropped line %d of %s: it is not `x y z r g b`", number, file)
    return np.array(rows, np.float64).reshape(-1, 6)
