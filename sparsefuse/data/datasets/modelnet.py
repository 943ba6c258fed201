"""ModelNet40 and ModelNet10: OFF meshes, resampled text or HDF5. Their test split is the one that is held out."""

import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsefuse import io
from sparsefuse.data.cache import cached_shapes
from sparsefuse.data.cloud import Cloud
from sparsefuse.data.datasets.base import ShapeDataset, Split, official_coverage
from sparsefuse.data.datasets.folders import entries_by_name, list_folder, locate, read_names
from sparsefuse.data.lazy import LazySequence
from sparsefuse.data.shapes import make_shape
from sparsefuse.errors import InputError, unknown
from sparsefuse.io.files import read_surface
from sparsefuse.process import cache_root
from sparsefuse.registry import register
from sparsefuse.validation import PositiveInt, validated

_PROBED_TABLES = 100


class _Layout(NamedTuple):
    files: dict[str, list[Path]]  # by split
    names: Path | None = None  # the list that an HDF5 file's labels count in


@register("dataset")
class ModelNet40(ShapeDataset):
    """`points` are kept of each shape: sampled from a mesh with their normals, or the first of a file's own.

    The meshes have z up, and their usual text and HDF5 copies have y up. With `upright`, every layout gives z up.
    """

    classes: tuple[str, ...] = (
        "airplane", "bathtub", "bed", "bench", "bookshelf", "bottle", "bowl", "car", "chair", "cone", "cup", "curtain",
        "desk", "door", "dresser", "flower_pot", "glass_box", "guitar", "keyboard", "lamp", "laptop", "mantel",
        "monitor", "night_stand", "person", "piano", "plant", "radio", "range_hood", "sink", "sofa", "stairs", "stool",
        "table", "tent", "toilet", "tv_stand", "vase", "wardrobe", "xbox",
    )  # fmt: skip
    official = 2468

    @validated
    def __init__(
        self, root: str | Path, points: PositiveInt = 4096, cache: str | Path | None = None, upright: bool = True
    ) -> None:
        self.name, self.points, self.cache, self.upright = type(self).__name__, points, cache_root(cache), upright
        self.root = Path(root).expanduser()
        download = f"Unzip {self.name}.zip from https://modelnet.cs.princeton.edu"
        layout = locate(self.root, self._find_layout, self.name, download)
        self._files, self._names = layout.files, read_names(layout.names) if layout.names else list(self.classes)

    def shapes(self, split: Split) -> Sequence[Cloud]:
        name = "test" if split == "val" else split
        if not self._files[name]:
            raise InputError(f"'{self.root}' has no {name} shapes")
        settings = self.points, self.classes, self._names
        shapes = cached_shapes(self._files[name], self._read, self.cache / "modelnet", settings)
        is_mesh = self._files[name][0].suffix.lower() == ".off"
        if self.upright and not is_mesh and _has_y_up(shapes, self.classes.index("table")):
            return LazySequence(_with_z_up, shapes)
        return shapes

    def coverage(self, scored: int) -> str:
        return official_coverage(scored, self.official, "test shapes")

    def _find_layout(self, root: Path) -> _Layout | None:
        inside, splits = entries_by_name(root), ("train", "test")
        tables = [file for name, file in inside.items() if name.endswith((".h5", ".hdf5"))]
        prefix = self.name.lower()
        if tables:
            files = {split: [file for file in tables if split in file.name.lower()] for split in splits}
            return _Layout(files, inside.get("shape_names.txt"))
        if f"{prefix}_test.txt" in inside:
            return _Layout({split: list(_listed(root, inside.get(f"{prefix}_{split}.txt"))) for split in splits})
        files = {split: [] for split in splits}
        for category in inside.values():
            for split, folder in entries_by_name(category).items():
                if split in splits:
                    files[split] += [file for file in list_folder(folder) if file.suffix.lower() == ".off"]
        return _Layout(files) if any(files.values()) else None

    def _read(self, file: Path) -> Iterator[Cloud]:
        if file.suffix.lower() == ".off":
            scan = read_surface(file, self.points, zlib.crc32(file.name.lower().encode()))
            yield make_shape(f"'{file}'", self._category(file.parents[1].name, file), scan.xyz, scan.normals)
        elif file.suffix.lower() == ".txt":
            scan, first = io.read(file), slice(self.points)
            normals = np.column_stack([*scan.fields.values()])[first] if len(scan.fields) == 3 else None
            yield make_shape(f"'{file}'", self._category(file.parent.name, file), scan.xyz[first], normals)
        else:
            yield from self._read_hdf5(file)

    def _read_hdf5(self, file: Path) -> Iterator[Cloud]:
        import h5py  # only this layout needs it, and it is slow to load

        try:
            with h5py.File(file) as table:
                coords, labels = table["data"][:, : self.points], table["label"][:].ravel()
                normals = table["normal"][:, : self.points] if "normal" in table else [None] * len(coords)
        except (OSError, KeyError, ValueError) as error:
            raise InputError(f"'{file}' is cut off, or lacks `data` [S, n, 3] or `label`: {error}") from None
        if coords.shape[2:] not in ((3,), (6,)) or len(labels) != len(coords):
            raise InputError(f"'{file}' must hold `data` [S, n, 3] and S labels, not {coords.shape} and {len(labels)}")
        if (is_unknown := ~np.isin(labels, range(len(self._names)))).any():
            raise InputError(f"'{file}' has the label {labels[is_unknown][0]}, outside 0-{len(self._names) - 1}")
        for coord, normal, label in zip(coords, normals, labels, strict=True):
            category = self._category(self._names[int(label)], file)
            yield make_shape(f"'{file}'", category, coord[:, :3], coord[:, 3:] if coord.shape[1] == 6 else normal)

    def _category(self, name: str, file: Path) -> int:
        if name.lower() not in self.classes:
            raise InputError(f"'{file}': {unknown(f'{self.name} class', name, self.classes)}")
        return self.classes.index(name.lower())


@register("dataset")
class ModelNet10(ModelNet40):
    classes = ("bathtub", "bed", "chair", "desk", "dresser", "monitor", "night_stand", "sofa", "table", "toilet")
    official = 908


def _has_y_up(shapes: Sequence[Cloud], table: int) -> bool:
    """Some copies keep z up, and tables tell: most of their points lie in the top, so their heights are skewed."""
    tables = islice((shape for shape in shapes if shape.category[0] == table), _PROBED_TABLES)
    _, along_y, along_z = sum(((shape.coord**3).mean(0) for shape in tables), np.zeros(3))
    return bool(along_y <= along_z)


def _with_z_up(shape: Cloud) -> Cloud:
    signs = np.array([1, -1, 1], np.int8)
    turned = {name: shape[name][:, [0, 2, 1]] * signs for name in ("coord", "normal") if name in shape}
    return Cloud(**shape.attributes | turned)


def _listed(root: Path, names: Path | None) -> Iterator[Path]:
    for name in read_names(names) if names else ():
        file = root / re.sub(r"_\d+$", "", name) / f"{name}.txt"
        if not file.is_file():
            raise InputError(f"'{names}' lists {name}, but there is no '{file}'")
        yield file
