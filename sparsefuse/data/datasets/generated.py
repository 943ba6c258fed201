"""Furnished rooms made of boxes, for the demo and the tests."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from sparsefuse.data.datasets.base import RoomDataset, Split
from sparsefuse.data.lazy import LazySequence
from sparsefuse.data.room import Room
from sparsefuse.registry import register
from sparsefuse.validation import PositiveFloat, PositiveInt, validated

_COLORS = {
    "ceiling": (225, 225, 220),
    "floor": (140, 125, 110),
    "wall": (205, 200, 190),
    "window": (150, 185, 215),
    "door": (150, 105, 70),
    "board": (235, 238, 235),
    "bookcase": (135, 95, 65),
    "table": (165, 125, 85),
    "chair": (70, 80, 115),
}
_CLASSES = tuple(_COLORS)


@register("dataset")
class GeneratedRooms(RoomDataset):
    """Random offices with `density` points on each square metre. The same `seed` gives the same rooms."""

    classes = _CLASSES

    @validated
    def __init__(
        self, train_rooms: PositiveInt = 24, val_rooms: PositiveInt = 3, density: PositiveFloat = 300.0, seed: int = 0
    ) -> None:
        self._numbers = {"val": range(val_rooms), "train": range(val_rooms, val_rooms + train_rooms)}
        self.density, self.seed = density, seed

    def rooms(self, split: Split) -> Sequence[Room]:
        return LazySequence(partial(_generate, self.seed, self.density), self._numbers[split])

    def coverage(self, scored: int) -> str:
        return f"Scored {scored} generated rooms, which are far easier than real scans."


@lru_cache(32)
def _generate(seed: int, density: float, number: int) -> Room:
    return _Office(np.random.default_rng([seed, number]), density).as_room(f"generated_{number}")


class _Office:
    def __init__(self, rng: np.random.Generator, density: float) -> None:
        self.rng, self.density = rng, density
        self.size = rng.uniform([3.8, 3.8, 2.6], [6.0, 6.0, 3.2])
        self.parts: list[np.ndarray] = []  # each [n, 7] as x y z r g b label
        x, y, z = self.size
        self._box("floor", (0, 0, 0), (x, y, 0))
        self._box("ceiling", (0, 0, z), (x, y, z))
        for side, fitting in enumerate(rng.permutation(["window", "door", "board", "bookcase"])):
            self._wall(side, str(fitting))
        self._table_and_chairs(rng.uniform(1.7, self.size[:2] - 1.7))

    def as_room(self, name: str) -> Room:
        table = np.concatenate(self.parts)
        coord = table[:, :3] + self.rng.normal(0, 0.003, (len(table), 3))
        return Room.from_arrays(name, coord, table[:, 3:6].clip(0, 255).astype(np.uint8), table[:, 6])

    def _wall(self, side: int, fitting: str) -> None:
        """A wall with one fitting in it or against it, drawn along x at y = 0 and then turned into place."""
        bottom, top, depth = {
            "window": (0.9, 2.2, -0.08),
            "door": (0.0, 2.05, -0.05),
            "board": (1.0, 2.0, 0.04),
            "bookcase": (0.0, 1.9, 0.35),
        }[fitting]
        along, across = side % 2, 1 - side % 2
        width = 0.9 if fitting == "door" else self.rng.uniform(1.2, 2.0)
        left = self.rng.uniform(0.5, self.size[along] - width - 0.5)
        first = len(self.parts)
        self._box("wall", (0, 0, 0), (self.size[along], 0, self.size[2]))
        x, _, z = self.parts[-1][:, :3].T
        self.parts[-1] = self.parts[-1][(x < left) | (x > left + width) | (z < bottom) | (z > top)]
        self._box(fitting, (left, 0 if fitting == "bookcase" else depth, bottom), (left + width, depth, top))
        for part in self.parts[first:]:
            part[:, [along, across]] = part[:, :2].copy()
            if side >= 2:
                part[:, across] = self.size[across] - part[:, across]

    def _table_and_chairs(self, centre: np.ndarray) -> None:
        half = self.rng.uniform([0.6, 0.4], [0.9, 0.6])
        self._on_legs("table", centre, half, 0.75)
        for sign in (-1, 1):
            for shift in self.rng.permutation([-0.35, 0.35])[: self.rng.integers(1, 3)]:
                x, y = centre + np.array([shift, sign * (half[1] + 0.3)])
                self._on_legs("chair", np.array([x, y]), np.array([0.22, 0.22]), 0.45)
                self._box("chair", (x - 0.22, y + sign * 0.2, 0.45), (x + 0.22, y + sign * 0.24, 0.95))

    def _on_legs(self, name: str, centre: np.ndarray, half: np.ndarray, height: float) -> None:
        self._box(name, (*(centre - half), height - 0.04), (*(centre + half), height))
        for corner in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
            foot = centre + (half - 0.04) * corner
            self._box(name, (*(foot - 0.02), 0), (*(foot + 0.02), height))

    def _box(self, name: str, corner: ArrayLike, opposite: ArrayLike) -> None:
        """Points on the faces of a box; a box with no thickness is one sheet."""
        low, sides = np.minimum(corner, opposite), np.abs(np.subtract(opposite, corner))
        areas = np.roll(sides, 1) * np.roll(sides, 2) * np.where(sides > 0, 2, 1)
        count = max(1, round(areas.sum() * self.density))
        inside = self.rng.random((count, 3))
        inside[np.arange(count), self.rng.choice(3, count, p=areas / areas.sum())] = self.rng.integers(2, size=count)
        color = _COLORS[name] + self.rng.normal(0, 10, 3) + self.rng.normal(0, 8, (count, 3))
        self.parts.append(np.c_[low + inside * sides, color, np.full(count, _CLASSES.index(name))])
