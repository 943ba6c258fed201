"""E57, through pye57. The scans of a file are joined, each moved by its pose."""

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
    if header.has_pose():
        xyz = xyz @ header.rotation_matrix.T + header.translation
    xyz[values.pop(state, np.zeros(len(xyz))) != 0] = np.nan
    columns = dict(zip("xyz", xyz.T, strict=True))
    if (
        set(_COLOR) <= set(values)
        and (rgb := to_rgb(np.column_stack([values.pop(name) for name in _COLOR]))) is not None
    ):
        columns |= dict(zip(("red", "green", "blue"), rgb.T, strict=True))
    return columns | values


FORMAT = Format(read)
