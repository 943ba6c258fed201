"""A table of columns as a series of scans, each read as it would be in the whole table.

A column's type, whether it is a colour and that colour's depth depend on all of its rows. So a first pass reduces the
table to a few rows that decide those questions in the same way.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from sparsefuse.io.columns import NORMAL_TEST_ROWS, Header
from sparsefuse.io.scan import Scan

Columns = Sequence[np.ndarray]


def scan_chunks(read_blocks: Callable[[], Iterator[Columns]], header_of: Callable[[Columns], Header]) -> Iterator[Scan]:
    """`read_blocks()` starts a pass over the rows, and `header_of(columns)` names the columns of a whole table."""
    blocks = (block for block in read_blocks() if len(block[0]))
    first_blocks = list(islice(blocks, 2))
    if len(first_blocks) < 2:
        yield from (header_of(block).scan(block) for block in first_blocks)
        return
    summary = _summary(chain(first_blocks, blocks))
    del first_blocks
    header = header_of(summary)
    color = header.scan(summary).stored_rgb
    color_peak = None if color is None else float(np.nan_to_num(color).max())
    for block in read_blocks():
        typed = [
            column.astype(whole.dtype, copy=False) if whole.dtype.kind in "fiu" else column
            for column, whole in zip(block, summary, strict=True)
        ]
        yield header.scan(typed, color_peak)


def save_blocks(path: Path, blocks: Iterable[Columns]) -> None:
    """The file appears only once all blocks are in it."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for block in blocks:
            np.save(file, len(block))
            for column in block:
                np.save(file, column)
    partial.replace(path)


def load_blocks(path: Path) -> Iterator[Columns]:
    with path.open("rb") as file:
        while file.peek(1):
            yield [np.load(file) for _ in range(np.load(file))]


def _summary(blocks: Iterable[Columns]) -> Columns:
    """The table's first rows, and then each block's extremes."""
    first_rows, extremes, count = [], [], 0
    for block in blocks:
        if count < NORMAL_TEST_ROWS:
            first_rows.append([column[:NORMAL_TEST_ROWS].copy() for column in block])
        extremes.append([_extremes(column) for column in block])
        count += len(block[0])
    parts = first_rows + extremes if count > NORMAL_TEST_ROWS else first_rows
    return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]


def _extremes(column: np.ndarray) -> np.ndarray:
    """Three of its values: the lowest, the highest, and one that is not a whole number if there is any."""
    if column.ndim > 1 or column.dtype.kind not in "fiu":
        return column[[0, 0, 0]]
    return np.array([np.fmin.reduce(column), np.fmax.reduce(column), column[(column != column.round()).argmax()]])
