"""Tasks: what a model trains on, how it is scored, and how it labels a scan."""

from collections.abc import Mapping, Sequence
from typing import Any

from sparsefuse.data import Shapes
from sparsefuse.inference.tasks.base import ScanToLabel, Task
from sparsefuse.inference.tasks.segmentation import SemanticSegmentation
from sparsefuse.inference.tasks.shapes import PartSegmentation, ShapeClassification
from sparsefuse.models import Capabilities
from sparsefuse.registry import build, resolve

__all__ = ["PartSegmentation", "ScanToLabel", "SemanticSegmentation", "ShapeClassification", "Task", "build_task"]


def build_task(config: Mapping[str, Any], classes: Sequence[str], model: Any) -> Task:
    """The task that the config's `task` section names, or else the one that fits its preprocessing and its model."""
    if "task" in config:
        return build(config["task"], config, classes, kind="task")
    preprocessing, _ = resolve(config["preprocess"], "preprocessing", "preprocess")
    if not (isinstance(preprocessing, type) and issubclass(preprocessing, Shapes)):
        return SemanticSegmentation(config, classes)
    return (ShapeClassification if Capabilities.of(model).per_cloud else PartSegmentation)(config, classes)
