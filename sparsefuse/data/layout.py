"""Sorting a scene's points by cell into a file, and what is learnt about them on the way."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import IO, NamedTuple

import numpy as np

from sparsefuse.data.cells import CellIndex, choose_cell_size, plan_spacing, sort_by_cell, usual_spacing
from sparsefuse.data.cloud import Cloud
from sparsefuse.data.field_scales import FieldScale, field_scales, merged_scales
from sparsefuse.data.records import write_records
from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.threads import parallel_map
from sparsefuse.ops.dispatch import cdiv

MAX_ROOM_EXTENT = 1000.0  # metres. Up to this, float32 coordinates are finer than a tenth of a millimetre.
MAX_EXTENT = 2e7  # which admits a stray point at the origin of any map projection
_PROBES = 5  # chunks from across a scene, whose spacing stands for its own


class Layout(NamedTuple):
    """What a room knows about its points."""

    cells: CellIndex  # lists all but the isolated ones
    bounds: np.ndarray  # [2, 3]: the lowest and highest coordinates, also without those
    scales: dict[str, FieldScale]  # of its fields


class Sorted(NamedTuple):
    dtype: np.dtype
    layout: Layout  # with no point set aside
    spacing: float  # in plan view
    corner: np.ndarray  # [3]: what was subtracted from the coordinates


def bounds_of(coord: np.ndarray) -> np.ndarray:
    """[N, 3] -> [2, 3]. Column by column is several times faster than along an axis."""
    return np.array([(column.min(initial=inf), column.max(initial=-inf)) for column in coord.T]).T


def write_sorted(
    file: IO[bytes],
    source: str,
    chunks: Iterable[Cloud],
    chunk_points: int,
    max_cell_size: float = inf,
    keep_float64: bool = False,
    span: np.ndarray | None = None,
) -> Sorted:
    """Writes the points as they come. Once their corner is known, rewrites them in place, sorted chunk by chunk.

    The corner is no higher than that of `span`, the lowest and highest x and y [2, 2] of a larger scene.
    """
    count, chunk_bounds, chunk_scales = 0, [], []

    def numbered() -> Iterator[tuple[str, Cloud]]:
        for chunk in filter(len, chunks):
            chunk_bounds.append(bounds_of(np.asarray(chunk.coord, np.float64)))
            chunk_scales.append(field_scales(chunk))
            yield source, Cloud(**{"index": np.arange(count, count + len(chunk)), **chunk.attributes})

    for records in write_records(file, numbered()):
        count, unsorted_type = count + len(records), records.dtype
    if count == 0:
        raise InputError(f"{source} has no points")
    low, high = bounds_of(np.concatenate(chunk_bounds))
    if span is not None:
        low[:2] = np.minimum(low[:2], span[0])
    extent = high - low
    if not extent.max() <= MAX_EXTENT:
        raise InputError(
            f"{source} is {extent.max():.3g} m long, past {MAX_EXTENT:.0g}: it has a stray point, or is not in metres"
        )

    def read_back(start: int) -> np.ndarray:
        records = np.empty(min(chunk_points, count - start), unsorted_type)
        file.seek(start * records.itemsize)
        file.readinto(records.view(np.uint8).data)  # type: ignore[attr-defined]
        return records

    starts = range(0, count, chunk_points)
    probes = (read_back(start)["coord"] for start in starts[len(starts) // (2 * _PROBES) :: cdiv(len(starts), _PROBES)])
    spacing = usual_spacing([(plan_spacing(coord), len(coord)) for coord in probes])
    cell_size = min(max_cell_size, choose_cell_size(spacing))
    is_compact = extent.max() <= MAX_ROOM_EXTENT and not keep_float64

    def sort(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for axis in range(3):
            records["coord"][:, axis] -= low[axis]
        if is_compact:
            records = Cloud.from_records(records).to_records(coord="<f4")
        order, runs = sort_by_cell(records["coord"], cell_size)
        return records.take(order), runs

    all_runs = []
    for start, (records, runs) in zip(starts, parallel_map(sort, map(read_back, starts), 2), strict=True):
        file.seek(start * records.itemsize)
        file.write(records.view(np.uint8).data)
        all_runs.append(runs + np.array([[0], [start], [0]]))
    file.truncate(count * records.itemsize)
    cells = CellIndex.from_runs(cell_size, np.hstack(all_runs))
    bounds = np.array([np.zeros(3), extent], records["coord"].dtype)
    scales = {name: merged_scales([own[name] for own in chunk_scales]) for name in chunk_scales[0]}
    return Sorted(records.dtype, Layout(cells, bounds, scales), spacing, low)
