"""E57, through pye57. The scans of a file are joined, each moved by its pose."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.format import Format
from sparsefuse.io.scan import MAX_POINTS, Scan, check_count, to_rgb

_CARTESIAN = ["cartesianX", "cartesianY", "cartesianZ"]
_SPHERICAL = ["sphericalRange", "sphericalAzimuth", "sphericalElevation"]
_COLOR = ["colorRed", "colorGreen", "colorBlue"]


def read(path: Path) -> Scan:
    try:
        pye57 = import_module("pye57")
    except ImportError:
        raise InputError("E57 needs an extra: run `pip install 'sparsefuse[e57]'`") from None
    try:
        image = pye57.libe57.ImageFile(str(path), "r")
        try:
            headers = [pye57.ScanHeader(node) for node in image.root()["data3D"]]
            stated = sum(header.point_count for header in headers)
            check_count(min(stated, MAX_POINTS, 8 * path.stat().st_size), stated)
            parts = [_read_scan(pye57.libe57, image, header) for header in headers if header.point_count]
            crs = image.root()["coordinateMetadata"].value() if image.root().isDefined("coordinateMetadata") else ""
        finally:
            image.close()
    except pye57.libe57.E57Exception as error:
        raise InputError(f"it is cut off or damaged: {str(error).strip().splitlines()[0]}") from None
    if not parts:
        return Scan(np.empty((0, 3)))
    columns = {
        name: np.concatenate([part.get(name, np.zeros(len(part["x"]), np.uint8)) for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part)
    }
    if len(parts) > 1:
        columns["scan_index"] = np.repeat(np.arange(len(parts), dtype=np.uint16), [len(part["x"]) for part in parts])
    return Scan.from_columns(columns, unit=(1.0, 1.0), crs=crs or None)


def _read_scan(library: Any, image: Any, header: Any) -> dict[str, np.ndarray]:
    """Every field is read as a double: pye57's own reader drops invalid rows, and fails on 16-bit colour."""
    numbers = (library.FloatNode, library.IntegerNode, library.ScaledIntegerNode)
    prototype = library.StructureNode(header.points.prototype())
    values = {
        name: np.empty(header.point_count) for name in header.point_fields if isinstance(prototype[name], numbers)
    }
    buffers = library.VectorSourceDestBuffer()
    for name, array in values.items():
        buffers.append(library.SourceDestBuffer(image, name, array, len(array), True, True))
    reader = header.points.reader(buffers)
    count = reader.read()
    reader.close()
    check_count(count, header.point_count)

    if _CARTESIAN[0] in values:
        xyz, state = np.column_stack([values.pop(name) for name in _CARTESIAN]), "cartesianInvalidState"
    else:
        distance, azimuth, elevation = (values.pop(name) for name in _SPHERICAL)
        across, state = distance * np.cos(elevation), "sphericalInvalidState"
        xyz = np.column_stack([across * np.cos(azimuth), across * np.sin(azimuth), distance * np.sin(elevation)])
    if rotation := _numbers(header.node, "pose/rotation", "wxyz"):
        xyz = xyz @ _rotation_matrix(np.array(rotation)).T
    xyz += _numbers(header.node, "pose/translation", "xyz") or 0
    xyz[values.pop(state, np.zeros(len(xyz))) != 0] = np.nan
    columns = dict(zip("xyz", xyz.T, strict=True))
    if set(_COLOR) <= set(values):
        color = np.column_stack([values.pop(name) for name in _COLOR])
        if (rgb := _to_rgb(color, _color_range(header.node, prototype[_COLOR[0]]))) is not None:
            columns |= dict(zip(("red", "green", "blue"), rgb.T, strict=True))
    return columns | values


def _numbers(scan: Any, path: str, names: Iterable[str]) -> list[float] | None:
    """The children of a scan's node by name, since a file may hold them in any order. None if one is missing."""
    node = scan
    for step in path.split("/"):
        if not node.isDefined(step):
            return None
        node = node[step]
    if not all(map(node.isDefined, names)):
        return None
    return [getattr(node[name], "scaledValue", node[name].value)() for name in names]


def _rotation_matrix(quaternion: np.ndarray) -> np.ndarray:
    """From w, x, y and z. Some programs write all zeros for no rotation."""
    w, x, y, z = quaternion / (np.linalg.norm(quaternion) or 1)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def _color_range(scan: Any, channel: Any) -> list[float]:
    """The lowest and highest value that the scan declares, or else that its type of a channel has."""
    stated = _numbers(scan, "colorLimits", ("colorRedMinimum", "colorRedMaximum"))
    return stated or [
        getattr(channel, f"scaled{end.title()}", getattr(channel, end))() for end in ("minimum", "maximum")
    ]


def _to_rgb(color: np.ndarray, declared: list[float]) -> np.ndarray | None:
    """By the declared range, unless the values leave it, or it is only that of a type too wide to mean anything."""
    low, high = declared
    is_8_bits_in_16 = high == 65535 and color.max() <= 255
    if low <= color.min() and color.max() <= high <= 65535 and low < high and not is_8_bits_in_16:
        return to_rgb(((color - low) * (255 / (high - low))).round().astype(np.uint8))
    return to_rgb(color)


FORMAT = Format(read)
