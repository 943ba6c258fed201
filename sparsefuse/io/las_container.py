"""The bytes of a LAS or LAZ file around its points, kept as they are, and the points as plain records.

laspy rebuilds a header from what it has parsed, which loses text that is not ASCII and descriptors of extra bytes, and
it cannot write LAS 1.0. Every stated count is held to the file's size, since lazrs would allocate by it.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import lazrs
import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.scan import MAX_POINTS, check_count

MAX_CHUNK_BYTES = 1 << 30
_HEADER_FIELDS: Any = {  # each one's type and offset
    "encoding": ("<u2", 6), "minor_version": ("u1", 25), "header_size": ("<u2", 94), "points_start": ("<u4", 96),
    "num_records": ("<u4", 100), "point_format": ("u1", 104), "point_size": ("<u2", 105),
    "legacy_count": ("<u4", 107), "legacy_returns": ("5<u4", 111), "scales": ("3<f8", 131), "offsets": ("3<f8", 155),
    "high_and_low": ("(3,2)<f8", 179), "waveform_start": ("<u8", 227), "extended_start": ("<u8", 235),
    "num_extended": ("<u4", 243), "count": ("<u8", 247), "returns": ("15<u8", 255),
}  # fmt: skip
_HEADER = np.dtype(_HEADER_FIELDS)
_OLDEST_HEADER_SIZE = 227
_RECORD, _EXTENDED_RECORD = struct.Struct("<H16sHH32s"), struct.Struct("<H16sHQ32s")
_LASZIP, _WAVEFORM = (b"laszip encoded", 22204), (b"LASF_Spec", 65535)
_COMPRESSED_BITS = 0xC0  # of the point format
_HAS_WAVEFORMS_BIT = 2  # of the encoding
_POINTWISE, _CHUNK_SIZE_AT, _VARIABLE_CHUNKS = 1, 12, 2**32 - 1  # in LASzip's record
_MIN_POINTS_BYTES = 100  # more than a LAZ with no points has after its records
_MIN_PARALLEL_POINTS = 50_000  # one chunk of a usual LAZ

_is_forked = False  # lazrs's threads do not survive a fork, so a child would wait for them forever
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_is_forked=True))


class Record(NamedTuple):
    """A variable-length record."""

    user_id: bytes
    record_id: int
    data: bytes
    description: bytes = b""
    reserved: int = 0

    @property
    def kind(self) -> tuple[bytes, int]:
        return self.user_id.partition(b"\0")[0], self.record_id


class Container(NamedTuple):
    header_bytes: bytes
    records: list[Record]
    padding: bytes  # between the records and the points
    extended: list[Record]  # after the points

    @property
    def header(self) -> Any:
        """A copy of the header's numbers, by name. Those that its version lacks mean nothing."""
        return np.frombuffer(bytearray(self.header_bytes.ljust(_HEADER.itemsize, b"\0")), _HEADER, 1)[0]

    @property
    def point_format(self) -> int:
        return int(self.header["point_format"]) & ~_COMPRESSED_BITS

    @property
    def is_compressed(self) -> bool:
        return bool(self.header["point_format"] & _COMPRESSED_BITS)

    @property
    def count(self) -> int:  # type: ignore[override]
        header = self.header
        return int(header["count"] if header["minor_version"] >= 4 and header["count"] else header["legacy_count"])

    def data_of(self, kind: tuple[bytes, int]) -> list[bytes]:
        return [record.data for record in self.records + self.extended if record.kind == kind]


def read_container(file: IO[bytes]) -> Container:
    size, _ = file.seek(0, os.SEEK_END), file.seek(0)
    start = file.read(_HEADER.itemsize)
    if start[:4] != b"LASF":
        raise InputError("it does not start with 'LASF'")
    header = Container(start, [], b"", []).header
    if not _OLDEST_HEADER_SIZE <= header["header_size"] <= header["points_start"] <= size:
        raise _too_short(size)
    file.seek(0)
    header_bytes = file.read(header["header_size"])
    records = _read_records(file, int(header["num_records"]), _RECORD, int(header["points_start"]), size)
    container = Container(header_bytes, records, file.read(int(header["points_start"]) - file.tell()), [])
    if container.count > MAX_POINTS:
        raise InputError(f"it states {container.count:,} points, past the limit of {MAX_POINTS:,}")
    if header["minor_version"] >= 4:
        first, num_extended = int(header["extended_start"]), int(header["num_extended"])
    else:  # LAS 1.3 can have one, for its waveforms
        first = int(header["waveform_start"])
        num_extended = int(
            header["minor_version"] == 3 and header["encoding"] & _HAS_WAVEFORMS_BIT and 0 < first < size
        )
    points_end = first if num_extended else size
    if not container.count and points_end - int(header["points_start"]) >= _MIN_POINTS_BYTES:
        raise InputError("it is damaged: it holds points but states none, as if its writer was stopped")
    file.seek(min(first, size))
    return container._replace(extended=_read_records(file, num_extended, _EXTENDED_RECORD, size, size))


def _read_records(file: IO[bytes], count: int, layout: struct.Struct, end: int, size: int) -> list[Record]:
    if count and file.tell() + count * layout.size > end:
        raise _too_short(size)
    records = []
    for _ in range(count):
        reserved, user_id, record_id, length, description = layout.unpack(file.read(layout.size))
        if file.tell() + length > end:
            raise _too_short(size)
        records.append(Record(user_id, record_id, file.read(length), description, reserved))
    return records


def _too_short(size: int) -> InputError:
    return InputError(f"it is cut off or damaged: its header states more than its {size:,} bytes can hold")


def read_points(file: IO[bytes], container: Container, dtype: np.dtype, chunk_points: int) -> Iterator[np.ndarray]:
    """The file's records, in arrays of `chunk_points`."""
    size, start, count = file.seek(0, os.SEEK_END), int(container.header["points_start"]), container.count
    is_compressed = container.is_compressed
    if not is_compressed:
        check_count(min((size - start) // dtype.itemsize, count), count)
    elif count:
        decompressor = _decompressor(file, container, size, is_parallel=chunk_points > _MIN_PARALLEL_POINTS)
    for first in range(0, count, chunk_points):
        points = np.empty(min(chunk_points, count - first), dtype)
        if is_compressed:
            decompressor.decompress_many(points.view(np.uint8))
        else:
            file.seek(start + first * dtype.itemsize)
            file.readinto(points.view(np.uint8))  # type: ignore[attr-defined]
        yield points


def _decompressor(file: IO[bytes], container: Container, size: int, is_parallel: bool) -> Any:
    start, point_size = int(container.header["points_start"]), int(container.header["point_size"])
    settings = bytearray(container.data_of(_LASZIP)[0])
    if lazrs.LazVlr(bytes(settings)).item_size() != point_size:
        raise InputError("it is damaged: its header and its compression state different sizes of a point")
    if settings[0] == _POINTWISE:  # the oldest form of LAZ is one chunk, with no table
        struct.pack_into("<I", settings, _CHUNK_SIZE_AT, container.count)
        is_parallel = False
    else:
        (chunk_points,) = struct.unpack_from("<I", settings, _CHUNK_SIZE_AT)
        if chunk_points != _VARIABLE_CHUNKS and chunk_points * point_size > MAX_CHUNK_BYTES:
            raise InputError(f"it states chunks of {chunk_points:,} points, past the limit of 1 GiB")
        file.seek(start)
        if 0 < (table_start := struct.unpack("<q", file.read(8))[0]) <= size - 8:
            file.seek(table_start + 4)
            if (chunks := struct.unpack("<I", file.read(4))[0]) * point_size > size:
                raise InputError(f"it is damaged: it states {chunks:,} chunks in {size:,} bytes")
        else:  # without its table, a file can still be read from its start
            is_parallel = False
    file.seek(start)
    kind = lazrs.ParLasZipDecompressor if is_parallel and not _is_forked else lazrs.LasZipDecompressor
    return kind(file, bytes(settings))


def write_file(
    file: IO[bytes], container: Container, dtype: np.dtype, chunks: Iterable[np.ndarray], compress: bool
) -> None:
    """Writes the records in `chunks`, and the header's counts and bounds from them. A COPC index is dropped."""
    header = container.header
    records, extended = (
        [record for record in own if record.kind != _LASZIP and record.kind[0] != b"copc"]
        for own in (container.records, container.extended)
    )
    if compress:
        standard_size = lazrs.LazVlr.new_for_compression(container.point_format, 0).item_size()
        settings = lazrs.LazVlr.new_for_compression(container.point_format, dtype.itemsize - standard_size)
        records.append(Record(*_LASZIP, bytes(settings.record_data())))
    file.write(container.header_bytes + b"".join(_packed(record, _RECORD) for record in records) + container.padding)
    header["points_start"], header["num_records"] = file.tell(), len(records)
    header["point_format"], header["point_size"] = container.point_format | (0x80 if compress else 0), dtype.itemsize

    if compress:
        compressor = (lazrs.LasZipCompressor if _is_forked else lazrs.ParLasZipCompressor)(file, settings)
    returns, extremes = np.zeros(16, np.int64), []
    for points in filter(len, chunks):
        (compressor.compress_many if compress else file.write)(points.view(np.uint8))
        returns += np.bincount(points["bit_fields"] & (15 if container.point_format >= 6 else 7), minlength=16)
        extremes.append([(points[axis].max(), points[axis].min()) for axis in "XYZ"])
    if compress:
        compressor.done()
    file.seek(0, os.SEEK_END)
    _set_totals(header, returns, np.array(extremes, np.float64))

    trailing = {"waveform_start": 0, "extended_start": file.tell() if extended else 0, "num_extended": len(extended)}
    for record in extended:
        if record.kind == _WAVEFORM or header["minor_version"] == 3:
            trailing["waveform_start"] = file.tell()
        file.write(_packed(record, _EXTENDED_RECORD))
    for name, value in trailing.items():
        header[name] = value
    own_size = {3: 235, 4: _HEADER.itemsize}.get(min(4, int(header["minor_version"])), _OLDEST_HEADER_SIZE)
    file.seek(0)
    file.write(header.base.tobytes()[: min(own_size, len(container.header_bytes))])


def _packed(record: Record, layout: struct.Struct) -> bytes:
    return (
        layout.pack(record.reserved, record.user_id, record.record_id, len(record.data), record.description)
        + record.data
    )


def _set_totals(header: Any, returns: np.ndarray, extremes: np.ndarray) -> None:
    """From the points for each return number [16], and each chunk's highest and lowest integers [chunks, 3, 2]."""
    header["count"], header["returns"] = returns.sum(), returns[1:]
    has_legacy_counts = header["minor_version"] < 4 or (header["point_format"] & 0x3F) < 6
    header["legacy_count"], header["legacy_returns"] = (returns.sum(), returns[1:6]) if has_legacy_counts else (0, 0)
    header["high_and_low"] = 0
    if len(extremes):
        ends = extremes * header["scales"][:, None] + header["offsets"][:, None]
        header["high_and_low"] = np.column_stack([ends.max((0, 2)), ends.min((0, 2))])
