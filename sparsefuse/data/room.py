"""A scene of any size, indexed so that a crop reads only the points near it."""

from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from sparsefuse.data.cells import CellIndex, join_ranges, one_in_each_cube
from sparsefuse.data.cloud import IGNORE, Cloud, concatenate, make_cloud, take_rows
from sparsefuse.data.field_scales import FieldScale
from sparsefuse.data.layout import MAX_ROOM_EXTENT, Layout, bounds_of, write_sorted
from sparsefuse.data.records import POINTS_FILE, describe_records, open_records
from sparsefuse.data.set_aside import set_aside_isolated
from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.windows import point_hashes
from sparsefuse.ops.dispatch import cdiv

CHUNK_POINTS = 1 << 20  # that are sorted or read at once


class Room(Cloud):
    """A scene: a cloud that is sorted by cell, in memory or mapped from a `folder`.

    `coord` counts from the lowest corner of all points, and `index` is each point's row in its source. The rows in
    `isolated` are in no window, and count for neither the `bounds` [2, 3] nor their size, `extent` [3].
    """

    name: str
    records: np.ndarray  # structured [N], which the attributes are views of
    cells: CellIndex
    bounds: np.ndarray
    scales: dict[str, FieldScale]
    folder: Path | None

    def __init__(self, name: str, records: np.ndarray, layout: Layout, folder: Path | None = None) -> None:
        super().__init__(**Cloud.from_records(records).attributes)
        vars(self).update(name=name, records=records, folder=folder, **layout._asdict())

    @classmethod
    def from_arrays(
        cls, name: str, coord: Any, color: Any, label: Any, normal: Any = None,
        fields: Mapping[str, Any] | None = None, limit: float = MAX_ROOM_EXTENT,
    ) -> "Room":  # fmt: skip
        """A room in memory, from the arguments of `make_cloud`. Stray points aside, it may be `limit` metres long."""
        label = IGNORE if label is None else label
        cloud = make_room_cloud(f"room {name}", coord, color, label, normal, fields, limit=limit)
        dtype, layout, spacing, _ = write_sorted(file := BytesIO(), f"room {name}", [cloud], CHUNK_POINTS)
        records = np.frombuffer(file.getvalue(), dtype)
        return cls(name, records, set_aside_isolated(cls(name, records, layout), spacing, CHUNK_POINTS))

    @staticmethod
    def write(
        folder: Path,
        source: str,
        chunks: Iterable[Cloud],
        max_cell_size: float = inf,
        keep_float64: bool = False,
        span: np.ndarray | None = None,
    ) -> None:
        """Stores a scene for `open`, with only one chunk in memory at a time. `source` names it in errors.

        If the points are part of a larger scene, the bounds take in `span` [2, 2], its lowest and highest x and y.
        """
        with (folder / POINTS_FILE).open("w+b") as file:
            dtype, layout, spacing, corner = write_sorted(
                file, source, chunks, CHUNK_POINTS, max_cell_size, keep_float64, span
            )
        _describe(folder, dtype, layout)
        layout = set_aside_isolated(Room.open(source, folder), spacing, CHUNK_POINTS)
        if span is not None:
            layout.bounds[:, :2] = bounds_of(np.r_[layout.bounds[:, :2], span - corner[:2]])
        _describe(folder, dtype, layout)

    @classmethod
    def open(cls, name: str, folder: Path) -> "Room":
        records, facts = open_records(folder)
        runs = np.asarray(np.memmap(str(folder / "cells.bin"), np.int64, "r")).reshape(3, -1)
        bounds = np.array(facts["bounds"], records["coord"].dtype)
        scales = {field: FieldScale(*scale) for field, scale in facts["scales"].items()}
        return cls(name, records, Layout(CellIndex(facts["cell_size"], runs), bounds, scales), folder)

    @property
    def extent(self) -> np.ndarray:
        return self.bounds[1] - self.bounds[0]

    @property
    def isolated(self) -> np.ndarray:
        return self.cells.unlisted(len(self))

    def take(self, rows: Any) -> Cloud:
        return Cloud.from_records(take_rows(self.records, rows))

    def chunks(self) -> Iterator[Cloud]:
        """All points, a part at a time."""
        for start in range(0, len(self), CHUNK_POINTS):
            room = self.remapped() if len(self) > CHUNK_POINTS else self
            yield room.take(slice(start, start + CHUNK_POINTS))

    def crop(self, runs: np.ndarray) -> "Room":
        """Those runs of the cell index, given in rising order, as a room in memory with the same bounds and scales."""
        keys, starts, counts = self.cells.runs[:, runs]
        order = starts.argsort()  # the records keep their order, so each chunk of the file is read once
        new_starts = np.empty_like(starts)
        new_starts[order] = counts[order].cumsum() - counts[order]
        records, end = np.empty(counts.sum(), self.records.dtype), 0
        for chosen in np.split(order, np.flatnonzero(np.diff(starts[order] // CHUNK_POINTS)) + 1):
            rows = join_ranges(starts[chosen], counts[chosen])
            self.remapped().records.take(rows, out=records[end : (end := end + len(rows))], mode="clip")
        cells = CellIndex(self.cells.cell_size, np.stack([keys, new_starts, counts]))
        return Room(self.name, records, Layout(cells, self.bounds, self.scales))

    def crop_by_cubes(self, runs: np.ndarray, side: float) -> "Room":
        """Like `crop`, with about one point from each cube of that side. Only a piece of the others is in memory."""
        records, counts = [], []
        for piece in self.cells.pieces(runs, CHUNK_POINTS // 4):
            part = self.crop(runs[piece])
            rows = join_ranges(*part.cells.runs[1:])
            hashes = point_hashes(part.coord, rows, self.bounds[0], seed=1)
            kept = np.sort(one_in_each_cube(part.coord, rows, hashes, self.bounds[0], side))
            records.append(part.records.take(rows[kept]))
            counts.append(np.diff(kept.searchsorted(part.cells.counts.cumsum()), prepend=0))
        sizes = np.concatenate(counts)
        cells = CellIndex(self.cells.cell_size, np.stack([self.cells.runs[0, runs], sizes.cumsum() - sizes, sizes]))
        return Room(self.name, np.concatenate(records), Layout(cells, self.bounds, self.scales))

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
        return Room, (self.name, self.records, Layout(self.cells, self.bounds, self.scales))


def make_room_cloud(source: str, *arrays: Any, limit: float = MAX_ROOM_EXTENT) -> Cloud:
    """`make_cloud`, which also refuses a cloud that is longer than `limit` even without its outermost points."""
    cloud = make_cloud(source, *arrays)
    if len(cloud) and cloud.coord.max() - cloud.coord.min() > limit:
        length = np.ptp(np.percentile(cloud.coord, [2, 98], axis=0, method="nearest"), axis=0).max()
        if length > limit:
            raise InputError(f"{source} is over {length:.0f} long, past {limit:.0f}: is it not in metres?")
    return cloud


def _describe(folder: Path, dtype: np.dtype, layout: Layout) -> None:
    layout.cells.runs.tofile(folder / "cells.bin")
    facts = {"cell_size": layout.cells.cell_size, "bounds": layout.bounds.tolist(), "scales": layout.scales}
    describe_records(folder, dtype, **facts)
