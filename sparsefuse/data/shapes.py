"""Sets of single objects, and the way from one to a sample."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from sparsefuse.data.augment import Augmentation
from sparsefuse.data.base import LabelledData, Split
from sparsefuse.data.cache import entry, parse_all, staging
from sparsefuse.data.preprocessing import Preprocessing
from sparsefuse.data.sample import Sample
from sparsefuse.errors import InputError
from sparsefuse.registry import register


class Shape(NamedTuple):
    points: np.ndarray  # structured [n]: `coord` in the unit ball, and perhaps `normal` and `label`
    category: int

    @classmethod
    def of(
        cls,
        file: Path | str,
        category: int,
        coord: np.ndarray,
        normal: np.ndarray | None,
        label: np.ndarray | None = None,
    ) -> "Shape":
        """Centred on its points' mean and scaled to a radius of one, whatever its size in `file`."""
        if len(coord) == 0 or not all(np.isfinite(values).all() for values in (coord, normal) if values is not None):
            raise InputError(f"'{file}' holds a shape with no points, or with a NaN or infinite value")
        coord = coord - coord.mean(0, dtype=np.float64)
        columns = {"coord": coord / (np.linalg.norm(coord, axis=1).max() or 1), "normal": normal, "label": label}
        types: dict[str, Any] = {"coord": ("<f4", 3), "normal": ("<f2", 3), "label": "<i2"}
        points = np.empty(len(coord), [(name, types[name]) for name, values in columns.items() if values is not None])
        for name in points.dtype.names or ():
            points[name] = columns[name]
        return cls(points, category)


@dataclass(frozen=True)
class ShapeSet:
    """Shapes end to end in one memory-mapped array."""

    points: np.ndarray
    starts: np.ndarray  # int64 [S + 1]
    categories: np.ndarray  # int64 [S]

    @classmethod
    def cached(
        cls, cache: Path, name: str, files: Sequence[Path], read: Callable[[Path], Iterable[Shape]], settings: object
    ) -> "ShapeSet":
        folder = entry(cache, name, files, settings)
        if not folder.is_dir():
            parsed = parse_all(lambda file: list(read(file)), files, cache)
            shapes = [shape for part in parsed for shape in part]
            for file, part in zip(files, parsed, strict=True):
                if any(shape.points.dtype != shapes[0].points.dtype for shape in part):
                    raise InputError(f"'{file}' and '{files[0]}' differ: only one of them has normals")
            if not shapes:
                raise InputError(f"'{files[0]}' holds no shapes")
            with staging(folder) as staged:
                np.save(staged / "points.npy", np.concatenate([shape.points for shape in shapes]))
                np.save(staged / "starts.npy", np.cumsum([0, *(len(shape.points) for shape in shapes)]))
                np.save(staged / "categories.npy", [shape.category for shape in shapes])
        return cls.open(folder)

    @classmethod
    def open(cls, folder: Path) -> "ShapeSet":
        points = np.load(folder / "points.npy", mmap_mode="r")
        return cls(points, np.load(folder / "starts.npy"), np.load(folder / "categories.npy"))

    def __reduce__(self) -> tuple[Any, ...]:
        return ShapeSet.open, (Path(self.points.filename).parent,)  # type: ignore[attr-defined]

    def __getitem__(self, number: int) -> Shape:
        return Shape(
            np.asarray(self.points)[self.starts[number] : self.starts[number + 1]], int(self.categories[number])
        )

    def __len__(self) -> int:
        return len(self.categories)


class ShapeDataset(LabelledData):
    """With `parts`, each category's range of classes, points are labelled. Without, the classes are the categories."""

    parts: dict[str, range] | None = None

    @abstractmethod
    def shapes(self, split: Split) -> ShapeSet: ...

    def coverage(self, scored: int) -> str:
        return f"Scored {scored} shapes."


@register("preprocessing")
class Shapes(Preprocessing):
    """Up to `points` points of a shape, without repeats."""

    def __init__(self, points: int = 1024, features: Sequence[str] = ("normal",)) -> None:
        super().__init__(points, features)

    def sample(self, shape: Shape, rng: np.random.Generator | None) -> Sample:
        """Without a generator, all of its points."""
        points, names = shape.points, shape.points.dtype.names or ()
        points = points.copy() if rng is None else points.take(rng.permutation(len(points))[: self.points])
        normal = points["normal"].astype(np.float32) if "normal" in names else None
        label = points["label"] if "label" in names else np.array([shape.category])
        return Sample(np.ascontiguousarray(points["coord"]), None, None, label.astype(np.int64), normal)


class TrainingShapes(Dataset[Sample]):
    """An endless list that holds each shape once in every pass. Item `index` depends on `seed` and `index` alone."""

    def __init__(self, shapes: ShapeSet, preprocess: Shapes, augment: Sequence[Augmentation], seed: int) -> None:
        self.shapes, self.preprocess, self.augment, self.seed = shapes, preprocess, augment, seed

    def __getitem__(self, index: int) -> Sample:
        rng = np.random.default_rng([self.seed, index])
        sample = self.preprocess.sample(self.shapes[self._number(index)], rng)
        for change in self.augment:
            change(sample, rng)
        return sample

    def source(self, index: int) -> str:
        return f"shape {self._number(index)}"

    def _number(self, index: int) -> int:
        passes, place = divmod(index, len(self.shapes))
        return int(_order(self.seed, passes, len(self.shapes))[place])


@lru_cache(2)
def _order(seed: int, number: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, number, size]).permutation(size)
