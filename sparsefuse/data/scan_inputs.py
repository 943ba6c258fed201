"""What a network needs of a user's scan, in metres."""

from collections.abc import Sequence
from math import isnan
from typing import NamedTuple

import numpy as np

from sparsefuse.errors import InputError, unknown
from sparsefuse.io.scan import UNITS, Scan

MAX_SCAN_EXTENT = 1e6  # metres


class ScanInputs(NamedTuple):
    """The points that have coordinates."""

    rows: np.ndarray  # int64 [n]: their places in the scan
    coord: np.ndarray  # float64 [n, 3]
    color: np.ndarray | None
    normal: np.ndarray | None
    fields: dict[str, np.ndarray]


def scan_inputs(scan: Scan, source: str, needs: Sequence[str], fields: Sequence[str], unit: str | None) -> ScanInputs:
    """`needs` holds `color` or `normal` if the scan must have them. A unit that the file states goes before `unit`."""
    if unit is not None and unit not in UNITS:
        raise unknown("unit", unit, UNITS)
    across, upward = scan.unit or (UNITS[unit or "m"],) * 2
    if isnan(across):
        raise InputError(f"{source} is in degrees of latitude and longitude: project it to metres or feet first")
    normal = scan.normals if "normal" in needs else None
    if "color" in needs and scan.rgb is None:
        reason = f": {scan.doubt}" if scan.doubt else "; all-zero colour counts as none"
        raise InputError(f"the model needs colour, and {source} has no red, green and blue fields{reason}")
    if "normal" in needs and normal is None:
        raise InputError(f"the model needs normals, and {source} has no nx, ny and nz fields")
    for name in fields:
        if not scan.find(name):
            raise InputError(f"the model needs the field '{name}', which {source} does not have")
        if scan.values(name).dtype.kind not in "fiub" or scan.values(name).ndim != 1:
            raise InputError(f"the field '{name}' of {source} must hold one number for each point")
    finite = np.isfinite(scan.xyz)
    rows = slice(None) if finite.all() else finite.all(1)
    return ScanInputs(
        np.arange(len(scan))[rows],
        scan.xyz[rows] * [across, across, upward],
        None if scan.rgb is None else scan.rgb[rows],
        None if normal is None else np.nan_to_num(normal[rows]),
        {name: scan.values(name)[rows] for name in fields},
    )
