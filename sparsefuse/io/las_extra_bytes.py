"""The extra fields of a LAS point. Their descriptors are kept byte for byte, but for a changed name."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import laspy
import numpy as np
from laspy.extradims import get_id_for_extra_dim_type
from laspy.vlrs.known import ExtraBytesStruct

from sparsefuse.errors import InputError
from sparsefuse.io.las_container import Container, Record
from sparsefuse.io.scan import distinct_names

_KIND = b"LASF_Spec", 4
_DESCRIPTOR = struct.Struct("<2xBB32s156x")  # its type, its options and its name
_NAME = slice(4, 36)
_MAX_FIELDS = 0xFFFF // _DESCRIPTOR.size
# An undocumented field has its size in place of its options, where laspy takes 8 to mean that it has a scale.
_MAX_UNDOCUMENTED_BYTES = 7


class ExtraField(NamedTuple):
    name: str
    descriptor: bytes

    @classmethod
    def new(cls, name: str, values: np.ndarray) -> "ExtraField":
        dtype = np.dtype((values.dtype, values.shape[1:]))
        return cls(name, _DESCRIPTOR.pack(get_id_for_extra_dim_type(dtype), 0, b"")).renamed(name)

    def renamed(self, name: str) -> "ExtraField":
        if len(encoded := name.encode("utf-8", "surrogateescape")) > 32:
            raise InputError(f"LAS cannot hold the name '{name}', which is longer than 32 bytes")
        descriptor = bytearray(self.descriptor)
        descriptor[_NAME] = encoded.ljust(32, b"\0")
        return ExtraField(name, bytes(descriptor))

    @property
    def params(self) -> laspy.ExtraBytesParams:
        parsed = ExtraBytesStruct.from_buffer_copy(self.descriptor)
        if parsed.data_type == 0 or (parsed.scale is None and parsed.offset is None):
            return laspy.ExtraBytesParams(self.name, parsed.dtype())
        width = parsed.num_elements()
        scales, offsets = parsed.scale or [1.0] * width, parsed.offset or [0.0] * width
        return laspy.ExtraBytesParams(self.name, parsed.dtype(), scales=scales, offsets=offsets)


def read_extra_fields(container: Container) -> list[ExtraField]:
    """Those that any record describes and a point has room for, and then fields for the bytes that none does."""
    standard = laspy.PointFormat(container.point_format)
    if (bytes_left := int(container.header["point_size"]) - standard.size) < 0:
        raise InputError(f"it is damaged: its points are too short for point format {standard.id}")
    data, fields = b"".join(container.data_of(_KIND)), []
    for start in range(0, len(data) - _DESCRIPTOR.size + 1, _DESCRIPTOR.size):
        descriptor = data[start : start + _DESCRIPTOR.size]
        field = ExtraField(descriptor[_NAME].partition(b"\0")[0].decode("utf-8", "replace") or "unnamed", descriptor)
        if (size := field.params.type.itemsize) > bytes_left:
            break
        if size:
            fields.append(field)
        bytes_left -= size
    for number, start in enumerate(range(0, bytes_left, _MAX_UNDOCUMENTED_BYTES), 1):
        name, size = f"undocumented_{number}", min(_MAX_UNDOCUMENTED_BYTES, bytes_left - start)
        fields.append(ExtraField(name, _DESCRIPTOR.pack(0, size, name.encode())))
    names = distinct_names([field.name for field in fields], {*standard.dimension_names, *standard.dtype().names})
    return [field if name == field.name else field.renamed(name) for field, name in zip(fields, names, strict=True)]


def point_format_of(container: Container, fields: list[ExtraField]) -> Any:
    point_format = laspy.PointFormat(container.point_format)
    for field in fields:
        point_format.add_extra_dimension(field.params)
    return point_format


def with_new_fields(
    fields: list[ExtraField], renames: Mapping[str, str], new: Mapping[str, np.ndarray]
) -> list[ExtraField]:
    kept = [field.renamed(renames[field.name]) if field.name in renames else field for field in fields]
    return kept + [ExtraField.new(name, values) for name, values in new.items()]


def described(container: Container, fields: list[ExtraField]) -> Container:
    """With one record for all descriptors, since most readers look at no second one."""
    if len(fields) > _MAX_FIELDS:
        raise InputError(f"LAS holds at most {_MAX_FIELDS} extra fields, not {len(fields)}")
    records, extended = (
        [record for record in own if record.kind != _KIND] for own in (container.records, container.extended)
    )
    if fields:
        records.append(Record(*_KIND, b"".join(field.descriptor for field in fields), b"Extra Bytes Record"))
    return container._replace(records=records, extended=extended)
