"""A labelled scene, indexed so that a crop reads only the points near it."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sparsefuse.data.base import LabelledData, Split
from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.windows import column_keys
from sparsefuse.ops.kdtree import nearest_rows

MAX_EXTENT = 1000.0  # metres, for a room; past this a scan's coordinates are kept in float64
_COLUMNS = 64  # along x and along y
_ARRAYS = ("points", "starts", "extent", "corners")


@dataclass(frozen=True)
class Room:
    """`points` have `coord`, `label` and `row`, their place in the source; perhaps `color`, `normal` and `fields`."""

    name: str
    points: np.ndarray  # structured [N], in metres from the scene's lowest corner, sorted by column
    starts: np.ndarray  # int64 [64·64 + 1]: the first point of each column
    extent: np.ndarray  # [3], of the scene
    corners: np.ndarray  # [2, 2]: the lowest and highest x and y of these points, which may be a part of the scene

    @classmethod
    def from_arrays(
        cls,
        name: str,
        coord: np.ndarray,
        color: np.ndarray | None,
        label: np.ndarray | int,
        normal: np.ndarray | None = None,
        fields: Mapping[str, np.ndarray] | None = None,
        limit: float = MAX_EXTENT,
    ) -> "Room":
        """From finite coordinates [N, 3] in metres, colours [N, 3] in 0-255, labels [N] and so on."""
        if len(coord) == 0:
            raise InputError(f"room {name} has no points")
        coord = coord - coord.min(0).astype(np.float64)
        if (extent := coord.max(0)).max() > limit:
            raise InputError(f"room {name} is {extent.max():.0f} long, past {limit:.0f}: is it not in metres?")
        exact = "<f4" if extent.max() <= MAX_EXTENT else "<f8"
        return cls.from_points(name, pack(coord, exact, np.arange(len(coord)), label, color, normal, fields), extent)

    @classmethod
    def from_points(cls, name: str, points: np.ndarray, extent: np.ndarray) -> "Room":
        """From packed points of a scene of that extent: all of them, or a tile."""
        x, y = points["coord"][:, 0], points["coord"][:, 1]
        corners = np.array([[x.min(), y.min()], [x.max(), y.max()]])
        columns = column_keys(points["coord"], corners, _COLUMNS)
        starts = np.r_[0, np.bincount(columns, minlength=_COLUMNS**2).cumsum()]
        return cls(name, points.take(columns.argsort(kind="stable")), starts, extent.astype(x.dtype), corners)

    def save(self, folder: Path) -> None:
        for field in _ARRAYS:
            np.save(folder / f"{field}.npy", getattr(self, field))

    @classmethod
    def open(cls, name: str, folder: Path) -> "Room":
        """A saved room, with its points memory-mapped."""
        points = np.load(folder / "points.npy", mmap_mode="r")
        return cls(name, points, *(np.load(folder / f"{field}.npy") for field in _ARRAYS[1:]))

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's worker process maps the file again, and is not sent a copy of it."""
        if isinstance(self.points, np.memmap) and self.points.filename:
            return Room.open, (self.name, Path(self.points.filename).parent)
        return Room, (self.name, *(getattr(self, field) for field in _ARRAYS))

    def near(self, centre: np.ndarray, radius: float) -> np.ndarray:
        """The rows of every column that touches the square of that half-side around `centre` [2]: int64 [M]."""
        square = centre + np.array([[-1.0], [1.0]]) * (radius + 1e-3)
        (x0, x1), (y0, y1) = np.divmod(column_keys(square, self.corners, _COLUMNS).astype(int), _COLUMNS)
        firsts = np.arange(x0, x1 + 1) * _COLUMNS
        return np.concatenate([np.arange(self.starts[first + y0], self.starts[first + y1 + 1]) for first in firsts])

    def take(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.points).take(rows)

    def __len__(self) -> int:
        return len(self.points)


def pack(
    coord: np.ndarray,
    exact: str,
    row: np.ndarray,
    label: np.ndarray | int,
    color: np.ndarray | None,
    normal: np.ndarray | None,
    fields: Mapping[str, np.ndarray] | None,
) -> np.ndarray:
    """A room's points, with coordinates of the type `exact`."""
    columns: dict[str, tuple[Any, Any]] = {
        "coord": (coord, (exact, 3)),
        "row": (row, "<i4"),
        "label": (label, "<i2"),
        "color": (color, ("u1", 3)),
        "normal": (normal, ("<f2", 3)),
    }
    dtype = [(name, kind) for name, (values, kind) in columns.items() if values is not None]
    points = np.empty(len(coord), dtype + ([("fields", [(name, "<f4") for name in fields])] if fields else []))
    for name, _ in dtype:
        points[name] = columns[name][0]
    for name, values in (fields or {}).items():
        points["fields"][name] = values
    return points


def point_spacing(coord: np.ndarray) -> float:
    """The median distance from a point to its fourth nearest, among the points [N, 3] of one patch; NaN if too few."""
    coord = np.unique(coord - coord[:1], axis=0)
    if len(coord) < 50:
        return float("nan")
    asked = coord[:: max(1, len(coord) // 2000)]
    return float(np.median(np.linalg.norm(coord[nearest_rows(coord, asked, 5)[:, -1]] - asked, axis=1)))


class RoomDataset(LabelledData):
    is_labelled = True  # false where the rooms that are held out have no labels, and can only be exported

    @abstractmethod
    def rooms(self, split: Split) -> list[Room]: ...

    def coverage(self, scored: int) -> str:
        """A sentence for the report, on what the scored rooms stand for."""
        return f"Scored {scored} rooms."

    def export(self, room: Room, predicted: np.ndarray, folder: Path) -> None:
        """Writes what a benchmark wants of a tested room, whose classes `predicted` [N] are in the source's order."""
