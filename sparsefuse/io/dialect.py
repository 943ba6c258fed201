"""Telling from the top of a text scan how its rows are written, and what its columns are."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.columns import Header, infer_header
from sparsefuse.io.scan import Scan

NUMBER = re.compile(r"[+-]?((\d+[.,]\d+|\d+\.?|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)|#?n/?a|null", re.IGNORECASE)
BLANK_OR_COMMENT = re.compile(r'^(?:[ \t,;|"]+|(?:#(?!N/A|[A-Z/0]+[!?])|//).*)$', re.MULTILINE)
END_OF_FILE = "\x1a"  # old Windows programs write it
_SEPARATORS = (";", "|", "\t", " ", ",")
_HEADER_WORD = re.compile(r"^//\w|\b(lat|latitude|lon|longitude|id|x|y)\b", re.IGNORECASE)
_MAX_PREAMBLE = 200  # lines in which the points must start


class NoPointsError(InputError):
    """The text is something other than a scan."""


class Dialect(NamedTuple):
    separator: str
    decimal: str
    is_number: list[bool]  # for each column
    preamble: list[str]  # the lines ahead of the first point

    @property
    def field_columns(self) -> list[int]:
        """Those that the preamble names as something other than coordinates and colour."""
        names = next(filter(None, map(_column_names, reversed(self.preamble))), [])
        if not names:
            return []
        fields = Scan.from_columns(dict.fromkeys(names, np.empty(0))).fields
        return [
            n for n, name in enumerate(names[: len(self.is_number)]) if {name, name.removeprefix("scalar_")} & {*fields}
        ]

    @property
    def stated_count(self) -> int | None:
        """The number of points, if a line of the preamble holds only that."""
        cells = (line.strip().strip(',;|"\t ') for line in reversed(self.preamble))
        return next((int(cell) for cell in cells if cell.isdecimal()), None)


def open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")


def read_dialect(path: Path) -> Dialect | None:
    """None for a file with no points: one that holds only a header or a count."""
    with open_text(path) as file:
        top = file.read(1 << 20).rstrip(END_OF_FILE)
    if "\0" in top[:4096]:
        raise InputError("it is not UTF-8 text: save it as UTF-8")
    lines = top.split("\n", _MAX_PREAMBLE)[:_MAX_PREAMBLE]
    if dialect := _dialect_of(lines):
        return dialect
    filled = [line for line in top.split("\n") if line.strip() not in ("", "0")]
    if top.strip() and len(filled) <= 1 and all(map(_column_names, filled)):
        return None
    raise NoPointsError(f"none of its first {_MAX_PREAMBLE} lines is a row of numbers, with at least x, y and z")


def find_header(dialect: Dialect, is_pts: bool, columns: Sequence[np.ndarray]) -> Header:
    """The names in the preamble, or else those that the values suggest."""
    preamble, width = [line.strip() for line in dialect.preamble], len(columns)
    while width > 3 and columns[width - 1].dtype.kind == "f" and np.isnan(columns[width - 1]).all():
        width -= 1  # what follows a last separator is no column, unless the header names it
    for line in reversed(preamble):
        names = _column_names(line)
        if names and width - 1 <= len(names) <= len(columns):
            if len(names) < width:
                names.append("")
            names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
            if len(set(names)) < len(names):
                raise InputError(f"its header names a column twice: {', '.join(names)}")
            return Header(names)
        if names and not line.startswith("#"):  # a comment may just mention x, y and z
            raise InputError(f"its header names {len(names)} columns, but its rows have {width}")
    last_line = next(filter(None, reversed(preamble)), "")
    cells = _cells(last_line, dialect.separator)
    # With spaces between them, as many words as there are columns may just be a title.
    if len(cells) == width and all(cells) and (dialect.separator != " " or _HEADER_WORD.search(last_line)):
        return Header(cells)  # it lacks x, y or z, and reading the scan will say so
    return infer_header(columns[:width], is_pts)


def is_other_content(path: Path) -> bool:
    """Whether a text file is a note or a table of something else. A scan that is only damaged is not."""
    if path.suffix.lower() in (".xyz", ".pts"):
        return False
    try:
        dialect = read_dialect(path)
    except (InputError, OSError) as error:
        return isinstance(error, NoPointsError)
    if dialect is None:
        return path.stat().st_size == 0
    if any(map(_column_names, dialect.preamble)):
        return False
    try:
        columns = [np.zeros(1)] * len(dialect.is_number)
        find_header(dialect, False, columns).scan(columns)
    except InputError:  # its header names other things than x, y and z
        return True
    return not all(dialect.is_number[:3])


def _cells(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])]


def _dialect_of(lines: list[str]) -> Dialect | None:
    """From the first line that is mostly numbers, and as wide as most of those after it."""
    rows = [(n, line) for n, line in enumerate(lines) if line.strip() and not BLANK_OR_COMMENT.fullmatch(line)]
    for (position, (line_number, line)), separator in product(enumerate(rows), _SEPARATORS):
        cells = _cells(line, separator)
        following = [_cells(other, separator) for _, other in islice(rows, position, position + 20)]
        same_width = [other for other in following if len(other) == len(cells)]
        if sum(bool(NUMBER.fullmatch(cell)) for cell in cells) < 3 or 2 * len(same_width) < len(following):
            continue
        if damaged := [n for n, other in rows[:position] if _is_point(_cells(other, separator))]:
            raise InputError(f"line {damaged[0] + 1} is not {len(cells)} columns of numbers, like the rows below it")
        has_decimal_comma = any("," in cell and NUMBER.fullmatch(cell) for other in following for cell in other)
        is_number = [
            2 * sum(not cell or bool(NUMBER.fullmatch(cell)) for cell in column) > len(same_width)
            for column in zip(*same_width, strict=True)
        ]
        return Dialect(separator, "," if has_decimal_comma else ".", is_number, lines[:line_number])
    return None


def _is_point(cells: list[str]) -> bool:
    """Whether a line is a point, perhaps with one damaged cell, and not a title."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    allowed_damage = 1 if any("." in cell for cell in numbers) else 0
    return len(cells) >= 3 and len(cells) - len(numbers) <= allowed_damage


def _column_names(line: str) -> list[str] | None:
    """None unless the line is a header that names x, y and z."""
    for separator in _SEPARATORS:
        names = _cells(line.lstrip("/#% ").rstrip(",;|\t "), separator)
        with suppress(InputError):
            Scan.from_columns(dict.fromkeys(names, np.empty(0)))
            return names
    return None
