"""Rooms from the NumPy arrays that other projects' scripts leave."""

from pathlib import Path

import numpy as np

from sparsefuse.data.cloud import IGNORE, Cloud, check_labels
from sparsefuse.data.room import make_room_cloud
from sparsefuse.errors import InputError


def read_pointnet(num_classes: int, file: Path) -> Cloud:
    """PointNet's layout: `Area_N_room.npy`, [N, 7] as x y z r g b label."""
    table = _read_array(file, 7)
    check_labels(table[:, 6], num_classes, f"'{file}'")
    return make_room_cloud(f"'{file}'", table[:, :3], table[:, 3:6], table[:, 6])


def read_pointcept(num_classes: int, coord_file: Path, color_file: Path, *others: Path) -> Cloud:
    """Pointcept's layout: `coord.npy`, `color.npy`, and any of `normal.npy` and a file of labels."""
    normal_file = next((file for file in others if file.stem.lower() == "normal"), None)
    label_file = next((file for file in others if file != normal_file), None)
    arrays = {file: _read_array(file, 1 if file == label_file else 3) for file in (coord_file, color_file, *others)}
    source = f"'{coord_file.parent}'"
    if len({len(array) for array in arrays.values()}) > 1:
        sizes = ", ".join(f"{len(array)} in {file.name}" for file, array in arrays.items())
        raise InputError(f"the arrays in {source} differ in length: {sizes}")
    if label_file:
        check_labels(arrays[label_file], num_classes, f"'{label_file}'")
    label = arrays[label_file][:, 0] if label_file else IGNORE
    normal = arrays[normal_file] if normal_file else None
    return make_room_cloud(source, arrays[coord_file], arrays[color_file], label, normal)


def _read_array(file: Path, width: int) -> np.ndarray:
    try:
        array = np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"'{file}' is cut off or is not a NumPy array of numbers: {error}") from None
    array = array[:, None] if array.ndim == 1 else array
    if array.shape[1:] != (width,) or array.dtype.kind not in "fiu":
        raise InputError(f"'{file}' must hold numbers, [N, {width}], not {array.dtype} {list(array.shape)}")
    return np.asarray(array, order="F")
