"""`sparsefuse info`: a scan's extent, density, fields and labels."""

import re
from collections import Counter, defaultdict
from math import isclose, isnan
from pathlib import Path

import numpy as np
from rich.table import Column, Table
from rich.text import Text

from sparsefuse.io.files import read_chunks
from sparsefuse.io.scan import UNITS

_LABEL = re.compile("class|label|predict|segment|semantic|categor|^column_", re.IGNORECASE)
_QUOTED = re.compile('"(.+?)"')
_MAX_LABELS = 256


def summarize(path: Path) -> list[Text | Table]:
    count, positions, types = 0, [], {}
    extremes: dict[str, list] = defaultdict(list)
    labels: dict[str, Counter] = defaultdict(Counter)
    usable, has_color, unit, crs, doubt = 0, False, None, None, ""
    for scan in read_chunks(path):
        xyz = scan.xyz[np.isfinite(scan.xyz).all(1)]
        count, usable, unit, crs, doubt = count + len(scan), usable + len(xyz), scan.unit, scan.crs, scan.doubt
        has_color |= scan.rgb is not None
        positions.append(xyz[:: 1 + len(xyz) // 50_000, :2].copy())
        for name, values in (dict(zip("xyz", xyz.T, strict=True)) | scan.flat_fields()).items():
            types[name] = "text" if values.dtype.kind in "US" else values.dtype.name
            if values.dtype.kind in "fiu" and len(values := values[np.isfinite(values)]):
                extremes[name] += [values.min(), values.max()]
            if _LABEL.search(name) and len(labels[name]) <= _MAX_LABELS:
                found, counts = (part[: _MAX_LABELS + 1].tolist() for part in np.unique(values, return_counts=True))
                labels[name].update(dict(zip(found, counts, strict=True)))

    name = next((name for name, size in UNITS.items() if unit and isclose(size, unit[0])), "unit")
    lines = [f"{path}: {count:,} points", f"Unit: {_unit_text(unit, name)}"]
    if usable < count:
        lines[0] += f", {count - usable:,} of them without coordinates"
    lines.append(f"Colour: {'yes' if has_color else doubt or 'none'}")
    if crs:
        lines.append(f"CRS: {named[1] if (named := _QUOTED.search(crs)) else crs}")
    if usable:
        lines.append("Extent: " + " × ".join(f"{max(extremes[axis]) - min(extremes[axis]):,.6g}" for axis in "xyz"))
        if area := _area(np.concatenate(positions)):
            lines.append(f"Density: {usable / area:,.4g} points on a square {name}, seen from above")
    fields = Table("field", "type", "from", "to")
    for field, kind in types.items():
        fields.add_row(
            Text(field), kind, *(f"{end(extremes[field]):.10g}" if extremes[field] else "" for end in (min, max))
        )
    tables = [fields] if count else []
    for field, tally in labels.items():
        if 0 < len(tally) <= _MAX_LABELS:
            tables.append(Table(Column(Text(field)), "points", "%"))
            for value, points in sorted(tally.items()):
                tables[-1].add_row(Text(str(value)), f"{points:,}", f"{100 * points / count:.1f}")
    return [*map(Text, lines), *tables]


def _unit_text(unit: tuple[float, float] | None, name: str) -> str:
    if unit is None:
        return "not stated"
    if isnan(unit[0]):
        return "degrees"
    return name if name in UNITS else f"{unit[0]} m"


def _area(xy: np.ndarray) -> float:
    """The area that the points cover: that of the occupied cells, in a lattice with about 16 points to the cell."""
    cells, sides = max(1, int((len(xy) / 16) ** 0.5)), np.ptp(xy, axis=0)
    return float(np.count_nonzero(np.histogramdd(xy, cells)[0]) * sides.prod() / cells**2)
