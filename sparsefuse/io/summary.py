"""`sparsefuse info`: the extent, density, fields and labels of a scan, or of a folder of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import isclose, isnan
from pathlib import Path

import numpy as np
from rich.table import Column, Table
from rich.text import Text

from sparsefuse.errors import InputError
from sparsefuse.io.files import read_chunks
from sparsefuse.io.scan import UNITS, Scan

_LABEL = re.compile("class|label|predict|segment|semantic|categor|^column_", re.IGNORECASE)
_QUOTED = re.compile('"(.+?)"')
_MAX_LABELS = 256


def summarize(title: Path, files: Sequence[Path]) -> list[Text | Table]:
    """The files as one. Of several, one that cannot be read is named and left out."""
    totals, failures = _Totals(), []
    for file in files:
        try:
            totals.add_file(file)
        except (InputError, OSError) as error:
            if len(files) == 1:
                raise
            failures.append(f"Left out: {error}")
    return [*map(Text, totals.lines(title, len(files) - len(failures)) + failures), *totals.tables()]


class _Totals:
    def __init__(self) -> None:
        self.count, self.usable, self.area = 0, 0, 0.0
        self.types: dict[str, str] = {}
        self.extremes: dict[str, list] = defaultdict(list)
        self.labels: dict[str, Counter] = defaultdict(Counter)
        self.facts: dict[str, Counter[str]] = defaultdict(Counter)  # how many files have each unit, colour and CRS

    def add_file(self, path: Path) -> None:
        own, positions, facts = _Totals(), [np.empty((0, 2))], {}
        for scan in read_chunks(path):
            xyz = scan.xyz[np.isfinite(scan.xyz).all(1)]
            own.count, own.usable, facts = own.count + len(scan), own.usable + len(xyz), _facts(scan)
            positions.append(xyz[:: 1 + len(xyz) // 50_000, :2].copy())
            for name, values in (dict(zip("xyz", xyz.T, strict=True)) | scan.flat_fields()).items():
                own._add_column(name, values)
        self.count, self.usable = self.count + own.count, self.usable + own.usable
        self.area += _area(np.concatenate(positions)) if own.usable else 0
        self.types |= own.types
        for name, fact in facts.items():
            self.facts[name][fact] += 1
        for name in own.types:
            self.extremes[name] += own.extremes[name]
            self.labels[name] += own.labels[name]

    def _add_column(self, name: str, values: np.ndarray) -> None:
        self.types[name] = "text" if values.dtype.kind in "US" else values.dtype.name
        if values.dtype.kind in "fiu" and len(values := values[np.isfinite(values)]):
            self.extremes[name] += [values.min(), values.max()]
        if _LABEL.search(name) and len(self.labels[name]) <= _MAX_LABELS:
            found, counts = (part[: _MAX_LABELS + 1].tolist() for part in np.unique(values, return_counts=True))
            self.labels[name].update(dict(zip(found, counts, strict=True)))

    def lines(self, title: Path, num_files: int) -> list[str]:
        lines = [f"{title}: {self.count:,} points" + (f" in {num_files:,} files" if num_files > 1 else "")]
        if self.usable < self.count:
            lines[0] += f", {self.count - self.usable:,} of them without coordinates"
        for name, tally in self.facts.items():
            each = (f"{fact} ({files:,} of the files)" for fact, files in tally.most_common())
            lines.append(f"{name}: {'; '.join(each if len(tally) > 1 else tally)}")
        if self.usable and len(self.facts["Unit"]) == len(self.facts["CRS"]) == 1:
            sides = (max(self.extremes[axis]) - min(self.extremes[axis]) for axis in "xyz")
            lines.append("Extent: " + " × ".join(f"{side:,.6g}" for side in sides))
            unit = next(iter(self.facts["Unit"])).partition(",")[0]
            if self.area and unit != "degrees":
                square = unit if unit in UNITS else "unit"
                lines.append(f"Density: {self.usable / self.area:,.4g} points on a square {square}, seen from above")
        return lines

    def tables(self) -> list[Table]:
        fields = Table("field", "type", "from", "to")
        for name, kind in self.types.items():
            extremes = self.extremes[name]
            fields.add_row(Text(name), kind, *(f"{end(extremes):.10g}" if extremes else "" for end in (min, max)))
        tables = [fields] if self.count else []
        for name, tally in self.labels.items():
            if 0 < len(tally) <= _MAX_LABELS:
                tables.append(Table(Column(Text(name)), "points", "%"))
                for value in sorted(tally, key=lambda value: (isinstance(value, str), value)):
                    tables[-1].add_row(Text(str(value)), f"{tally[value]:,}", f"{100 * tally[value] / self.count:.1f}")
        return tables


def _facts(scan: Scan) -> dict[str, str]:
    unit = _unit_name(scan.unit[0]) if scan.unit else "not stated"
    if scan.height_unit and _unit_name(scan.height_unit) != unit:
        unit += f", with heights in {_unit_name(scan.height_unit)}"
    crs = named[1] if (named := _QUOTED.search(scan.crs or "")) else scan.crs or "none"
    return {"Unit": unit, "Colour": "yes" if scan.rgb is not None else scan.doubt or "none", "CRS": crs}


def _unit_name(metres: float) -> str:
    known = (name for name, size in UNITS.items() if isclose(size, abs(metres)))
    return "degrees" if isnan(metres) else next(known, f"{metres} m")


def _area(xy: np.ndarray) -> float:
    """The area that the points cover: that of the occupied cells, in a lattice with about 16 points to the cell."""
    cells, sides = max(1, int((len(xy) / 16) ** 0.5)), np.ptp(xy, axis=0)
    return float(np.count_nonzero(np.histogramdd(xy, cells)[0]) * sides.prod() / cells**2)
