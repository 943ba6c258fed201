"""`sparsefuse view`: a labelled scan in Open3D's window."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import to_hex
from rich.console import Console
from rich.text import Text

from sparsefuse import io
from sparsefuse.errors import InputError
from sparsefuse.inference.picture import palette_for


def view(path: str | Path, field: str = "prediction") -> None:
    open3d, cloud = _open3d(), colored_cloud(path, field)
    window = open3d.visualization.Visualizer()
    if not window.create_window(Path(path).name):
        raise InputError("Open3D cannot open a window here: look at the PNG beside the scan, or use CloudCompare")
    window.add_geometry(cloud)
    window.run()
    window.destroy_window()


def colored_cloud(path: str | Path, field: str) -> Any:
    """The scan with a colour for each value of `field`, whose legend is printed."""
    scan, open3d = io.read(path), _open3d()
    if not (finite := np.isfinite(scan.xyz).all(1)).any():
        raise InputError(f"'{path}' has no points to show")
    values, numbers = np.unique(scan.values(field)[finite], return_inverse=True)
    if len(values) > 60:
        raise InputError(f"the field '{field}' has {len(values):,} values, too many for labels")
    colors, xyz = palette_for(values.tolist() if values.dtype.kind in "fiu" else range(len(values))), scan.xyz[finite]
    swatches = (Text.assemble(("■ ", to_hex(color)), str(value)) for value, color in zip(values, colors, strict=False))
    Console().print(*swatches, sep="   ")
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(xyz - xyz.mean(0)))  # GL draws in float32
    cloud.colors = open3d.utility.Vector3dVector(colors[numbers])
    return cloud


def _open3d() -> Any:
    try:
        return import_module("open3d")
    except (ImportError, OSError) as error:
        raise InputError(
            f"Open3D does not load ({error}): run `pip install 'sparsefuse[open3d]'`; it also needs libGL and libusb"
        ) from None
