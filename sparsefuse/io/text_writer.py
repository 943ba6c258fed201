"""Writing text scans."""

import csv
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from io import StringIO
from math import isclose, isnan
from pathlib import Path
from typing import IO

import numpy as np

from sparsefuse.io.columns import write_rows
from sparsefuse.io.files import companions
from sparsefuse.io.scan import UNITS, Scan, distinct_names

_PTS_INTENSITIES = -2048, 2047


def write_chunks(path: Path, scans: Iterable[Scan], count: int | None, suffix: str) -> None:
    """CSV and TSV have a plain header, PTS has only the `count`, and the others have CloudCompare's header."""
    if suffix == ".pts":
        return _write_pts(path, scans, count)
    separator = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    with path.open("wb") as file:
        for scan in scans:
            columns = dict(zip(_axis_names(scan), scan.xyz.T, strict=True))
            if (color := scan.own_rgb()) is not None:
                columns |= dict(zip("RGB", color.T, strict=True))
            fields = scan.flat_fields()
            _append(file, columns | dict(zip(distinct_names(fields, columns), fields.values(), strict=True)), separator)
        if file.tell() == 0:
            _append(file, dict.fromkeys("XYZ", np.empty(0)), separator)


def _write_pts(path: Path, scans: Iterable[Scan], count: int | None) -> None:
    """Rows of x y z, then an intensity, then a colour, since its readers take no more. Other fields go beside it."""
    with ExitStack() as stack:
        file, companion = stack.enter_context(path.open("wb")), None
        file.write(f"{count}\n".encode())
        for scan in scans:
            fields, columns = scan.flat_fields(), list(scan.xyz.T)
            intensity = fields.get(scan.find("intensity") or "")
            if intensity is not None and intensity.dtype.kind in "fiu":
                columns.append(np.nan_to_num(intensity.astype(np.float64)).clip(*_PTS_INTENSITIES))
            elif scan.rgb is not None:
                columns.append(np.zeros(len(scan), np.uint8))
            write_rows(file, columns + ([] if scan.rgb is None else list(scan.rgb.T)))
            if fields:
                companion = companion or stack.enter_context(companions(path)[0].open("wb"))
                _append(companion, fields, ",")


def _append(file: IO[bytes], columns: Mapping[str, np.ndarray], separator: str) -> None:
    """With a header, if these are the file's first rows."""
    if file.tell() == 0:
        csv.writer(header := StringIO(), delimiter=separator, lineterminator="\n").writerow(columns)
        file.write((("//" if separator == " " else "") + header.getvalue()).encode())
    write_rows(file, list(columns.values()), separator)


def _axis_names(scan: Scan) -> list[str]:
    """With their units, unless those are all metres or not known."""
    horizontal, height = scan.unit or (1.0, scan.height_unit or 1.0)
    if horizontal == height == 1:
        return list("XYZ")

    def named(axis: str, size: float) -> str:
        return next((f"{axis}[{name}]" for name, known in UNITS.items() if isclose(size, known)), axis)

    if isnan(horizontal):
        return ["lon", "lat", named("Z", height)]
    return [*(named(axis, horizontal) if scan.unit else axis for axis in "XY"), named("Z", height)]
