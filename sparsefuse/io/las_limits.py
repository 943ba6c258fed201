"""The counts in a LAS or LAZ header, held to the file's size. laspy and lazrs would loop or allocate by them."""

import struct
from pathlib import Path
from typing import Any

from sparsefuse.errors import InputError
from sparsefuse.io.scan import MAX_POINTS, check_count

MAX_CHUNK_BYTES = 1 << 30
_VLR, _EVLR = 54, 60  # bytes in an empty record
_VARIABLE = 2**32 - 1  # the chunk size of a LAZ whose chunks differ


def check_records(path: Path) -> None:
    """Before laspy opens the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(247)
    if start[:4] != b"LASF":
        raise InputError("it does not start with 'LASF'")
    offset, records = struct.unpack_from("<II", start, 96)
    first, extended = struct.unpack_from("<QI", start, 235) if start[25] >= 4 else (0, 0)
    if max(offset, records * _VLR, extended and first + extended * _EVLR) > size:
        raise InputError(f"it is cut off or damaged: its header states more than its {size:,} bytes can hold")


def check_points(path: Path, header: Any) -> None:
    """Before laspy reads any."""
    size, offset = path.stat().st_size, header.offset_to_point_data
    if header.point_count > MAX_POINTS:
        raise InputError(f"it states {header.point_count:,} points, past the limit of {MAX_POINTS:,}")
    if not header.are_points_compressed:
        check_count(min((size - offset) // header.point_format.size, header.point_count), header.point_count)
    elif header.point_count:
        (chunk,) = struct.unpack_from("<I", header.vlrs.get("LasZipVlr")[0].record_data, 12)
        if chunk != _VARIABLE and chunk * header.point_format.size > MAX_CHUNK_BYTES:
            raise InputError(f"it states chunks of {chunk:,} points, past the limit of 1 GiB")
        with path.open("rb") as file:
            file.seek(offset)
            if 0 < (table := struct.unpack("<q", file.read(8))[0]) <= size - 8:
                file.seek(table + 4)
                if (chunks := struct.unpack("<I", file.read(4))[0]) * header.point_format.size > size:
                    raise InputError(f"it is damaged: it states {chunks:,} chunks in {size:,} bytes")
