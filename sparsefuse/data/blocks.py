"""Square columns cut from rooms: at random for training, and as a cover for scoring."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from sparsefuse.data.augment import Augmentation
from sparsefuse.data.preprocessing import Preprocessing
from sparsefuse.data.room import Room
from sparsefuse.data.sample import IGNORE, Sample
from sparsefuse.errors import InputError, require_positive
from sparsefuse.ops.cpu.windows import NUDGE, RANK_BITS, cell_keys, draw_lots, local_coordinates, redrawn
from sparsefuse.registry import register


class Block(NamedTuple):
    room: Room
    centre: np.ndarray  # [2]
    rows: np.ndarray  # int64 [n]: the room's points that the network sees
    core: np.ndarray  # bool [n]: which of them are not padding
    seed: int = 0


@register("preprocessing")
class Blocks(Preprocessing):
    """Up to `points` points from a square of `size` metres and `padding` more on each side.

    With a `spacing`, at most one point comes from each cube of that side, which evens out the density.
    Padding is context only: it is in neither the loss nor the prediction.
    """

    def __init__(
        self,
        size: float = 2.0,
        padding: float = 0.5,
        points: int = 8192,
        features: Sequence[str] = ("color",),
        spacing: float = 0.0,
        fields: Sequence[str] = (),
        scales: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        super().__init__(points, features, fields, scales)
        require_positive(size=size)
        if padding < 0 or spacing < 0:
            raise InputError(f"blocks need padding and spacing of 0 or more, not {padding} and {spacing}")
        self.size, self.padding, self.spacing = size, padding, spacing

    def random(self, room: Room, rng: np.random.Generator) -> Block:
        """A block around a random point, moved into the room as far as the blocks of `cover` lie."""
        half = np.minimum(self.size, room.extent[:2]) / 2
        centre = room.points["coord"][rng.integers(len(room)), :2] + rng.uniform(-half, half) / 2
        centre, seed = centre.clip(half, room.extent[:2] - half), int(rng.integers(1 << 62))
        near = room.near(centre, self.size / 2 + self.padding)
        if len(near) > (draws := (8 if self.spacing else 3) * self.points):  # a dense scan need not all be read
            block = self._cut(room, centre, rng.choice(near, draws, replace=False), seed)[0]
            if self.spacing or len(block.rows) == self.points:
                return block
        return self._cut(room, centre, near, seed)[0]

    def cover(
        self, room: Room, overlap: float, vote: int = 0, region: np.ndarray | None = None
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """Evenly spread blocks whose cores hold every point, each with all the rows of its core.

        A block depends on the scene's extent, `vote` and its own points alone, so any tile that holds it gives the
        same one. With a `region`, the lowest and highest x and y [2, 2], only blocks whose cores reach it are cut.
        """
        axes, reach = [], self.size / 2 + 2 * NUDGE
        for side, (low, high) in zip(
            room.extent[:2].tolist(), (room.corners if region is None else region).T, strict=True
        ):
            edge = min(self.size, side) / 2
            centres = np.linspace(edge, side - edge, 1 + ceil((side - 2 * edge - NUDGE / 2) / self.stride(overlap)))
            axes.append([(n, centres[n]) for n in np.flatnonzero((centres + reach >= low) & (centres - reach <= high))])
        for (i, x), (j, y) in product(*axes):
            centre, seed = np.array([x, y]), (vote << 48) + (int(i) << 24) + int(j)
            block, core = self._cut(room, centre, room.near(centre, self.size / 2 + self.padding), seed)
            if len(core):
                yield block, core

    def stride(self, overlap: float) -> float:
        """The most that the centres of neighbouring blocks lie apart."""
        return self.size * (1 - overlap)

    def sample(self, block: Block) -> Sample:
        points = block.room.take(block.rows)
        coord, place = local_coordinates(block.room.points["coord"], block.rows, block.centre, block.room.extent)
        names = points.dtype.names or ()
        return Sample(
            coord,
            np.ascontiguousarray(points["color"]) / np.float32(255) if "color" in names else None,
            place,
            np.where(block.core, points["label"], IGNORE).astype(np.int64),
            points["normal"].astype(np.float32) if "normal" in names else None,
            {name: points["fields"][name] for name in points.dtype["fields"].names or ()} if "fields" in names else {},
        )

    def check_room(self, room: Room, source: str) -> None:
        self.check(self.sample(Block(room, np.zeros(2), np.zeros(1, np.int64), np.ones(1, bool))), source)

    def _cut(self, room: Room, centre: np.ndarray, near: np.ndarray, seed: int) -> tuple[Block, np.ndarray]:
        """The block, and the rows of `near` in its core. Each point draws its own lot, whatever the others are."""
        coord, ids, half = room.points["coord"], room.points["row"], self.size / 2
        rows, is_core, lots = draw_lots(coord, ids, near, centre, half, half + self.padding, seed)
        chosen = np.arange(len(rows))
        if self.spacing:  # sorting by cube also keeps neighbours close in memory
            keys = cell_keys(coord, rows, lots, self.spacing, is_cube=True)
            order = keys.argsort()
            chosen = order[np.flatnonzero(np.diff(keys[order] >> RANK_BITS, prepend=~np.uint64(0)) != 0)]
            lots = redrawn(lots[chosen])
        if len(chosen) > self.points:
            kept = np.flatnonzero(lots < np.partition(lots, self.points)[self.points])
            chosen, lots = chosen[kept], lots[kept]
        if not self.spacing:  # in an order that does not depend on the room's columns
            chosen = chosen[cell_keys(coord, rows[chosen], lots, self.size / 32, is_cube=False).argsort()]
        core = rows[is_core] if self.padding else rows
        if len(core) and not is_core[chosen].any():  # a few stray points beside dense padding
            chosen[0] = np.flatnonzero(is_core)[ids[core].argmin()]
        return Block(room, centre, rows[chosen], is_core[chosen], seed), core


class TrainingBlocks(Dataset[Sample]):
    """An endless list of random blocks. Item `index` depends on `seed` and `index` alone, so a run resumes exactly."""

    def __init__(self, rooms: Sequence[Room], blocks: Blocks, augment: Sequence[Augmentation], seed: int) -> None:
        self.rooms, self.blocks, self.augment, self.seed = rooms, blocks, augment, seed
        sizes = np.array([len(room) for room in rooms])
        self._chance = sizes / sizes.sum()

    def __getitem__(self, index: int) -> Sample:
        room, rng = self._draw(index)
        sample = self.blocks.sample(self.blocks.random(room, rng))
        for change in self.augment:
            change(sample, rng)
        return sample

    def source(self, index: int) -> str:
        return self._draw(index)[0].name

    def _draw(self, index: int) -> tuple[Room, np.random.Generator]:
        rng = np.random.default_rng([self.seed, index])
        return self.rooms[rng.choice(len(self.rooms), p=self._chance)], rng
