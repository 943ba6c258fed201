"""Text scans: XYZ, PTS, CSV, TXT. Arrow parses them, a block of lines at a time."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv

from sparsefuse.errors import InputError
from sparsefuse.io.chunks import Columns, load_blocks, save_blocks, scan_chunks
from sparsefuse.io.dialect import BLANK_OR_COMMENT, END_OF_FILE, NUMBER, Dialect, find_header, open_text, read_dialect
from sparsefuse.io.format import Chunking, Format, NewFields
from sparsefuse.io.scan import Scan, check_count

_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL"]
_PADDING = re.compile(r"(?<= ) +|^ +| +$", re.MULTILINE)
_EDGE_SPACES = re.compile(r"^ +| +$", re.MULTILINE)
_CHARACTERS_PER_POINT = 16  # fewer than most rows have, so that a block holds no more points than were asked for


class _TextColumnError(Exception):
    """The column with this number starts with numbers, and turns out to hold text."""


def read(path: Path) -> Scan:
    if (dialect := read_dialect(path)) is None:
        return Scan(np.empty((0, 3)))
    blocks: list[Columns] = _parse(path, dialect, Chunking().points, list)
    columns = [np.concatenate(pieces) for pieces in zip(*blocks, strict=True)]
    del blocks
    return find_header(dialect, _is_pts(path), columns).scan(columns)


def read_chunks(path: Path, chunking: Chunking) -> Iterator[Scan]:
    """The text is parsed once, into the spool."""
    if (dialect := read_dialect(path)) is None:
        return
    with TemporaryDirectory(prefix="sparsefuse-") as scratch:
        spool = chunking.spool or Path(scratch, "columns")
        if not spool.exists():
            _parse(path, dialect, chunking.points, partial(save_blocks, spool))
        yield from scan_chunks(partial(load_blocks, spool), partial(find_header, dialect, _is_pts(path)))


def write(path: Path, scan: Scan, suffix: str) -> None:
    _write_chunks(path, [scan], len(scan), suffix)


def annotate(source: Path, target: Path, suffix: str, chunking: Chunking, new_fields: NewFields) -> None:
    def annotated() -> Iterator[Scan]:
        start = 0
        for scan in read_chunks(source, chunking):
            yield scan.with_fields(new_fields(slice(start, start + len(scan)), scan.get))
            start += len(scan)

    count = sum(map(len, read_chunks(source, chunking))) if suffix == ".pts" else None
    _write_chunks(target, annotated(), count, suffix)


def _is_pts(path: Path) -> bool:
    return path.suffix.lower() == ".pts"


def _write_chunks(path: Path, scans: Iterable[Scan], count: int | None, suffix: str) -> None:
    """CSV and TSV have a plain header. The others have CloudCompare's, and PTS a line with the `count` too."""
    separator = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    with path.open("wb") as file:
        for number, scan in enumerate(scans):
            columns = dict(zip("XYZ", scan.xyz.T, strict=True))
            if (color := scan.own_rgb()) is not None:
                columns |= dict(zip("RGB", color.T, strict=True))
            columns |= scan.flat_fields()
            if number == 0:
                header = StringIO()
                header.write("//" if separator == " " else "")
                csv.writer(header, delimiter=separator, lineterminator="\n").writerow(columns)
                header.write(f"{count}\n" if suffix == ".pts" else "")
                file.write(header.getvalue().encode())
            table = pyarrow.table({name: np.ascontiguousarray(values) for name, values in columns.items()})
            pyarrow.csv.write_csv(table, file, options)


def _parse[Result](path: Path, dialect: Dialect, points: int, consume: Callable[[Iterator[Columns]], Result]) -> Result:
    """`consume(blocks)`. It starts again if a column turns out to be text, so its earlier cells keep their form."""
    is_number = list(dialect.is_number)
    while True:
        try:
            return consume(_blocks(path, dialect._replace(is_number=is_number), points))
        except _TextColumnError as error:
            is_number[error.args[0]] = False


def _blocks(path: Path, dialect: Dialect, points: int) -> Iterator[Columns]:
    stated_counts = [] if dialect.stated_count is None else [dialect.stated_count]
    found = 0
    with open_text(path) as file:
        for _ in dialect.preamble:
            file.readline()
        while text := file.read(points * _CHARACTERS_PER_POINT):
            text = (text + file.readline()).rstrip(END_OF_FILE)
            try:
                block = _columns(text, dialect, stated_counts, strict=True)
            except (pyarrow.ArrowInvalid, InputError):  # tidying costs several times what parsing does
                spaces = _PADDING if dialect.separator == " " else _EDGE_SPACES
                text = spaces.sub("", text.replace("\t", " ") if dialect.separator == " " else text)
                block = _columns(BLANK_OR_COMMENT.sub("", text), dialect, stated_counts, strict=False)
            if len(block[0]):
                found += len(block[0])
                yield block
    if found < sum(stated_counts):
        check_count(found, sum(stated_counts))


def _columns(text: str, dialect: Dialect, stated_counts: list[int], strict: bool) -> Columns:
    """Unless `strict`, the count lines between the scans of a PTS are skipped, and added to `stated_counts`."""
    names = [str(number) for number in range(len(dialect.is_number))]
    bad_rows = []

    def on_short_row(row: Any) -> str:
        if stated_counts and row.text.strip().isdecimal():
            stated_counts.append(int(row.text))
            return "skip"
        bad_rows.append(row.text)
        return "error"

    texts = {name: pyarrow.string() for name, is_number in zip(names, dialect.is_number, strict=True) if not is_number}
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.py_buffer((text + "\n").encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=strict),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, invalid_row_handler=None if strict else on_short_row),
            pyarrow.csv.ConvertOptions(
                column_types=texts, null_values=_NULLS, true_values=[], false_values=[], decimal_point=dialect.decimal
            ),
        )
    except pyarrow.ArrowInvalid:
        if bad_rows:
            row = bad_rows[0][:60]
            raise InputError(f"it is cut off or damaged: the row '{row}' lacks its {len(names)} columns") from None
        raise
    for number, column in enumerate(table.columns):
        if dialect.is_number[number] and pyarrow.types.is_string(column.type):
            if number >= 3 and not strict:
                raise _TextColumnError(number)
            word = next((cell for cell in column.to_pylist() if not NUMBER.fullmatch(cell.strip())), "")
            raise InputError(f"its column {number + 1} holds '{word[:60]}', which is not a number")
    if strict and any(column.null_count for column in table.columns[:3]):
        raise InputError("it has empty cells")
    arrays = [(c.cast("float64") if pyarrow.types.is_null(c.type) else c).to_numpy() for c in table.columns]
    return [array.astype(str) if array.dtype == object else array for array in arrays]


FORMAT = Format(read, write, read_chunks, annotate)
