"""PLY. The header gives a NumPy type, and NumPy reads the vertices. Faces and other elements are kept as bytes."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.chunks import Columns, scan_chunks
from sparsefuse.io.columns import Header, read_rows, write_rows
from sparsefuse.io.format import Chunking, Format
from sparsefuse.io.scan import Scan, check_count, distinct_names, narrowed, numeric

_NAMES = {
    "i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint", "f4": "float", "f8": "double"
}  # fmt: skip
_TYPES = {name: code for code, name in _NAMES.items()}
_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CRS, _UNIT = "comment crs ", "comment metres_per_unit "
# A line of over 1,024 characters crashes Open3D. No piece ends beside a space, which reading would strip.
_CRS_PIECE = re.compile(r".{1,200}(?<! )(?! )")


class _Element(NamedTuple):
    name: str
    size: int
    lines: list[str]  # its own line of the header, and its properties'


class Layout(NamedTuple):
    """What writing a PLY back needs, beside its vertices."""

    encoding: str = "binary_little_endian"
    comments: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # of the vertex's properties
    before: tuple[tuple[str, ...], bytes] = ((), b"")  # header lines and data of the elements around the vertices
    after: tuple[tuple[str, ...], bytes] = ((), b"")
    size: int = 0


def read(path: Path) -> Scan:
    with path.open("rb") as file:
        header, dtype, layout = _open_vertices(file)
        (columns,) = _vertex_blocks(file, dtype, layout, max(1, layout.size))
        layout = layout._replace(after=(layout.after[0], file.read()))
    return replace(header.scan(columns), layout=layout)


def read_chunks(path: Path, chunking: Chunking) -> Iterator[Scan]:
    with path.open("rb") as file:
        header, dtype, layout = _open_vertices(file)
        first_vertex = file.tell()

        def blocks() -> Iterator[Columns]:
            file.seek(first_vertex)
            return _vertex_blocks(file, dtype, layout, chunking.points)

        yield from scan_chunks(blocks, lambda columns: header)


def _open_vertices(file: IO[bytes]) -> tuple[Header, np.dtype, Layout]:
    """Reads up to the first vertex. The layout lacks the data that follows the vertices."""
    encoding, comments, elements = _header(file)
    position = next((number for number, element in enumerate(elements) if element.name == "vertex"), None)
    if position is None:
        raise InputError("it has no vertex element")
    earlier, vertex, later = elements[:position], elements[position], elements[position + 1 :]
    properties = [line.split(None, 2)[1:] for line in vertex.lines[1:]]
    if any(kind == "list" for kind, _ in properties):
        raise InputError("its vertices have a list property, which is not supported")
    dtype = np.dtype([(name, _type(kind, _ORDERS[encoding])) for kind, name in properties])
    stated = {key: [line.removeprefix(key) for line in comments if line.startswith(key)] for key in (_CRS, _UNIT)}
    unit = tuple(map(float, stated[_UNIT][-1].split())) if stated[_UNIT] else None
    layout = Layout(
        encoding,
        comments=tuple(line for line in comments if not line.startswith((_CRS, _UNIT))),
        names=dtype.names or (),
        before=(_lines(earlier), b"".join(_take(file, element, encoding) for element in earlier)),
        after=(_lines(later), b""),
        size=vertex.size,
    )
    metadata: dict[str, Any] = {"crs": "".join(stated[_CRS]) or None}
    if unit:
        metadata |= {"unit": unit, "height_unit": unit[1] if unit[1] != unit[0] else None}
    return Header(layout.names, metadata), dtype, layout


def _vertex_blocks(file: IO[bytes], dtype: np.dtype, layout: Layout, block_size: int) -> Iterator[Columns]:
    """The vertices' columns, `block_size` rows at a time. A file with no vertices gives one empty block."""
    if layout.encoding != "ascii":
        bytes_left = os.fstat(file.fileno()).st_size - file.tell()
        check_count(min(layout.size, bytes_left // max(1, dtype.itemsize)), layout.size)
    for start in range(0, max(1, layout.size), block_size):
        count = min(block_size, layout.size - start)
        if layout.encoding == "ascii":
            lines = _take(file, _Element("vertex", count, []), "ascii").splitlines()
            if len(lines) != count:
                check_count(start + len(lines), layout.size)
            rows = read_rows(lines, count, len(layout.names))
            yield [narrowed(column, dtype[name]) for name, column in zip(layout.names, rows.T, strict=True)]
        else:
            table = np.fromfile(file, dtype, count)
            yield [table[name].astype(dtype[name].newbyteorder("=")) for name in layout.names]


def _lines(elements: list[_Element]) -> tuple[str, ...]:
    return tuple(line for element in elements for line in element.lines)


def write(path: Path, scan: Scan, suffix: str) -> None:
    """New fields get CloudCompare's `scalar_` prefix, so that it opens them as scalar fields."""
    is_same_file = isinstance(scan.layout, Layout) and scan.layout.size == len(scan)
    layout: Layout = scan.layout if is_same_file else Layout()
    color = scan.own_rgb() if is_same_file else scan.rgb
    columns = dict(zip("xyz", narrowed(scan.xyz, "f4").T, strict=True))
    columns |= {} if color is None else dict(zip(("red", "green", "blue"), color.T, strict=True))
    fields = scan.flat_fields()
    plain_names = (re.sub(r"\s", "_", name) for name in fields)
    kept_names = {*layout.names, "nx", "ny", "nz", "alpha"} - {*columns}
    names = distinct_names(name if name in kept_names else f"scalar_{name}" for name in plain_names)
    for column_name, (name, values) in zip(names, fields.items(), strict=True):
        values = numeric(name, values, "PLY")
        if values.dtype.str[1:] not in _NAMES:
            if values.max(initial=0) > 2**53 or values.min(initial=0) < -(2**53):
                raise InputError(f"PLY cannot hold the 64-bit integers of the field '{name}'")
            values = narrowed(values.astype("f8"), "i4")
        columns[column_name] = values
    comments = list(layout.comments)
    if scan.crs:
        comments += [_CRS + piece for piece in _CRS_PIECE.findall(" ".join(scan.crs.split()))]
    if scan.unit:
        comments.append(_UNIT + " ".join(map(str, scan.unit)))
    header = [
        "ply", f"format {layout.encoding} 1.0", *comments,
        *layout.before[0], f"element vertex {len(scan)}",
        *(f"property {_NAMES[values.dtype.str[1:]]} {name}" for name, values in columns.items()),
        *layout.after[0], "end_header\n",
    ]  # fmt: skip
    with path.open("wb") as file:
        file.write("\n".join(header).encode("utf-8", "surrogateescape") + layout.before[1])
        if layout.encoding == "ascii":
            write_rows(file, [narrowed(values, "f8") for values in columns.values()])
        else:
            dtype = [(name, values.dtype.newbyteorder(_ORDERS[layout.encoding])) for name, values in columns.items()]
            file.write(np.rec.fromarrays(list(columns.values()), dtype).data)
        file.write(layout.after[1])


def _header(file: IO[bytes]) -> tuple[str, list[str], list[_Element]]:
    lines = (line.decode("utf-8-sig", "surrogateescape").strip() for line in iter(lambda: file.readline(1 << 16), b""))
    if next(filter(None, lines), "").lower() != "ply":
        raise InputError("it does not start with 'ply'")
    encoding = ""
    comments: list[str] = []
    elements: list[_Element] = []
    for line in islice(filter(None, lines), 100_000):
        word, *rest = line.lower().split()
        if word == "end_header" and encoding in _ORDERS:
            return encoding, comments, elements
        if word == "format":
            encoding = rest[0]
        elif word == "element" and rest[1].isdecimal():
            elements.append(_Element(rest[0], int(rest[1]), [line]))
        elif word == "property":
            elements[-1].lines.append(line)
        else:
            comments.append(line)
    raise InputError("its header is cut off, or states no known format")


def _type(name: str, order: Any) -> np.dtype:
    return np.dtype(_TYPES.get(name.lower(), name.lower())).newbyteorder(order)


def _take(file: IO[bytes], element: _Element, encoding: str) -> bytes:
    """An element's data. Only a list's own length says where its row ends."""
    if encoding == "ascii":
        return b"".join(islice((line for line in file if line.strip()), element.size))
    order, out = _ORDERS[encoding], BytesIO()
    types = [[_type(word, order) for word in line.split()[1:-1] if word != "list"] for line in element.lines[1:]]
    for _ in range(element.size if types else 0):
        for first, *item in types:
            out.write(value := file.read(first.itemsize))
            if len(value) < first.itemsize:
                raise InputError(f"it is cut off inside its {element.name} element")
            out.write(file.read(int(np.frombuffer(value, first)[0]) * item[0].itemsize) if item else b"")
    return out.getvalue()


FORMAT = Format(read, write, read_chunks)
