"""From a file's scan to a cloud that holds what a model reads, in level metres."""

from collections.abc import Collection

import numpy as np

from sparsefuse.data.cloud import Cloud, field_name
from sparsefuse.data.coordinates import Frame
from sparsefuse.data.features import Inputs, missing_input
from sparsefuse.errors import InputError
from sparsefuse.io.asprs import FLAG_FIELDS, is_flagged
from sparsefuse.io.scan import Scan, as_numbers


def wanted_fields(inputs: Inputs) -> list[str]:
    """What `scan_to_cloud` reads of a file."""
    return [*inputs.fields, *FLAG_FIELDS]


def scan_to_cloud(scan: Scan, source: str, inputs: Inputs, frame: Frame, noise_codes: Collection[int]) -> Cloud:
    """The points that have coordinates and are neither withheld nor noise, with `index` as their rows in the scan."""
    cloud = Cloud(coord=frame.to_metres(scan.xyz), index=np.arange(len(scan)))
    for name in (*inputs.required, *inputs.optional):
        if (values := _attribute(scan, name, source)) is not None:
            cloud[name] = frame.level(values) if name == "normal" else values
        elif name in inputs.required:
            why_no_color = f": {scan.doubt}" if scan.doubt else "; all-zero colour counts as none"
            raise missing_input(name, source, why_no_color if name == "color" else "")
    is_finite, is_left_out = np.isfinite(cloud.coord), is_flagged(scan, noise_codes)
    return cloud if is_finite.all() and not is_left_out.any() else cloud.take(is_finite.all(1) & ~is_left_out)


def _attribute(scan: Scan, name: str, source: str) -> np.ndarray | None:
    if name == "color":
        return scan.rgb
    if name == "normal":
        return None if (normals := scan.normals) is None else np.nan_to_num(normals)
    field = field_name(name)
    if (values := scan.get(field)) is not None and (values := as_numbers(values)).dtype.kind not in "fiub":
        raise InputError(f"the field '{field}' of {source} must hold numbers")
    return values
