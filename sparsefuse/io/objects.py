"""Scans from what a Python caller holds: arrays, tensors and Open3D clouds."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sparsefuse.errors import InputError
from sparsefuse.io.arrays import from_array
from sparsefuse.io.files import read
from sparsefuse.io.scan import Scan


def as_scan(source: Any, rgb: Any = None, fields: Mapping[str, Any] | None = None) -> Scan:
    """`rgb` and `fields` go before the source's own, which is not changed."""
    if isinstance(source, str | Path):
        scan = read(source)
    elif isinstance(source, Scan):
        scan = source
    elif type(source).__module__.startswith("open3d"):
        scan = _from_open3d(source)
    else:
        try:
            scan = from_array(_array(source))
        except InputError as error:
            raise InputError(f"cannot use the {type(source).__name__}: {error}") from None
    added = {name: _array(values) for name, values in (fields or {}).items()}
    return replace(scan, rgb=scan.rgb if rgb is None else _array(rgb), fields=scan.fields | added)


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _from_open3d(cloud: Any) -> Scan:
    if type(cloud).__name__ != "PointCloud":
        raise InputError(f"an Open3D scan must be a PointCloud, not a {type(cloud).__name__}")
    if hasattr(cloud, "point"):  # the tensor interface
        arrays = {name: cloud.point[name].cpu().numpy() for name in cloud.point}
    else:
        arrays = {"positions": cloud.points, "colors": cloud.colors, "normals": cloud.normals}
        arrays = {name: np.asarray(values) for name, values in arrays.items() if len(values)}
    xyz, rgb, normals = (
        arrays.pop("positions", np.empty((0, 3))),
        arrays.pop("colors", None),
        arrays.pop("normals", None),
    )
    fields = {name: values[:, 0] if values.shape[1:] == (1,) else values for name, values in arrays.items()}
    return Scan(xyz, rgb, fields | ({} if normals is None else dict(zip(("nx", "ny", "nz"), normals.T, strict=True))))
