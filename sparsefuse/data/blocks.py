"""Square windows of a room: at random for training, and as a sliding window for scoring."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sparsefuse.data.cells import join_ranges
from sparsefuse.data.cloud import IGNORE, Cloud
from sparsefuse.data.preprocessing import Preprocessing
from sparsefuse.data.room import Room
from sparsefuse.ops.cpu.windows import NUDGE, RANK_BITS, cell_keys, local_coordinates, points_in_window, rehashed
from sparsefuse.registry import register
from sparsefuse.validation import NonNegativeFloat, PositiveFloat, PositiveInt, validated


class Window(NamedTuple):
    """Which of a room's rows a block is made of. Its core is the square without the padding."""

    centre: np.ndarray  # [2]
    seed: int
    rows: np.ndarray  # int64 [n]: the points that the network sees
    core: np.ndarray  # int64 [m]: all points of the core, seen or not
    place_in_core: np.ndarray  # int64 [n]: where each of `rows` is in `core`, or -1 for padding


@register("preprocessing")
class Blocks(Preprocessing):
    """Samples of up to `points` points from a square of `size` metres and `padding` more on each side.

    With a `spacing`, at most one point comes from each cube of that side, which evens out the density.
    Padding is context only: it is in neither the loss nor the prediction.
    """

    @validated
    def __init__(
        self,
        size: PositiveFloat = 2.0,
        padding: NonNegativeFloat = 0.5,
        points: PositiveInt = 8192,
        features: Sequence[str] = ("color",),
        spacing: NonNegativeFloat = 0.0,
        fields: Sequence[str] = (),
        scales: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        super().__init__(points, features, fields, scales)
        self.size, self.padding, self.spacing = size, padding, spacing

    def random_sample(self, room: Room, rng: np.random.Generator) -> Cloud:
        return self.sample(room, self.random_window(room, rng))

    def random_window(self, room: Room, rng: np.random.Generator) -> Window:
        """A window around a random point, moved into the room as far as the sliding windows lie."""
        half = np.minimum(self.size, room.extent[:2]) / 2
        centre = room.coord[rng.integers(len(room)), :2] + rng.uniform(-half, half) / 2
        centre, seed = centre.clip(half, room.extent[:2] - half), int(rng.integers(1 << 62))
        candidates = room.cells.near(centre, self.size / 2 + self.padding)
        enough = (6 if self.spacing else 2) * self.points  # inside the window, for a draw as good as one from all
        draws = 3 * enough // 2
        while draws < len(candidates):  # a dense scan need not all be read
            window, inside = self._cut(room, centre, rng.choice(candidates, draws, replace=False), seed)
            if inside >= enough:
                return window
            draws *= 2
        return self._cut(room, centre, candidates, seed)[0]

    def sliding_windows(
        self, room: Room, overlap: float, vote: int = 0, boxes: np.ndarray | None = None
    ) -> Iterator[Window]:
        """Evenly spread windows whose cores hold every point. Only those over points are visited.

        A window depends on the scene's extent, `vote` and its own points alone, so any tile that holds it gives the
        same one. With `boxes`, the lowest and highest x and y [2, M, 2], only windows that reach one of them are cut.
        """
        extent, reach = room.extent[:2].astype(np.float64), self.size / 2 + 2 * NUDGE
        first_centre = np.minimum(self.size, extent) / 2
        steps = np.ceil((extent - 2 * first_centre - NUDGE / 2) / (self.size * (1 - overlap))).astype(np.int64)
        stride = np.where(steps > 0, (extent - 2 * first_centre) / steps.clip(1), self.size)
        low, high = self.occupied_boxes(room) if boxes is None else boxes
        first = np.ceil((low - reach - first_centre) / stride).clip(0, steps).astype(np.int64)
        last = np.floor((high + reach - first_centre) / stride).clip(0, steps).astype(np.int64)
        for i, j in _grid_points_within(first, last):
            centre, seed = np.array([i, j]) * stride + first_centre, (vote << 48) + (i << 24) + j
            window, _ = self._cut(room, centre, room.cells.near(centre, self.size / 2 + self.padding), seed)
            if len(window.core):
                yield window

    def occupied_boxes(self, room: Room, runs: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Boxes [2, M, 2] that hold the points of those runs: their cells, or the points if a cell is over a window."""
        if room.cells.cell_size <= self.size:
            cells = room.cells.cells[runs]
            return np.stack([cells, cells + 1]) * room.cells.cell_size
        return np.stack([room.coord[join_ranges(*room.cells.runs[1:, runs]), :2]] * 2)

    def sample(self, room: Room, window: Window) -> Cloud:
        """Its x and y count from the window's centre. `to_bounds` is the distance to the room's sides and top."""
        sample = room.take(window.rows)
        del sample.attributes["coord"]
        sample = sample.as_sample()
        sample["coord"], sample["to_bounds"] = local_coordinates(room.coord, window.rows, window.centre, room.extent)
        if "label" in sample:
            sample.label[window.place_in_core < 0] = IGNORE
        return sample

    def _cut(self, room: Room, centre: np.ndarray, candidates: np.ndarray, seed: int) -> tuple[Window, int]:
        """The window, and how many candidates lie in it. It samples those whose index and `seed` hash lowest."""
        half = self.size / 2
        rows, is_core, hashes = points_in_window(
            room.coord, room.index, candidates, centre, half, half + self.padding, seed
        )
        chosen = np.arange(len(rows))
        if self.spacing:  # sorting by cube also keeps neighbours close in memory
            keys = cell_keys(room.coord, rows, hashes, self.spacing, is_cube=True)
            order = keys.argsort()
            is_first_in_cube = np.diff(keys[order] >> RANK_BITS, prepend=~np.uint64(0)) != 0
            chosen = order[np.flatnonzero(is_first_in_cube)]
            hashes = rehashed(hashes[chosen])
        if len(chosen) > self.points:
            lowest = np.flatnonzero(hashes < np.partition(hashes, self.points)[self.points])
            chosen, hashes = chosen[lowest], hashes[lowest]
        if not self.spacing:  # in an order that does not depend on the room's cells
            chosen = chosen[cell_keys(room.coord, rows[chosen], hashes, self.size / 32, is_cube=False).argsort()]
        if not self.padding:
            return Window(centre, seed, rows[chosen], rows, chosen), len(rows)
        in_core = np.flatnonzero(is_core)
        if len(in_core) and not is_core[chosen].any():  # a few stray points beside dense padding
            chosen[0] = in_core[room.index[rows[in_core]].argmin()]
        place_in_core = np.full(len(rows), -1)
        place_in_core[in_core] = np.arange(len(in_core))
        return Window(centre, seed, rows[chosen], rows[in_core], place_in_core[chosen]), len(rows)


def _grid_points_within(first: np.ndarray, last: np.ndarray) -> list[tuple[int, int]]:
    """Each (i, j) that lies in any of the rectangles from `first` to `last` [M, 2], once and in order."""
    depth, spans = int(last[:, 1].max()) + 1, last - first + 1
    corners, keys = first[:, 0] * depth + first[:, 1], set()
    for di, dj in np.ndindex(*spans.max(0)):
        keys.update((np.unique(corners[(spans[:, 0] > di) & (spans[:, 1] > dj)]) + di * depth + dj).tolist())
    return [divmod(key, depth) for key in sorted(keys)]
