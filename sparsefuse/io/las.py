"""LAS and LAZ: whole, or a chunk at a time. laspy gives the points' layouts, and lazrs their compression."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import laspy
import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.format import Chunking, Format, NewFields, Stated
from sparsefuse.io.las_container import Container, read_container, read_points, write_file
from sparsefuse.io.las_crs import crs_records, read_reference
from sparsefuse.io.las_extra_bytes import ExtraField, described, point_format_of, read_extra_fields, with_new_fields
from sparsefuse.io.scan import Scan, distinct_names, match, numeric, original_names

_COLOR = ("red", "green", "blue")
_log = logging.getLogger(__name__)


class Layout(NamedTuple):
    container: Container
    extra_fields: list[ExtraField]
    point_format: Any  # laspy's, with those fields

    @classmethod
    def of(cls, container: Container, extra_fields: list[ExtraField]) -> "Layout":
        return cls(container, extra_fields, point_format_of(container, extra_fields))

    @property
    def field_names(self) -> list[str]:
        return [name for name in self.point_format.dimension_names if name not in ("X", "Y", "Z", *_COLOR)]

    @property
    def has_color(self) -> bool:
        return "red" in self.point_format.standard_dimension_names

    def records(self, array: np.ndarray) -> Any:
        """A view of plain records that unpacks their bits and applies their scales."""
        header = self.container.header
        return laspy.ScaleAwarePointRecord(array, self.point_format, header["scales"], header["offsets"])

    def zeros(self, count: int) -> Any:
        return self.records(np.zeros(count, self.point_format.dtype()))

    def with_fields(self, fields: Mapping[str, np.ndarray], renames: Mapping[str, str]) -> "Layout":
        """With its extra fields renamed, and then with room for those of `fields` that it lacks."""
        known = {renames.get(name, name) for name in self.point_format.dimension_names}
        new = {name: values for name, values in fields.items() if name not in known}
        extra_fields = with_new_fields(self.extra_fields, renames, new)
        return Layout.of(described(self.container, extra_fields), extra_fields)


def read(path: Path) -> Scan:
    layout = _read_layout(path)
    arrays = [records.array for records in _records(path, layout, Chunking())]  # a stated count gets no memory
    records = layout.records(np.concatenate([layout.zeros(0).array, *arrays]))
    return _scan(records, layout, layout.field_names, read_reference(layout.container))


def read_chunks(path: Path, chunking: Chunking) -> Iterator[Scan]:
    layout, wanted = _read_layout(path), chunking.wanted
    color_peak = _color_peak(path, layout, chunking) if wanted is None or "color" in wanted else 0.0
    names, reference = layout.field_names, read_reference(layout.container)
    if wanted is not None and "normal" not in wanted:
        names = [spelling for name in wanted if (spelling := match(name, names))]
    for records in _records(path, layout, chunking):
        yield _scan(records, layout, names, reference, color_peak)


def stated(path: Path) -> Stated:
    layout = _read_layout(path)
    bounds = layout.container.header["high_and_low"][:, ::-1].T
    return Stated(layout.container.count, bounds, int(layout.point_format.dimension_by_name("classification").max))


def annotate(source: Path, target: Path, suffix: str, chunking: Chunking, new_fields: NewFields) -> None:
    """Copies `source` record for record. New fields follow the bytes that a point has."""
    old = _read_layout(source)

    def fields_of(records: Any, start: int) -> Mapping[str, np.ndarray]:
        def lookup(name: str) -> np.ndarray | None:
            return np.array(records[spelling]) if (spelling := match(name, old.field_names)) else None

        return new_fields(slice(start, start + len(records)), lookup)

    no_rows = fields_of(old.zeros(0), 0)
    new = old.with_fields(no_rows, original_names(no_rows, [field.name for field in old.extra_fields]))

    def chunks() -> Iterator[np.ndarray]:
        start = 0
        for records in _records(source, old, chunking):
            out, size = new.zeros(len(records)), records.array.itemsize
            leading = {"names": ["bytes"], "formats": [f"V{size}"], "itemsize": out.array.itemsize}
            out.array.view(leading)["bytes"] = records.array.view(f"V{size}")
            for name, values in fields_of(records, start).items():
                _set(out, name, values)
            start += len(records)
            yield out.array

    with target.open("wb") as file:
        write_file(file, new.container, new.point_format.dtype(), chunks(), suffix == ".laz")


def write(path: Path, scan: Scan, suffix: str) -> None:
    """A scan from LAS keeps its header. Any other gets LAS 1.4, on the finest decimal grid that holds its extent."""
    if not (is_finite := np.isfinite(scan.xyz).all(1)).all():
        _log.warning("Rows without coordinates, which LAS cannot hold and are left out: %s", f"{(~is_finite).sum():,}")
        scan = scan.take(is_finite)
    is_from_las = isinstance(scan.layout, Layout)
    layout: Layout = scan.layout if is_from_las else _new_layout(scan)
    fields = {
        name: numeric(name, values, "LAS")
        for name, values in (scan.fields if is_from_las else scan.flat_fields()).items()
    }
    if not is_from_las:
        names = distinct_names([_dimension(layout, name, values) for name, values in fields.items()])
        fields = dict(zip(names, fields.values(), strict=True))
    layout = layout.with_fields(fields, {})
    color = scan.own_rgb() if is_from_las else None
    if scan.rgb is not None and (color is None or color is scan.rgb):
        color = scan.rgb.astype(np.uint16) * 257
    if color is not None and not layout.has_color:
        raise InputError(f"its LAS point format, {layout.point_format.id}, has no colour")
    records = layout.zeros(len(scan))
    if len(scan):
        records.x, records.y, records.z = scan.xyz.T
        for name, values in (fields | ({} if color is None else dict(zip(_COLOR, color.T, strict=True)))).items():
            _set(records, name, values)
    with path.open("wb") as file:
        write_file(file, layout.container, records.array.dtype, [records.array], suffix == ".laz")


def _read_layout(path: Path) -> Layout:
    with path.open("rb") as file:
        container = read_container(file)
    return Layout.of(container, read_extra_fields(container))


def _records(path: Path, layout: Layout, chunking: Chunking) -> Iterator[Any]:
    """The first whole pass over a LAZ file leaves its plain records in `spool`, and later ones read them from there."""
    dtype, spool = layout.point_format.dtype(), chunking.spool
    if spool is not None and spool.exists():
        with spool.open("rb") as file:
            while len(array := np.fromfile(file, dtype, chunking.points)):
                yield layout.records(array)
        return
    partial = spool.with_suffix(".partial") if spool and layout.container.is_compressed else None
    with path.open("rb") as file, partial.open("wb") if partial else nullcontext() as copy:
        for array in read_points(file, layout.container, dtype, chunking.points):
            if copy:
                copy.write(array.view(np.uint8))
            yield layout.records(array)
    if partial and spool:
        partial.rename(spool)


def _color_peak(path: Path, layout: Layout, chunking: Chunking) -> float | None:
    """A colour value that shows the whole file's depth, or None if one chunk holds the file and can tell for itself."""
    if not layout.has_color or layout.container.count <= chunking.points:
        return None
    peak = 0.0
    for records in _records(path, layout, chunking):
        if (peak := max(peak, *(float(records[name].max()) for name in _COLOR))) > 255:
            break
    return peak


def _scan(
    records: Any, layout: Layout, names: Sequence[str], reference: Mapping[str, Any], peak: float | None = None
) -> Scan:
    stored = np.column_stack([records[name] for name in _COLOR]) if layout.has_color and peak != 0 else None
    fields = {name: np.array(records[name]) for name in names}
    xyz = np.empty((len(records), 3))
    for axis, name in enumerate("XYZ"):
        np.add(records.array[name] * records.scales[axis], records.offsets[axis], out=xyz[:, axis])
    return Scan(xyz, stored, fields, stored_rgb=stored, layout=layout, color_peak=peak, **reference)


def _set(records: Any, name: str, values: np.ndarray) -> None:
    dimension = records.point_format.dimension_by_name(name)
    if dimension.is_standard and not _fits(dimension, values):
        raise InputError(
            f"in point format {records.point_format.id}, '{name}' holds whole numbers from {dimension.min} to "
            f"{dimension.max}, and these run from {values.min()} to {values.max()}"
        )
    records[name] = values.astype(np.uint8) if dimension.kind == laspy.DimensionKind.BitField else values


def _fits(dimension: Any, values: np.ndarray) -> bool:
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        return True
    return bool(((values >= dimension.min) & (values <= dimension.max) & (values == values.round())).all())


def _new_layout(scan: Scan) -> Layout:
    header = laspy.LasHeader(version="1.4", point_format=6 if scan.rgb is None else 7)
    header.generating_software, header.global_encoding.wkt = "sparsefuse", True
    if len(scan):
        header.offsets = np.round((scan.xyz.min(0) + scan.xyz.max(0)) / 2)
        reach = abs(scan.xyz - header.offsets).max(0).clip(1)
        header.scales = 10.0 ** np.ceil(np.log10(np.r_[[reach[:2].max()] * 2, reach.max()] / 2e9))
    header.write_to(file := BytesIO())
    return Layout.of(read_container(file)._replace(records=crs_records(scan.crs)), [])


def _dimension(layout: Layout, name: str, values: np.ndarray) -> str:
    """The standard field that this one means, if its values fit there."""
    for dimension in layout.point_format.standard_dimensions:
        if match(dimension.name, [name]):
            is_free = dimension.name not in ("X", "Y", "Z", *_COLOR)
            return dimension.name if is_free and _fits(dimension, values) else f"original_{name}"
    return name


FORMAT = Format(read, write, read_chunks, annotate, stated=stated)
