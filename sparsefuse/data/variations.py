"""Held-out rooms, changed in the ways that real scans differ from a benchmark's."""

import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import numpy as np

from sparsefuse.data.augment import rotation
from sparsefuse.data.cloud import IGNORE, Cloud
from sparsefuse.data.frames import wall_heading
from sparsefuse.data.lazy import LazySequence
from sparsefuse.data.room import Room
from sparsefuse.data.scene_augment import lift

_WALL, _SLAB = 0.12, 0.4  # metres between joined rooms, and between stacked ones
_BUILDING_ROOMS = 6


class Variation(NamedTuple):
    scene: Callable[[Sequence[Room], np.random.Generator], Iterator[Cloud]]  # the chunks of one, from a group of rooms
    group: int = 1


def varied_rooms(rooms: Sequence[Room], variation: Variation, scratch: Path) -> Sequence[Room]:
    """A lazy sequence of the changed scenes. Each is stored under `scratch` while it is in use."""

    def make(start: int) -> Room:
        group, folder = list(rooms[start : start + variation.group]), Path(mkdtemp(dir=scratch))
        Room.write(folder, f"room {group[0].name}", variation.scene(group, np.random.default_rng(start)))
        room = Room.open(group[0].name, folder)
        weakref.finalize(room, shutil.rmtree, folder, ignore_errors=True)
        return room

    return LazySequence(make, range(0, len(rooms), variation.group))


def _copies(room: Room) -> Iterator[Cloud]:
    """Chunks that can be changed, with float64 coordinates from the corner of the room's bounds."""
    for chunk in room.chunks():
        copy = Cloud(**{name: values.copy() for name, values in chunk.attributes.items() if name != "index"})
        copy["coord"] = chunk.coord.astype(np.float64) - room.bounds[0]
        yield copy


def _turned(rooms: Sequence[Room], rng: np.random.Generator) -> Iterator[Cloud]:
    for chunk in _copies(rooms[0]):
        chunk.transform(rotation(np.radians(30)))
        yield chunk


def _with_strays(rooms: Sequence[Room], rng: np.random.Generator) -> Iterator[Cloud]:
    """Forty unlabelled points from 2 to 20 m off, and a cluster of as many 2 m under the lowest, for each chunk."""
    for chunk in _copies(rooms[0]):
        strays = chunk.take(rng.integers(len(chunk), size=80))
        directions = rng.standard_normal((40, 3))
        strays.coord[:40] += directions * rng.uniform(2, 20, (40, 1)) / np.linalg.norm(directions, axis=1)[:, None]
        strays.coord[40:] = chunk.coord[chunk.coord[:, 2].argmin()] + rng.normal([0, 0, -2], 0.1, (40, 3))
        strays.label[:] = IGNORE
        yield from (chunk, strays)


def _thinned(rooms: Sequence[Room], rng: np.random.Generator) -> Iterator[Cloud]:
    for chunk in _copies(rooms[0]):
        yield chunk.take(np.sort(rng.permutation(len(chunk))[: max(1, len(chunk) // 4)]))


def _on_terrain(grade: float, hills: float, rooms: Sequence[Room], rng: np.random.Generator) -> Iterator[Cloud]:
    """On a slope along x, and on waves that rise and fall by `hills` metres, 50 m long along x and 70 m along y."""
    for chunk in _copies(rooms[0]):
        lift(chunk, np.array([grade, 0]), np.diag(2 * np.pi / np.array([50, 70])), np.full(2, hills), np.zeros(2))
        yield chunk


def _building(storeys: int, rooms: Sequence[Room], rng: np.random.Generator) -> Iterator[Cloud]:
    """A row of rooms on each storey, with their walls along the axes."""
    corner = np.zeros(3)
    for storey in (rooms[first::storeys] for first in range(storeys)):
        top = corner[2]
        for room in storey:
            some = room.thinned(100_000)
            some = some.coord[((some.coord >= room.bounds[0]) & (some.coord <= room.bounds[1])).all(1)]
            turn = rotation(-wall_heading(some))
            squared = (some - room.bounds[0]) @ turn.T
            for chunk in _copies(room):
                chunk.transform(turn)
                chunk["coord"] += corner - squared.min(0)
                yield chunk
            corner[0] += np.ptp(squared[:, 0]) + _WALL
            top = max(top, corner[2] + room.extent[2])
        corner = np.array([0, 0, top + _SLAB])


_ANYWHERE = {
    "turned by 30 degrees": Variation(_turned),
    "with stray points": Variation(_with_strays),
    "a quarter of the points": Variation(_thinned),
}
INDOORS = _ANYWHERE | {
    "joined as one storey": Variation(partial(_building, 1), _BUILDING_ROOMS),
    "stacked as three storeys": Variation(partial(_building, 3), _BUILDING_ROOMS),
}
OUTDOORS = _ANYWHERE | {
    "on a slope of 30%": Variation(partial(_on_terrain, 0.3, 0.0)),
    "on a slope of 70%": Variation(partial(_on_terrain, 0.7, 0.0)),
    "on hills": Variation(partial(_on_terrain, 0.0, 3.0)),
}
