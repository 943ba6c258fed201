"""Tasks on single objects: a class for each, or a part for each of its points."""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefuse.data import Cloud, ShapeDataset
from sparsefuse.data.cells import plan_spacing
from sparsefuse.data.cloud import concatenate
from sparsefuse.data.datasets.base import Split
from sparsefuse.data.isolated import SPACINGS_PER_CUBE, cubes_of, is_isolated
from sparsefuse.data.shapes import in_unit_ball
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.scores import part_iou, part_scores
from sparsefuse.inference.tasks.base import ScanToLabel, Task, report_isolated
from sparsefuse.registry import lookup, register


def _scanned_shape(scan: ScanToLabel) -> Cloud:
    """The scan in the unit ball, without the isolated points that would shrink it there."""
    cloud = concatenate(list(scan.chunks))
    if spacing := plan_spacing(cloud.coord):
        cubes, cube_of_point = cubes_of(cloud.coord - cloud.coord[0], SPACINGS_PER_CUBE * spacing)
        is_out = is_isolated(cubes, len(cloud))[cube_of_point]
        if not is_out.all():
            report_isolated(int(is_out.sum()), scan.source)
            cloud.keep(~is_out)
    return in_unit_ball(cloud)


class _ShapeTask(Task):
    unit, is_metric = "shapes", False
    data: ShapeDataset

    def read_split(self, split: Split) -> Sequence[Cloud]:
        return self.data.shapes(split)

    @property
    def num_steps(self) -> int:
        return ceil(len(self.clouds["val"]) / self.evaluation.batch_size)

    def held_out_batch(self, step: int) -> dict[int, Cloud]:
        shapes, size = self.clouds["val"], self.evaluation.batch_size
        return {number: shapes[number] for number in range(step * size, min(len(shapes), (step + 1) * size))}

    def probabilities(self, predictor: Predictor, shapes: Mapping[int, Cloud]) -> Tensor:
        """The mean over the votes: [shapes, classes], or [points, classes] for every original point.

        A shape's key seeds its sample, so its result does not depend on the others.
        """
        votes = []
        for vote in range(predictor.settings.votes):
            samples = []
            for key, shape in shapes.items():
                rng = np.random.default_rng([key, vote])
                sample = self.preprocess.random_sample(shape, rng) if self.per_cloud else shape.as_sample()
                samples.append(predictor.test_time_augment(sample, vote, rng))
            votes.append(predictor.probabilities(samples, f"shape {next(iter(shapes))} or one just after it"))
        return torch.stack(votes).mean(0)


@register("task")
class ShapeClassification(_ShapeTask):
    """Classifies a shape from a sample of its points."""

    headline, per_cloud = "oa", True

    def predict(self, predictor: Predictor, scan: ScanToLabel) -> Iterator[tuple[np.ndarray, Tensor]]:
        yield np.array([0]), self.probabilities(predictor, {0: _scanned_shape(scan)})

    def score(self, predictor: Predictor, step: int) -> None:
        shapes = self.held_out_batch(step)
        predicted = self.probabilities(predictor, shapes).argmax(1).numpy()
        self.count(predicted, np.array([shape.category[0] for shape in shapes.values()]))
        self.totals["scored"] += len(shapes)


@register("task")
class PartSegmentation(_ShapeTask):
    """Labels every original point of a shape with one of its category's parts."""

    headline = "instance_miou"

    def predict(self, predictor: Predictor, scan: ScanToLabel) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The category is not given, so it is the one whose parts are likeliest."""
        shape = _scanned_shape(scan)
        probabilities = self.probabilities(predictor, {0: shape})
        if all_parts := getattr(lookup(self.config["data"]["type"], "dataset"), "parts", None):
            likeliest = max(all_parts.values(), key=lambda parts: float(probabilities[:, parts].sum()))
            probabilities[:, : likeliest.start] = probabilities[:, likeliest.stop :] = 0
        yield shape.index, probabilities

    def reset(self) -> None:
        super().reset()
        self.totals["part_iou"] = np.zeros((len(self.data.parts or ()), 2))

    def score(self, predictor: Predictor, step: int) -> None:
        shapes, all_parts = self.held_out_batch(step), list((self.data.parts or {}).values())
        by_shape = self.probabilities(predictor, shapes).split([len(shape) for shape in shapes.values()])
        for shape, probabilities in zip(shapes.values(), by_shape, strict=True):
            parts = all_parts[category := shape.category[0]]
            predicted = probabilities[:, parts].argmax(1).numpy() + parts.start
            self.count(predicted, shape.label)
            self.totals["part_iou"][category] += part_iou(predicted, shape.label, parts), 1
        self.totals["scored"] += len(shapes)

    def result(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        return super().result(device) | part_scores(self.totals["part_iou"], list(self.data.parts or ()))
