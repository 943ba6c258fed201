"""Rooms from the NumPy arrays that other projects' scripts leave."""

from pathlib import Path

import numpy as np

from sparsefuse.data.room import Room
from sparsefuse.data.sample import IGNORE
from sparsefuse.errors import InputError


def read_array(file: Path, width: int) -> np.ndarray:
    try:
        array = np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"'{file}' is cut off or is not a NumPy array of numbers: {error}") from None
    array = array[:, None] if array.ndim == 1 else array
    if array.shape[1:] != (width,) or array.dtype.kind not in "fiu":
        raise InputError(f"'{file}' must hold numbers, [N, {width}], not {array.dtype} {list(array.shape)}")
    return np.asarray(array)


def read_pointcept(classes: int, name: str, files: tuple[Path, ...]) -> Room:
    """Pointcept's layout: `coord.npy`, `color.npy`, and any of `normal.npy` and a file of labels."""
    coord_file, color_file, *others = files
    normal_file = next((file for file in others if file.stem.lower() == "normal"), None)
    label_file = next((file for file in others if file != normal_file), None)
    arrays = {file: read_array(file, 1 if file == label_file else 3) for file in files}
    if len({len(array) for array in arrays.values()}) > 1:
        sizes = ", ".join(f"{len(array)} in {file.name}" for file, array in arrays.items())
        raise InputError(f"the arrays in '{coord_file.parent}' differ in length: {sizes}")
    coord, color = arrays[coord_file], checked_color(arrays[coord_file], coord_file, arrays[color_file], color_file)
    label = checked_labels(arrays[label_file][:, 0], classes, label_file) if label_file else IGNORE
    return Room.from_arrays(name, coord, color, label, np.nan_to_num(arrays[normal_file]) if normal_file else None)


def checked_color(coord: np.ndarray, coord_file: Path, color: np.ndarray, color_file: Path) -> np.ndarray:
    """`color` in 0-255, once both arrays are found sound."""
    for valid, file, fault in (
        (np.isfinite(coord), coord_file, "a NaN or infinite coordinate"),
        ((color >= 0) & (color <= 255), color_file, "a colour outside 0-255"),
    ):
        if not valid.all():
            raise InputError(f"'{file}' has {fault} at point {valid.all(1).argmin() + 1}")
    return (color * 255).round() if color.size and color.max() <= 1 and (color % 1).any() else color


def checked_labels(label: np.ndarray, classes: int, file: Path) -> np.ndarray:
    if (stray := ~np.isin(label, np.arange(IGNORE, classes))).any():
        raise InputError(f"'{file}' has the label {label[stray][0]:g}, outside 0-{classes - 1} and {IGNORE}")
    return label
