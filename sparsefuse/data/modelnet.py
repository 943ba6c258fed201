"""ModelNet40 and ModelNet10: OFF meshes, resampled text or HDF5. Their test split is the one that is held out."""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from sparsefuse import io
from sparsefuse.data.base import Split, entries, listing, locate, official_coverage, words
from sparsefuse.data.cache import cache_root
from sparsefuse.data.shapes import Shape, ShapeDataset, ShapeSet
from sparsefuse.errors import InputError, require_positive, unknown
from sparsefuse.io.files import reading
from sparsefuse.registry import register


class _Layout(NamedTuple):
    files: dict[str, list[Path]]  # by split
    names: Path | None = None  # the list that an HDF5 file's labels count in


@register("dataset")
class ModelNet40(ShapeDataset):
    """`points` are kept of each shape: sampled from a mesh with their normals, or the first of a file's own."""

    classes: tuple[str, ...] = (
        "airplane", "bathtub", "bed", "bench", "bookshelf", "bottle", "bowl", "car", "chair", "cone", "cup", "curtain",
        "desk", "door", "dresser", "flower_pot", "glass_box", "guitar", "keyboard", "lamp", "laptop", "mantel",
        "monitor", "night_stand", "person", "piano", "plant", "radio", "range_hood", "sink", "sofa", "stairs", "stool",
        "table", "tent", "toilet", "tv_stand", "vase", "wardrobe", "xbox",
    )  # fmt: skip
    official = 2468

    def __init__(self, root: str | Path, points: int = 4096, cache: str | Path | None = None) -> None:
        require_positive(points=points)
        self.name, self.points, self.cache = type(self).__name__, points, cache_root(cache)
        self.root = Path(str(root)).expanduser()
        download = f"Unzip {self.name}.zip from https://modelnet.cs.princeton.edu"
        layout = locate(self.root, self._look, self.name, download)
        assert layout is not None
        self._files, self._names = layout.files, words(layout.names) if layout.names else list(self.classes)

    def shapes(self, split: Split) -> ShapeSet:
        own = "test" if split == "val" else split
        if not self._files[own]:
            raise InputError(f"'{self.root}' has no {own} shapes")
        settings = self.points, self.classes, self._names
        return ShapeSet.cached(self.cache / "modelnet", own, self._files[own], self._read, settings)

    def coverage(self, scored: int) -> str:
        return official_coverage(scored, self.official, "test shapes")

    def _look(self, root: Path) -> _Layout | None:
        inside, splits = entries(root), ("train", "test")
        tables = [file for name, file in inside.items() if name.endswith((".h5", ".hdf5"))]
        if tables:
            return _Layout(
                {s: [file for file in tables if s in file.name.lower()] for s in splits}, inside.get("shape_names.txt")
            )
        if (prefix := f"{self.name.lower()}_") + "test.txt" in inside:
            return _Layout({s: [*_listed(root, inside.get(f"{prefix}{s}.txt"))] for s in splits})
        folders = {s: [own[s] for folder in inside.values() if s in (own := entries(folder))] for s in splits}
        files = {
            s: [file for folder in folders[s] for file in listing(folder) if file.suffix.lower() == ".off"]
            for s in splits
        }
        return _Layout(files) if any(files.values()) else None

    def _read(self, file: Path) -> Iterator[Shape]:
        if file.suffix.lower() == ".off":
            with reading(file) as off:
                scan = off.sample_surface(file, self.points, zlib.crc32(file.name.lower().encode()))
            yield Shape.of(file, self._category(file.parents[1].name, file), scan.xyz, scan.normals)
        elif file.suffix.lower() == ".txt":
            scan, first = io.read(file), slice(self.points)
            normals = np.column_stack([*scan.fields.values()]) if len(scan.fields) == 3 else None
            category = self._category(file.parent.name, file)
            yield Shape.of(file, category, scan.xyz[first], None if normals is None else normals[first])
        else:
            yield from self._read_table(file)

    def _read_table(self, file: Path) -> Iterator[Shape]:
        try:
            with h5py.File(file) as table:
                coords, labels = table["data"][:, : self.points], table["label"][:].ravel()
                normals = table["normal"][:, : self.points] if "normal" in table else [None] * len(coords)
        except (OSError, KeyError, ValueError) as error:
            raise InputError(f"'{file}' is cut off, or lacks `data` [S, n, 3] or `label`: {error}") from None
        if coords.shape[2:] not in ((3,), (6,)) or len(labels) != len(coords):
            raise InputError(f"'{file}' must hold `data` [S, n, 3] and S labels, not {coords.shape} and {len(labels)}")
        if (stray := ~np.isin(labels, range(len(self._names)))).any():
            raise InputError(f"'{file}' has the label {labels[stray][0]}, outside 0-{len(self._names) - 1}")
        for coord, normal, label in zip(coords, normals, labels, strict=True):
            category = self._category(self._names[int(label)], file)
            yield Shape.of(file, category, coord[:, :3], coord[:, 3:] if coord.shape[1] == 6 else normal)

    def _category(self, name: str, file: Path) -> int:
        if name.lower() not in self.classes:
            raise InputError(f"'{file}': {unknown(f'{self.name} class', name, self.classes)}")
        return self.classes.index(name.lower())


@register("dataset")
class ModelNet10(ModelNet40):
    classes = ("bathtub", "bed", "chair", "desk", "dresser", "monitor", "night_stand", "sofa", "table", "toilet")
    official = 908


def _listed(root: Path, names: Path | None) -> Iterator[Path]:
    for name in words(names) if names else ():
        file = root / re.sub(r"_\d+$", "", name) / f"{name}.txt"
        if not file.is_file():
            raise InputError(f"'{names}' lists {name}, but there is no '{file}'")
        yield file
