"""What a format's module declares about itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsefuse.io.scan import Scan

FieldLookup = Callable[[str], np.ndarray | None]  # a chunk's field by name, or None if it has none
# The fields to set on a run of a file's rows. Those of the file that they would replace get their `original_names`.
NewFields = Callable[[slice, FieldLookup], Mapping[str, np.ndarray]]


class Chunking(NamedTuple):
    """How a file is read piece by piece."""

    points: int = 1 << 20  # in a chunk, roughly
    wanted: Sequence[str] | None = None  # `color`, `normal` and fields. A format may leave out all others.
    spool: Path | None = None  # where a format may keep what it has decoded, for later passes over the same file


class Stated(NamedTuple):
    """What a file's header says, before any point is read."""

    points: int
    bounds: np.ndarray  # float64 [2, 3], in the file's units. Some programs leave them stale.
    max_class: int  # the highest code that its `classification` can hold


class Format(NamedTuple):
    """Each module here has one as `FORMAT`. Only `read` is required.

    `read_chunks` yields the scan that `read` gives, in pieces. `annotate(source, target, suffix, chunking, new_fields)`
    copies a file to another of this format in pieces, with more fields. A format that has both streams in `predict`.
    `sample_surface(path, count, seed)` draws points from a mesh's faces. `is_other_content(path)` tells a file of
    another kind that has the same suffix, such as a note or an index.
    """

    read: Callable[[Path], Scan]
    write: Callable[[Path, Scan, str], None] | None = None
    read_chunks: Callable[[Path, Chunking], Iterator[Scan]] | None = None
    annotate: Callable[[Path, Path, str, Chunking, NewFields], None] | None = None
    sample_surface: Callable[[Path, int, int], Scan] | None = None
    stated: Callable[[Path], Stated] | None = None
    is_other_content: Callable[[Path], bool] | None = None
