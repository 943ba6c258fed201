"""Semantic segmentation: a class for each point of a scene."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from sparsefuse.data import Blocks, Room, RoomDataset, TrainingSamples
from sparsefuse.data.datasets.base import Split
from sparsefuse.data.statistics import point_spacing
from sparsefuse.errors import InputError
from sparsefuse.inference.picture import MAX_POINTS, save_picture
from sparsefuse.inference.precision import fastest_that_agrees
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.tasks.base import ScanToLabel, Task
from sparsefuse.inference.tiling import plan_tiles, tile_margin, tiled_probabilities
from sparsefuse.registry import register

_SCORING_MEMORY = 2.0  # GB, which a very dense room may exceed


@register("task")
class SemanticSegmentation(Task):
    """Trains on random windows of rooms, and labels every point with a sliding window."""

    unit = "rooms"
    data: RoomDataset
    preprocess: Blocks

    def read_split(self, split: Split) -> Sequence[Room]:
        return self.data.rooms(split)

    def training_samples(self, seed: int) -> TrainingSamples:
        return TrainingSamples(
            self.clouds["train"], self.preprocess, self.augment, seed, self.statistics["train"].sizes
        )

    def training_spacing(self) -> float | None:
        rooms, rng = self.clouds["train"], np.random.default_rng(0)
        some = (rooms[number] for number in range(0, len(rooms), 1 + len(rooms) // 8))
        spacings = np.array([point_spacing(self.preprocess.random_sample(room, rng).coord) for room in some])
        return float(np.nanmedian(spacings)) if np.isfinite(spacings).any() else None

    def predict(self, predictor: Predictor, scan: ScanToLabel) -> Iterator[tuple[np.ndarray, Tensor]]:
        margin, max_points = tile_margin(self.preprocess), self.max_points(scan.memory)
        Room.write(scan.scratch, scan.source, scan.chunks, max_cell_size=margin / 4, keep_float64=True)
        room = Room.open(scan.source, scan.scratch)
        tiles = plan_tiles(room, margin, max_points, min_side=margin / 4)
        if (largest := max(tile.num_points for tile in tiles)) > max_points:
            needed = 1.06 * largest / self.max_points(1)  # still enough when it is rounded down to two digits
            raise InputError(f"the densest of the model's windows on {scan.source} needs --memory {needed:.2g}")
        predictor = fastest_that_agrees(predictor, room)
        for points, probabilities in tiled_probabilities(predictor, room, tiles, scan.advance):
            yield points.index, probabilities
            del points, probabilities  # before the next tile is loaded

    def max_points(self, memory: float) -> int:
        """A point costs its record twice over, its votes, and the index arithmetic of the window that it is in."""
        return int(memory * 1e9 / (200 + 8 * len(self.preprocess.inputs.required) + 12 * len(self.classes)))

    @property
    def num_steps(self) -> int:
        return len(self.clouds["val"])

    def score(self, predictor: Predictor, step: int) -> None:
        room, margin = self.clouds["val"][step], tile_margin(self.preprocess)
        tiles = plan_tiles(room, margin, self.max_points(_SCORING_MEMORY), min_side=2 * margin)
        predicted = np.empty(len(room), np.int16)  # in the source's order
        for points, probabilities in tiled_probabilities(predictor, room, tiles):
            predicted[points.index] = classes = probabilities.argmax(1).numpy()
            self.count(classes, points.label)
            del points, probabilities
        self.totals["scored"] += 1
        if step == 0:
            self._shown = room.thinned(MAX_POINTS)
            self._shown["prediction"] = predicted[self._shown.index]
        if self.export_to:
            self.data.export(room, predicted, self.export_to)

    def draw(self, folder: Path) -> None:
        super().draw(folder)
        shown, name = self._shown, self.clouds["val"][0].name
        color, truth = shown.attributes.get("color"), shown.label if self.data.is_labelled else None
        save_picture(folder / "prediction.png", name, shown.coord, color, shown.prediction, self.classes, truth)
