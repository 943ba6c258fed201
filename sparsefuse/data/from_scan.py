"""From a file's scan to a cloud that holds what a model reads, in metres."""

from math import isnan

import numpy as np

from sparsefuse.data.cloud import Cloud, field_name
from sparsefuse.data.features import Inputs, missing_input
from sparsefuse.errors import InputError, unknown
from sparsefuse.io.scan import UNITS, Scan


def scan_to_cloud(scan: Scan, source: str, inputs: Inputs, unit: str | None) -> Cloud:
    """The points that have coordinates, with `index` as their rows in the scan. A stated unit goes before `unit`."""
    if unit is not None and unit not in UNITS:
        raise unknown("unit", unit, UNITS)
    horizontal, vertical = scan.unit or (UNITS[unit or "m"],) * 2
    if isnan(horizontal):
        raise InputError(f"{source} is in degrees of latitude and longitude: project it to metres or feet first")
    cloud = Cloud(coord=scan.xyz * [horizontal, horizontal, vertical], index=np.arange(len(scan)))
    for name in (*inputs.required, *inputs.optional):
        if (values := _attribute(scan, name, source)) is not None:
            cloud[name] = values
        elif name in inputs.required:
            why_no_color = f": {scan.doubt}" if scan.doubt else "; all-zero colour counts as none"
            raise missing_input(name, source, why_no_color if name == "color" else "")
    is_finite = np.isfinite(scan.xyz)
    return cloud if is_finite.all() else cloud.take(is_finite.all(1))


def _attribute(scan: Scan, name: str, source: str) -> np.ndarray | None:
    if name == "color":
        return scan.rgb
    if name == "normal":
        return None if (normals := scan.normals) is None else np.nan_to_num(normals)
    field = field_name(name)
    values = scan.get(field)
    if values is not None and values.dtype.kind not in "fiub":
        raise InputError(f"the field '{field}' of {source} must hold numbers")
    return values
