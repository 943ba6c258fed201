"""PCD, through pypcd4."""

import re
from io import BufferedReader, BytesIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pypcd4 import Encoding, MetaData, PointCloud

from sparsefuse.errors import InputError
from sparsefuse.io.columns import read_rows, write_rows
from sparsefuse.io.format import Format
from sparsefuse.io.scan import MAX_POINTS, Scan, check_count, distinct_names, narrowed, numeric

_SHIFTS = np.array([16, 8, 0], np.uint32)
_LZF_GAIN = 100  # no LZF stream unpacks to more than 88 times its size


class Layout(NamedTuple):
    header: MetaData
    color: tuple[str, np.dtype, np.ndarray] | None  # the packed field's name and type, and its top bytes


def read(path: Path) -> Scan:
    with path.open("rb") as file:
        lines = []
        for line in islice(iter(lambda: file.readline(1 << 16), b""), 1000):
            lines.append(line.decode("utf-8-sig", "replace").strip())
            if lines[-1].upper().startswith("DATA"):
                break
        else:
            raise InputError("its header is cut off, or it is not PCD")
        if not any(line.upper().startswith("COUNT") for line in lines):  # optional
            lines += [re.sub(r"\d+", "1", f"COUNT{line[4:]}") for line in lines if line.upper().startswith("SIZE")]
        header = MetaData.parse_header([line for line in lines if not line.upper().startswith("VERSION")])
        if sum(header.count) > 10_000:
            raise InputError(f"its header states {sum(header.count):,} values for each point, past the limit of 10,000")
        dtype, bytes_left = header.build_dtype(), path.stat().st_size - file.tell()
        names = dtype.names or ()
        if header.data == Encoding.ASCII:
            check_count(min(header.points, bytes_left), header.points)
            rows = read_rows(file, header.points, len(names))
            flat = [narrowed(column, dtype[name]) for name, column in zip(names, rows.T, strict=True)]
        else:
            max_bytes = bytes_left if header.data == Encoding.BINARY else bytes_left * _LZF_GAIN
            check_count(min(header.points, max_bytes // dtype.itemsize, MAX_POINTS), header.points)
            table = PointCloud.from_fileobj(
                BufferedReader(BytesIO(header.compose_header().encode() + file.read()))
            ).pc_data
            flat = [table[name] for name in names]
    columns: dict[str, np.ndarray] = {}
    color = None
    for name, count in zip(header.fields, header.count, strict=True):
        values, flat = flat[0] if count == 1 else np.column_stack(flat[:count]), flat[count:]
        if count > 1 and header.data not in (Encoding.ASCII, Encoding.BINARY):
            values = values.T.reshape(-1, count)  # pypcd4 cuts a field's block into columns, but it holds whole rows
        if name.lower() in ("rgb", "rgba") and count == 1:
            kind = dtype[name]
            bits = values.astype("f4").view("u4") if kind.kind == "f" else values.astype("i8").astype("u4")
            color = name, kind, bits & np.uint32(0xFF000000)
            columns |= dict(zip(("red", "green", "blue"), (bits >> _SHIFTS[:, None]).astype(np.uint8), strict=True))
        elif not name.startswith("#"):  # pypcd4's name for padding
            columns[name] = values
    return Scan.from_columns(columns, layout=Layout(header, color))


def write(path: Path, scan: Scan, suffix: str) -> None:
    """Coordinates that float32 would round are written as text, since Open3D reads binary doubles as zeros."""
    layout = scan.layout if isinstance(scan.layout, Layout) and scan.layout.header.points == len(scan) else None
    columns = dict(zip("xyz", narrowed(scan.xyz, "f4").T, strict=True))
    is_binary = columns["x"].dtype == np.float32
    if scan.rgb is not None or (layout and layout.color):
        name, kind, top = layout.color if layout and layout.color else ("rgb", np.dtype("f4"), np.uint32(0))
        rgb = np.zeros((len(scan), 3), np.uint8) if scan.rgb is None else scan.rgb
        columns[name] = ((rgb << _SHIFTS).sum(1, dtype=np.uint32) | top).view(
            "f4" if kind.kind == "f" and is_binary else "u4"
        )
    names = distinct_names((re.sub(r"\W", "_", name, flags=re.ASCII) for name in scan.fields), {*columns, "_", "rgb"})
    for name, (own_name, values) in zip(names, scan.fields.items(), strict=True):
        columns[name] = numeric(own_name, values, "PCD")
    sizes = {name: values.itemsize for name, values in columns.items()}
    if layout and layout.header.data == Encoding.ASCII and not is_binary:  # PCL wants the types that it declared
        declared = dict(zip(layout.header.fields, layout.header.size, strict=True))
        sizes |= {axis: max(4, declared.get(axis, 8)) for axis in "xyz"}
    shape = (
        {"width": len(scan)} if layout is None else layout.header.model_dump(include={"width", "height", "viewpoint"})
    )
    header = MetaData(
        fields=tuple(columns),
        size=tuple(sizes.values()),
        type=tuple(values.dtype.kind.upper() for values in columns.values()),
        count=tuple(int(np.prod(values.shape[1:])) for values in columns.values()),
        points=len(scan),
        **shape,
    )
    flat = [column for values in columns.values() for column in (values.T if values.ndim > 1 else [values])]
    with path.open("wb") as file:
        file.write(header.compose_header(Encoding.BINARY if is_binary else Encoding.ASCII).encode())
        if is_binary:
            file.write(np.rec.fromarrays(flat, header.build_dtype()).data)
        else:
            write_rows(file, flat)


FORMAT = Format(read, write)
