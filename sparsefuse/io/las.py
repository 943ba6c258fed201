"""LAS and LAZ, through laspy: whole, or a chunk at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from math import ceil, log10
from pathlib import Path
from typing import Any, NamedTuple

import laspy
import numpy as np
import pyproj

from sparsefuse.errors import InputError
from sparsefuse.io.format import Chunking, Format, NewFields
from sparsefuse.io.las_limits import check_points, check_records
from sparsefuse.io.scan import UNITS, Scan, check_count, match, numeric

_COLOR = ("red", "green", "blue")
_UNIT_CODES = {9001: UNITS["m"], 9002: UNITS["ft"], 9003: UNITS["us-ft"]}
_HORIZONTAL_KEY, _VERTICAL_KEY = 3076, 4099  # of GeoTIFF


class _Reference(NamedTuple):
    unit: tuple[float, float] | None
    crs: str | None


def read(path: Path) -> Scan:
    with _open(path) as reader:
        header = reader.header
        arrays = [
            records.array for records in _records(reader, Chunking())
        ]  # a stated count is not trusted with memory
    array = np.concatenate([np.empty(0, header.point_format.dtype()), *arrays])
    records = laspy.ScaleAwarePointRecord(array, header.point_format, header.scales, header.offsets)
    return _scan(records, header, _field_names(header), _reference(header))


def read_chunks(path: Path, chunking: Chunking) -> Iterator[Scan]:
    wanted = chunking.wanted
    color_peak = _color_peak(path, chunking) if wanted is None or "color" in wanted else 0.0
    with _open(path) as reader:
        names, reference = _field_names(reader.header), _reference(reader.header)
        if wanted is not None and "normal" not in wanted:
            names = [spelling for name in wanted if (spelling := match(name, names))]
        for records in _records(reader, chunking):
            yield _scan(records, reader.header, names, reference, color_peak)


def _color_peak(path: Path, chunking: Chunking) -> float | None:
    """A colour value that shows the whole file's depth, or None if one chunk holds the file and can tell for itself."""
    peak = 0.0
    with _open(path) as reader:
        if "red" not in reader.header.point_format.dimension_names or reader.header.point_count <= chunking.points:
            return None
        for records in _records(reader, chunking):
            if (peak := max(peak, *(float(records[name].max()) for name in _COLOR))) > 255:
                break
    return peak


def annotate(source: Path, target: Path, suffix: str, chunking: Chunking, new_fields: NewFields) -> None:
    """Copies `source` record for record."""
    with _open(source) as reader, target.open("wb") as file:
        names, start = _field_names(reader.header), 0

        def fields_of(records: Any) -> dict[str, np.ndarray]:
            def lookup(name: str) -> np.ndarray | None:
                return np.array(records[spelling]) if (spelling := match(name, names)) else None

            fields = new_fields(slice(start, start + len(records)), lookup)
            return {match(name, names) or name: values for name, values in fields.items()}

        no_records = laspy.ScaleAwarePointRecord.zeros(0, header=reader.header)
        header = _with_fields(reader.header, fields_of(no_records))
        with laspy.LasWriter(file, header, suffix == ".laz", closefd=False) as writer:
            for records in _records(reader, chunking):
                out = laspy.ScaleAwarePointRecord.zeros(len(records), header=header)
                _copy_shared(records.array, out.array)
                for name, values in fields_of(records).items():
                    _set(out, name, values)
                writer.write_points(out)
                start += len(records)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)


def _copy_shared(old: Any, new: Any) -> None:
    """The fields that both kinds of record have. Those that lead in both go as one run of bytes, which is faster."""
    shared = [name for name in old.dtype.names if new.dtype[name] == old.dtype[name]]
    moved = [name for name in old.dtype.names if old.dtype.fields[name] != new.dtype.fields[name]]
    leading = min((old.dtype.fields[name][1] for name in moved), default=old.itemsize)
    as_bytes = {"names": ["leading"], "formats": [f"V{leading}"]}
    old_bytes, new_bytes = (array.view({**as_bytes, "itemsize": array.itemsize})["leading"] for array in (old, new))
    new_bytes[:] = old_bytes
    for name in (name for name in shared if old.dtype.fields[name][1] >= leading):
        new[name] = old[name]


def write(path: Path, scan: Scan, suffix: str) -> None:
    """A scan from LAS keeps its header. Any other gets LAS 1.4, on the finest decimal grid that holds its extent."""
    if not np.isfinite(scan.xyz).all():
        raise InputError("LAS cannot hold the rows whose coordinates are NaN: write PLY, PCD, NumPy or text instead")
    is_from_las = isinstance(scan.layout, laspy.LasHeader)
    header = scan.layout if is_from_las else _new_header(scan)
    fields = {
        name: numeric(name, values, "LAS")
        for name, values in (scan.fields if is_from_las else scan.flat_fields()).items()
    }
    if not is_from_las:
        fields = {_dimension(header, name, values): values for name, values in fields.items()}
    known = set(header.point_format.dimension_names)
    header = _with_fields(header, {name: values for name, values in fields.items() if name not in known})
    color = scan.own_rgb() if is_from_las else None
    if scan.rgb is not None and (color is None or color is scan.rgb):
        color = scan.rgb.astype(np.uint16) * 257
    if color is not None and "red" not in known:
        raise InputError(f"its LAS point format, {header.point_format.id}, has no colour")
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(scan), header=header))
    data.x, data.y, data.z = scan.xyz.T
    for name, values in (fields | ({} if color is None else dict(zip(_COLOR, color.T, strict=True)))).items():
        _set(data.points, name, values)
    with path.open("wb") as file:
        data.write(file, do_compress=suffix == ".laz")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    check_records(path)
    with laspy.open(path) as reader:
        check_points(path, reader.header)
        yield reader


def _records(reader: Any, chunking: Chunking) -> Iterator[Any]:
    """The first whole pass over a LAZ file leaves its plain records in `spool`, and later ones read them from there."""
    header, count, size, spool = reader.header, 0, chunking.points, chunking.spool
    if spool is not None and spool.exists():
        with spool.open("rb") as file:
            while len(array := np.fromfile(file, header.point_format.dtype(), size)):
                yield laspy.ScaleAwarePointRecord(array, header.point_format, header.scales, header.offsets)
        return
    partial = spool.with_suffix(".partial") if spool and header.are_points_compressed else None
    with partial.open("wb") if partial else nullcontext() as copy:
        for records in reader.chunk_iterator(size):
            count += len(records)
            if copy:
                copy.write(records.array.data)
            yield records
    check_count(count, header.point_count)
    if partial and spool:
        partial.rename(spool)


def _field_names(header: Any) -> list[str]:
    return [name for name in header.point_format.dimension_names if name not in ("X", "Y", "Z", *_COLOR)]


def _scan(records: Any, header: Any, names: Sequence[str], reference: _Reference, peak: float | None = None) -> Scan:
    has_color = "red" in header.point_format.dimension_names and peak != 0
    stored = np.column_stack([records[name] for name in _COLOR]) if has_color else None
    fields = {name: np.array(records[name]) for name in names}
    xyz = np.column_stack([records.x, records.y, records.z])
    return Scan(xyz, stored, fields, *reference, stored_rgb=stored, layout=header, color_peak=peak)


def _reference(header: Any) -> _Reference:
    """The units and the CRS. A unit's own key goes before the one that the CRS's code implies."""
    crs = None
    with suppress(pyproj.exceptions.CRSError):
        crs = header.parse_crs()
    keys = {key.id: key.value_offset for record in header.vlrs.get("GeoKeyDirectoryVlr") for key in record.geo_keys}
    horizontal, vertical = (_UNIT_CODES.get(keys.get(key, 0)) for key in (_HORIZONTAL_KEY, _VERTICAL_KEY))
    if crs is not None:
        for axis in crs.axis_info:
            if axis.direction == "up":
                vertical = vertical or axis.unit_conversion_factor
            elif not crs.is_vertical:
                horizontal = horizontal or (float("nan") if crs.is_geographic else axis.unit_conversion_factor)
    unit = (horizontal, vertical or horizontal) if horizontal else None
    return _Reference(unit, None if crs is None else crs.to_wkt())


def _with_fields(header: Any, fields: Mapping[str, np.ndarray]) -> Any:
    """A copy with room for `fields`. Extra fields of the same names are replaced, and a COPC index is dropped."""
    header = deepcopy(header)
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if record.user_id != "copc"]
    new = {name: values for name, values in fields.items() if name not in header.point_format.standard_dimension_names}
    if long := [name for name in new if len(name.encode()) > 32]:
        raise InputError(f"LAS cannot hold the name '{long[0]}', which is longer than 32 bytes")
    if old := set(new) & set(header.point_format.extra_dimension_names):
        header.remove_extra_dims(old)
    if new:
        header.add_extra_dims([laspy.ExtraBytesParams(name, values.dtype) for name, values in new.items()])
    return header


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


def _new_header(scan: Scan) -> Any:
    header = laspy.LasHeader(version="1.4", point_format=6 if scan.rgb is None else 7)
    if len(scan):
        header.offsets = np.round((scan.xyz.min(0) + scan.xyz.max(0)) / 2)
        header.scales = np.full(3, 10.0 ** ceil(log10(max(1, abs(scan.xyz - header.offsets).max()) / 2e9)))
    if scan.crs:
        with suppress(pyproj.exceptions.CRSError):  # E57's is free text
            header.add_crs(pyproj.CRS(scan.crs))
    return header


def _dimension(header: Any, name: str, values: np.ndarray) -> str:
    """The standard field that this one means, if its values fit there."""
    for dimension in header.point_format.standard_dimensions:
        if match(dimension.name, [name]):
            return dimension.name if _fits(dimension, values) else f"original_{name}"
    return name


FORMAT = Format(read, write, read_chunks, annotate)
