"""Reading text scans: XYZ, PTS, CSV, TXT. Arrow parses them, a block of lines at a time."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv

from sparsefuse.errors import InputError
from sparsefuse.io.chunks import Columns, load_blocks, save_blocks, scan_chunks
from sparsefuse.io.dialect import (
    BLANK_OR_COMMENT,
    END_OF_FILE,
    NUMBER,
    Dialect,
    find_header,
    is_other_content,
    open_text,
    read_dialect,
)
from sparsefuse.io.files import companions
from sparsefuse.io.format import Chunking, Format, NewFields
from sparsefuse.io.scan import Scan, check_count
from sparsefuse.io.scratch import scratch_folder
from sparsefuse.io.text_writer import write_chunks

_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL"]
_PADDING = re.compile(r"(?<= ) +|^ +| +$", re.MULTILINE)
_EDGE_SPACES = re.compile(r"^ +| +$", re.MULTILINE)
_LOSSY_ID = re.compile(r" *(0\d+|\d{19,}) *")
_CHARACTERS_PER_POINT = 16  # fewer than most rows have, so that a block holds no more points than were asked for


class _TextColumnError(Exception):
    """The column with this number starts with numbers, and turns out to hold text."""


def read(path: Path) -> Scan:
    if (dialect := read_dialect(path)) is None:
        return Scan(np.empty((0, 3)))
    blocks: list[Columns] = _parse(path, dialect, Chunking().points, list)
    columns = [np.concatenate(pieces) for pieces in zip(*blocks, strict=True)]
    del blocks
    (scan,) = _with_companion_fields(path, iter([find_header(dialect, _is_pts(path), columns).scan(columns)]))
    return scan


def read_chunks(path: Path, chunking: Chunking) -> Iterator[Scan]:
    """The text is parsed once, into the spool."""
    if (dialect := read_dialect(path)) is None:
        return
    with scratch_folder() as scratch:
        spool = chunking.spool or scratch / "columns"
        if not spool.exists():
            _parse(path, dialect, chunking.points, partial(save_blocks, spool))
        scans = scan_chunks(partial(load_blocks, spool), partial(find_header, dialect, _is_pts(path)))
        yield from _with_companion_fields(path, scans)


def _with_companion_fields(path: Path, scans: Iterator[Scan]) -> Iterator[Scan]:
    """Adds the columns of the table beside a PTS, if there is one."""
    if not (found := [file for file in companions(path) if file.exists()]):
        yield from scans
        return
    table, start = pyarrow.csv.read_csv(found[0]), 0
    for scan in scans:
        rows, start = table.slice(start, len(scan)), start + len(scan)
        if start <= len(table):
            yield scan.with_fields(dict(zip(rows.column_names, _to_arrays(rows), strict=True)))
    if start != len(table):
        raise InputError(f"it has {start:,} points, but '{found[0].name}' has fields for {len(table):,}")


def write(path: Path, scan: Scan, suffix: str) -> None:
    write_chunks(path, [scan], len(scan), suffix)


def annotate(source: Path, target: Path, suffix: str, chunking: Chunking, new_fields: NewFields) -> None:
    def annotated() -> Iterator[Scan]:
        start = 0
        for scan in read_chunks(source, chunking):
            yield scan.annotated(new_fields(slice(start, start + len(scan)), scan.get))
            start += len(scan)

    count = sum(map(len, read_chunks(source, chunking))) if suffix == ".pts" else None
    write_chunks(target, annotated(), count, suffix)


def _is_pts(path: Path) -> bool:
    return path.suffix.lower() == ".pts"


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
    data = _arrow_buffer((text + "\n").encode())
    try:
        table = pyarrow.csv.read_csv(
            data,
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
            if (number >= 3 or number in dialect.field_columns) and not strict:
                raise _TextColumnError(number)
            word = next((cell for cell in column.to_pylist() if not NUMBER.fullmatch(cell.strip())), "")
            raise InputError(f"its column {number + 1} holds '{word[:60]}', which is not a number")
    if strict and any(column.null_count for column in table.columns[:3]):
        raise InputError("it has empty cells")
    if (lossy := _lossy_column(table, data, dialect)) is not None:
        raise _TextColumnError(lossy)
    return _to_arrays(table)


def _to_arrays(table: Any) -> Columns:
    arrays = [(c.cast("float64") if pyarrow.types.is_null(c.type) else c).to_numpy() for c in table.columns]
    return [array.astype(str) if array.dtype == object else array for array in arrays]


def _arrow_buffer(data: bytes) -> Any:
    """A copy that Arrow owns. A thread of its own may let go of it last, which aborts Python if that is exiting."""
    buffer = pyarrow.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return buffer


def _lossy_column(table: Any, data: Any, dialect: Dialect) -> int | None:
    """A named column of ids that would not survive as numbers: `007`, or one of 20 digits."""
    numbers = [number for number in dialect.field_columns if dialect.is_number[number]]
    is_integer = {number: pyarrow.types.is_integer(table[number].type) for number in numbers}
    suspects = [n for n in numbers if not is_integer[n] and (abs(_to_arrays(table.select([n]))[0]) > 2**63).any()]
    if any(is_integer.values()):
        text = np.frombuffer(data, np.uint8)
        zeros = np.flatnonzero(text[:-1] == ord("0"))
        starts_cell = np.isin(text[zeros - 1], list(f'\n "{dialect.separator}'.encode()))
        if (starts_cell & (text[zeros + 1] - ord("0") < 10)).any():
            suspects += [number for number in numbers if is_integer[number]]
    if suspects:
        names = [str(number) for number in suspects]
        cells = pyarrow.csv.read_csv(
            data,
            pyarrow.csv.ReadOptions(column_names=table.column_names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string()), include_columns=names),
        )
        for number, column in zip(suspects, cells.columns, strict=True):
            if any(map(_LOSSY_ID.fullmatch, column.unique().to_pylist())):
                return number
    return None


FORMAT = Format(read, write, read_chunks, annotate, is_other_content=is_other_content)
