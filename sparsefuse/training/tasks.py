"""The three tasks: what each trains on, and how each is scored."""

from abc import ABC, abstractmethod
from math import ceil
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassConfusionMatrix

from sparsefuse.config import EvaluationSettings
from sparsefuse.data import (
    IGNORE,
    Blocks,
    LabelledData,
    Preprocessing,
    Room,
    RoomDataset,
    ShapeDataset,
    Shapes,
    TrainingBlocks,
    TrainingShapes,
)  # fmt: skip
from sparsefuse.errors import InputError
from sparsefuse.inference import Voter, room_probabilities, shape_probabilities
from sparsefuse.inference.picture import save_confusion, save_picture
from sparsefuse.registry import build
from sparsefuse.training.metrics import PartIoU, scores
from sparsefuse.training.survey import Survey, survey_rooms


class Task(nn.Module, ABC):
    """Held-out data is scored in numbered steps, which ranks share. As a module, its counts follow the device."""

    preprocessing: ClassVar[type[Preprocessing]]
    unit: ClassVar[str]
    headline: ClassVar[str] = "miou"  # the score that chooses `best.ckpt`
    per_cloud: ClassVar[bool] = False

    def __init__(self, config: dict[str, Any], data: Any) -> None:
        super().__init__()
        self.data, self.classes = data, list(data.classes)
        self.preprocess = build(config["preprocess"])
        if not isinstance(self.preprocess, self.preprocessing):
            raise InputError(f"{config['data']['type']} needs preprocess.type='{self.preprocessing.__name__}'")
        self.augment = [build(step) for step in config["augment"]]
        self.evaluation = EvaluationSettings(**config["evaluation"])
        self.confusion = MulticlassConfusionMatrix(len(self.classes), ignore_index=IGNORE, validate_args=False)
        self.scored = SumMetric()
        self.export_to: Path | None = None
        data.serve(self.preprocess)

    @staticmethod
    def of(config: dict[str, Any], data: LabelledData) -> "Task":
        if isinstance(data, ShapeDataset):
            return (PartTask if data.parts else ShapeTask)(config, data)
        return RoomTask(config, data)

    @abstractmethod
    def load(self, train: bool) -> Survey | None:
        """Reads and checks the held-out data, and if asked the training data, which it then sums up."""

    @abstractmethod
    def training_samples(self, seed: int) -> TrainingBlocks | TrainingShapes: ...

    @property
    @abstractmethod
    def steps(self) -> int: ...

    @abstractmethod
    def score(self, voter: Voter, step: int) -> None: ...

    def name_samples(self, seed: int, indices: range) -> str:
        return ", ".join(dict.fromkeys(map(self.training_samples(seed).source, indices)))

    def reset(self) -> None:
        for metric in self.children():
            metric.reset()  # type: ignore[operator]

    def result(self) -> dict[str, Any]:
        self._matrix, count = self.confusion.compute(), int(self.scored.compute())
        found = scores(self._matrix, self.classes) if getattr(self.data, "is_labelled", True) else {}
        return {**found, self.unit: count, "coverage": self.data.coverage(count)}

    def draw(self, folder: Path) -> None:
        if self._matrix.any():
            save_confusion(folder / "confusion.png", self._matrix.cpu().numpy(), self.classes)

    def _count(self, predicted: Tensor, truth: np.ndarray, items: int) -> None:
        device = self.confusion.device
        self.confusion.update(predicted.to(device), torch.from_numpy(truth.astype(np.int64)).to(device))
        self.scored.update(items)


class RoomTask(Task):
    preprocessing, unit = Blocks, "rooms"
    data: RoomDataset

    def load(self, train: bool) -> Survey | None:
        if train and not self.data.is_labelled:
            raise InputError("the held-out rooms have no labels: they can be tested, but cannot guide a training run")
        self._train: list[Room] = self.data.rooms("train") if train else []
        self._val = self.data.rooms("val")
        for room in (*self._train, *self._val):
            self.preprocess.check_room(room, f"room {room.name}")
        return survey_rooms(self._train, self._val, self.classes, self.preprocess) if train else None

    def training_samples(self, seed: int) -> TrainingBlocks | TrainingShapes:
        return TrainingBlocks(self._train, self.preprocess, self.augment, seed)

    @property
    def steps(self) -> int:
        return len(self._val)

    def score(self, voter: Voter, step: int) -> None:
        room = self._val[step]
        predicted = room_probabilities(voter, room).argmax(1)
        self._count(predicted, room.points["label"], 1)
        if step == 0:
            self._first = predicted.numpy()
        if self.export_to:
            self.data.export(room, predicted.numpy()[room.points["row"].argsort()], self.export_to)

    def draw(self, folder: Path) -> None:
        super().draw(folder)
        name, points = self._val[0].name, self._val[0].points
        color = points["color"] if "color" in (points.dtype.names or ()) else None
        truth = points["label"] if self.data.is_labelled else None
        save_picture(folder / "prediction.png", name, points["coord"], color, self._first, self.classes, truth)


class ShapeTask(Task):
    preprocessing, unit, headline, per_cloud = Shapes, "shapes", "oa", True
    data: ShapeDataset

    def load(self, train: bool) -> Survey | None:
        self._val = self.data.shapes("val")
        self._train = self.data.shapes("train") if train else self._val
        for shapes in (self._train, self._val):
            self.preprocess.check(self.preprocess.sample(shapes[0], None), f"this copy of {type(self.data).__name__}")
        labels = self._train.categories if self.per_cloud else self._train.points["label"]
        return Survey(np.bincount(labels, minlength=len(self.classes))) if train else None

    def training_samples(self, seed: int) -> TrainingBlocks | TrainingShapes:
        return TrainingShapes(self._train, self.preprocess, self.augment, seed)

    @property
    def steps(self) -> int:
        return ceil(len(self._val) / self.evaluation.batch_size)

    def score(self, voter: Voter, step: int) -> None:
        numbers = self._numbers(step)
        predicted = shape_probabilities(voter, {n: self._val[n] for n in numbers}, per_point=False).argmax(1)
        self._count(predicted, self._val.categories[numbers], len(numbers))

    def _numbers(self, step: int) -> range:
        return range(len(self._val))[step * self.evaluation.batch_size :][: self.evaluation.batch_size]


class PartTask(ShapeTask):
    """Every original point is scored, and can only take a part of its shape's category."""

    headline, per_cloud = "instance_miou", False

    def __init__(self, config: dict[str, Any], data: Any) -> None:
        super().__init__(config, data)
        self.part_iou = PartIoU(data.parts)

    def score(self, voter: Voter, step: int) -> None:
        shapes = {number: self._val[number] for number in self._numbers(step)}
        probabilities = shape_probabilities(voter, shapes, per_point=True)
        for shape, own in zip(
            shapes.values(), probabilities.split([len(s.points) for s in shapes.values()]), strict=True
        ):
            parts = self.part_iou.parts[shape.category]
            predicted = own[:, parts.start : parts.stop].argmax(1) + parts.start
            self._count(predicted, shape.points["label"], 1)
            self.part_iou.update(predicted.numpy(), shape.points["label"], shape.category)

    def result(self) -> dict[str, Any]:
        return {**super().result(), **self.part_iou.compute()}
