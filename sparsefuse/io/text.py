"""Text scans: XYZ, PTS, CSV, TXT. The top of the file shows its dialect, and Arrow parses the rest."""

import csv
import re
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.csv

from sparsefuse.errors import InputError
from sparsefuse.io.columns import from_unnamed
from sparsefuse.io.scan import Scan, check_count

_NUMBER = re.compile(r"[+-]?((\d+[.,]\d+|\d+\.?|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)|#?n/?a|null", re.IGNORECASE)
_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL"]
_SEPARATORS = (";", "|", "\t", " ", ",")
_HEADER = re.compile(r"^//\w|\b(lat|latitude|lon|longitude|id|x|y)\b", re.IGNORECASE)
_HEAD = 200  # lines in which the points must start
_PADDING = re.compile(r"(?<= ) +|^ +| +$", re.MULTILINE)
_EDGES = re.compile(r"^ +| +$", re.MULTILINE)
_IDLE = re.compile(r'^(?:[ \t,;|"]+|(?:#(?!N/A|[A-Z/0]+[!?])|//).*)$', re.MULTILINE)  # empty rows, and comments


class _Dialect(NamedTuple):
    separator: str
    first: int  # the line of the first point
    is_number: list[bool]  # for each column
    decimal: str


def read(path: Path) -> Scan:
    text = path.read_text(encoding="utf-8-sig", errors="replace").rstrip("\x1a")
    if "\0" in text[:4096]:
        raise InputError("it is not UTF-8 text: save it as UTF-8")
    head = text[: 1 << 20].split("\n", _HEAD)[:_HEAD]
    dialect = _dialect(head)
    if dialect is None:
        lines = [line for line in head if line.strip() not in ("", "0")]
        if text.strip() and len(lines) <= 1 and all(_names(line) for line in lines):  # a header or a count alone
            return Scan(np.empty((0, 3)))
        raise InputError(f"none of its first {_HEAD} lines is a row of numbers, with at least x, y and z")
    preamble = [line.strip() for line in head[: dialect.first]]
    counts = [int(count) for line in preamble if (count := line.strip(',;|"\t ')).isdecimal()][-1:]
    columns = _parse(text[sum(map(len, head[: dialect.first])) + dialect.first :], dialect, counts)
    if counts and len(columns[0]) < sum(counts):
        check_count(len(columns[0]), sum(counts))
    used = len(columns)
    while used > 3 and columns[used - 1].dtype.kind == "f" and np.isnan(columns[used - 1]).all():
        used -= 1  # what follows a last separator is no column, unless the header names it
    for line in reversed(preamble):
        if (names := _names(line)) and used - 1 <= len(names) <= len(columns):
            names = [name or f"column_{n}" for n, name in enumerate(names + [""] * (len(names) < used), 1)]
            if len(set(names)) < len(names):
                raise InputError(f"its header names a column twice: {', '.join(names)}")
            return Scan.from_columns(dict(zip(names, columns, strict=False)))
        if names and not line.startswith("#"):  # a comment may just mention x, y and z
            raise InputError(f"its header names {len(names)} columns, but its rows have {used}")
    columns = columns[:used]
    above = next(filter(None, reversed(preamble)), "")
    cells = _cells(above, dialect.separator)
    # With spaces between them, as many words as there are columns may just be a title.
    if len(cells) == len(columns) and all(cells) and (dialect.separator != " " or _HEADER.search(above)):
        return Scan.from_columns(dict(zip(cells, columns, strict=True)))  # which says what the header lacks
    return from_unnamed(columns, path.suffix.lower() == ".pts")


def write(path: Path, scan: Scan, suffix: str) -> None:
    """CSV and TSV have a plain header. The others have CloudCompare's, and PTS a count line too."""
    color = scan.own_rgb()
    columns = dict(zip("XYZ", scan.xyz.T, strict=True)) | (
        {} if color is None else dict(zip("RGB", color.T, strict=True))
    )
    columns |= scan.flat_fields()
    separator = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("//" if separator == " " else "")
        csv.writer(file, delimiter=separator, lineterminator="\n").writerow(columns)
        file.write(f"{len(scan)}\n" if suffix == ".pts" else "")
    with path.open("ab") as stream:
        table = pyarrow.table({name: np.ascontiguousarray(values) for name, values in columns.items()})
        pyarrow.csv.write_csv(table, stream, pyarrow.csv.WriteOptions(include_header=False, delimiter=separator))


def _cells(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])]


def _dialect(head: list[str]) -> _Dialect | None:
    """From the first line that is mostly numbers, and as wide as most of those after it."""
    rows = [(number, line) for number, line in enumerate(head) if line.strip() and not _IDLE.fullmatch(line)]
    for (place, (number, line)), separator in product(enumerate(rows), _SEPARATORS):
        cells = _cells(line, separator)
        is_number = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
        later = [_cells(other, separator) for _, other in islice(rows, place, place + 20)]
        if sum(is_number) >= 3 and 2 * sum(len(other) == len(cells) for other in later) >= len(later):
            has_commas = any("," in cell and _NUMBER.fullmatch(cell) for other in later for cell in other)
            alike = [other for other in later if len(other) == len(cells)]
            is_number = [
                2 * sum(not cell or bool(_NUMBER.fullmatch(cell)) for cell in column) > len(alike)
                for column in zip(*alike, strict=True)
            ]
            if skipped := [n for n, other in rows[:place] if _is_row(_cells(other, separator))]:
                raise InputError(
                    f"line {skipped[0] + 1} is not {len(cells)} columns of numbers, like the rows below it"
                )
            return _Dialect(separator, number, is_number, "," if has_commas else ".")
    return None


def _is_row(cells: list[str]) -> bool:
    """Whether a line is a point, perhaps with one damaged cell, and not a title."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    return len(cells) >= 3 and len(cells) - len(numbers) <= any("." in cell for cell in numbers)


def _names(line: str) -> list[str] | None:
    """The column names, if this line is a header and not a title."""
    for separator in _SEPARATORS:
        names = _cells(line.lstrip("/#% ").rstrip(",;|\t "), separator)
        with suppress(InputError):
            Scan.from_columns(dict.fromkeys(names, np.empty(0)))
            return names
    return None


def _parse(body: str, dialect: _Dialect, counts: list[int]) -> list[np.ndarray]:
    """The columns. Count lines between the scans of a PTS are added to `counts`."""
    try:
        return _columns(body, dialect, counts, strict=True)
    except (pyarrow.ArrowInvalid, InputError):  # tidying costs several times what parsing does
        body = _PADDING.sub("", body.replace("\t", " ")) if dialect.separator == " " else _EDGES.sub("", body)
        return _columns(_IDLE.sub("", body), dialect, counts, strict=False)


def _columns(body: str, dialect: _Dialect, counts: list[int], strict: bool) -> list[np.ndarray]:
    names, odd = [str(number) for number in range(len(dialect.is_number))], []

    def skip(row: Any) -> str:
        if strict or not (counts and row.text.strip().isdecimal()):
            odd.append(row.text)
            return "error"
        counts.append(int(row.text))
        return "skip"

    texts = {name: pyarrow.string() for name, is_number in zip(names, dialect.is_number, strict=True) if not is_number}
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.py_buffer((body + "\n").encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=strict),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, invalid_row_handler=None if strict else skip),
            pyarrow.csv.ConvertOptions(
                column_types=texts, null_values=_NULLS, true_values=[], false_values=[], decimal_point=dialect.decimal
            ),
        )
    except pyarrow.ArrowInvalid:
        if odd:
            raise InputError(
                f"it is cut off or damaged: the row '{odd[0][:60]}' lacks its {len(names)} columns"
            ) from None
        raise
    columns = [column.cast("float64") if pyarrow.types.is_null(column.type) else column for column in table.columns]
    for number, column in enumerate(table.columns):
        if dialect.is_number[number] and pyarrow.types.is_string(column.type) and (strict or number < 3):
            stray = next((cell for cell in column.to_pylist() if not _NUMBER.fullmatch(cell.strip())), "")
            raise InputError(f"its column {number + 1} holds '{stray[:60]}', which is not a number")
    if strict and any(column.null_count for column in columns[:3]):
        raise InputError("it has empty cells")
    arrays = [column.to_numpy() for column in columns]
    return [array.astype(str) if array.dtype == object else array for array in arrays]
