"""A scene of any size, indexed so that a crop reads only the points near it."""

from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from math import inf
from pathlib import Path
from typing import IO, Any

import numpy as np

from sparsefuse.data.cells import CellIndex, choose_cell_size, join_ranges, sort_by_cell
from sparsefuse.data.cloud import IGNORE, Cloud, concatenate, make_cloud
from sparsefuse.data.records import POINTS_FILE, describe_records, open_records, write_records
from sparsefuse.errors import InputError
from sparsefuse.ops.dispatch import cdiv

MAX_ROOM_EXTENT = 1000.0  # metres. Up to this, float32 coordinates are finer than a tenth of a millimetre.
MAX_EXTENT = 1e6
CHUNK_POINTS = 1 << 20  # that are sorted or read at once


class Room(Cloud):
    """A scene: a cloud that is sorted by cell, in memory or mapped from a `folder`.

    `coord` counts from the scene's lowest corner, and `extent` [3] is its size. `index` is each point's row in
    its source.
    """

    name: str
    records: np.ndarray  # structured [N], which the attributes are views of
    cells: CellIndex
    extent: np.ndarray
    folder: Path | None

    def __init__(
        self, name: str, records: np.ndarray, cells: CellIndex, extent: np.ndarray, folder: Path | None = None
    ) -> None:
        super().__init__(**Cloud.from_records(records).attributes)
        vars(self).update(name=name, records=records, cells=cells, extent=extent, folder=folder)

    @classmethod
    def from_arrays(
        cls, name: str, coord: Any, color: Any, label: Any, normal: Any = None,
        fields: Mapping[str, Any] | None = None, limit: float = MAX_ROOM_EXTENT,
    ) -> "Room":  # fmt: skip
        """A room in memory, from the arguments of `make_cloud`. Stray points aside, it may be `limit` metres long."""
        label = IGNORE if label is None else label
        cloud = make_room_cloud(f"room {name}", coord, color, label, normal, fields, limit=limit)
        dtype, cells, extent = _write_sorted(file := BytesIO(), f"room {name}", [cloud])
        return cls(name, np.frombuffer(file.getvalue(), dtype), cells, extent)

    @staticmethod
    def write(
        folder: Path, source: str, chunks: Iterable[Cloud], max_cell_size: float = inf, keep_float64: bool = False
    ) -> None:
        """Stores a scene for `open`, with only one chunk in memory at a time. `source` names it in errors."""
        with (folder / POINTS_FILE).open("w+b") as file:
            dtype, cells, extent = _write_sorted(file, source, chunks, max_cell_size, keep_float64)
        cells.runs.tofile(folder / "cells.bin")
        describe_records(folder, dtype, cell_size=cells.cell_size, extent=extent.tolist())

    @classmethod
    def open(cls, name: str, folder: Path) -> "Room":
        records, facts = open_records(folder)
        runs = np.asarray(np.memmap(str(folder / "cells.bin"), np.int64, "r")).reshape(3, -1)
        extent = np.array(facts["extent"], records["coord"].dtype)
        return cls(name, records, CellIndex(facts["cell_size"], runs), extent, folder)

    def take(self, rows: Any) -> Cloud:
        is_numbers = isinstance(rows, np.ndarray) and rows.dtype.kind == "i"  # for which `take` is far faster
        return Cloud.from_records(self.records.take(rows) if is_numbers else self.records[rows])

    def chunks(self) -> Iterator[Cloud]:
        """All points, a part at a time."""
        for start in range(0, len(self), CHUNK_POINTS):
            room = self.remapped() if len(self) > CHUNK_POINTS else self
            yield room.take(slice(start, start + CHUNK_POINTS))

    def crop(self, runs: np.ndarray) -> "Room":
        """Those runs of the cell index, given in rising order, as a room in memory with the same corner and extent."""
        keys, starts, counts = self.cells.runs[:, runs]
        order = starts.argsort()  # the records keep their order, so each chunk of the file is read once
        new_starts = np.empty_like(starts)
        new_starts[order] = counts[order].cumsum() - counts[order]
        records, end = np.empty(counts.sum(), self.records.dtype), 0
        for chosen in np.split(order, np.flatnonzero(np.diff(starts[order] // CHUNK_POINTS)) + 1):
            rows = join_ranges(starts[chosen], counts[chosen])
            self.remapped().records.take(rows, out=records[end : (end := end + len(rows))], mode="clip")
        return Room(
            self.name, records, CellIndex(self.cells.cell_size, np.stack([keys, new_starts, counts])), self.extent
        )

    def thinned(self, max_points: int) -> Cloud:
        """Every so many points, in memory."""
        step = cdiv(len(self), max_points)
        return concatenate([chunk.take(np.arange(0, len(chunk), step)) for chunk in self.chunks()])

    def remapped(self) -> "Room":
        """Pages that were read stay resident as long as their map does, so a pass over a large room maps it anew."""
        return Room.open(self.name, self.folder) if self.folder else self

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's worker process maps the file again, and is not sent a copy of it."""
        if self.folder:
            return Room.open, (self.name, self.folder)
        return Room, (self.name, self.records, self.cells, self.extent)


def make_room_cloud(source: str, *arrays: Any, limit: float = MAX_ROOM_EXTENT) -> Cloud:
    """`make_cloud`, which also refuses a cloud that is longer than `limit` even without its outermost points."""
    cloud = make_cloud(source, *arrays)
    if len(cloud) and cloud.coord.max() - cloud.coord.min() > limit:
        length = np.ptp(np.percentile(cloud.coord, [2, 98], axis=0, method="nearest"), axis=0).max()
        if length > limit:
            raise InputError(f"{source} is over {length:.0f} long, past {limit:.0f}: is it not in metres?")
    return cloud


def _write_sorted(
    file: IO[bytes], source: str, chunks: Iterable[Cloud], max_cell_size: float = inf, keep_float64: bool = False
) -> tuple[np.dtype, CellIndex, np.ndarray]:
    """Writes the points as they come. Once their corner is known, rewrites them in place, sorted chunk by chunk."""
    low, high, count = np.full(3, inf), np.full(3, -inf), 0

    def numbered() -> Iterator[tuple[str, Cloud]]:
        for chunk in filter(len, chunks):
            yield source, Cloud(**{"index": np.arange(count, count + len(chunk)), **chunk.attributes})

    for records in write_records(file, numbered()):
        low = np.minimum(low, [column.min() for column in records["coord"].T])
        high = np.maximum(high, [column.max() for column in records["coord"].T])
        count, unsorted_type = count + len(records), records.dtype
    if count == 0:
        raise InputError(f"{source} has no points")
    extent = high - low
    if not extent.max() <= MAX_EXTENT:
        raise InputError(
            f"{source} is {extent.max():.3g} m long, past {MAX_EXTENT:.0g}: it has a stray point, or is not in metres"
        )

    is_compact = extent.max() <= MAX_ROOM_EXTENT and not keep_float64
    cell_size, all_runs = None, []
    for start in range(0, count, CHUNK_POINTS):
        records = np.empty(min(CHUNK_POINTS, count - start), unsorted_type)
        file.seek(start * records.itemsize)
        file.readinto(records.view(np.uint8).data)  # type: ignore[attr-defined]
        for axis in range(3):
            records["coord"][:, axis] -= low[axis]
        if is_compact:
            records = Cloud.from_records(records).to_records(coord="<f4")
        cell_size = cell_size or min(max_cell_size, choose_cell_size(records["coord"]))
        order, runs = sort_by_cell(records["coord"], cell_size)
        file.seek(start * records.itemsize)
        file.write(records.take(order).view(np.uint8).data)
        all_runs.append(runs + np.array([[0], [start], [0]]))
    file.truncate()
    assert cell_size is not None
    return records.dtype, CellIndex.from_runs(cell_size, np.hstack(all_runs)), extent.astype(records["coord"].dtype)
