"""Registers sparsefuse's segmentation models with Pointcept: `custom_imports = dict(imports=[this module])`."""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

from pointcept.models.builder import MODELS, build_model
from pointcept.models.losses import build_criteria
from pointcept.utils.config import Config
from torch import Tensor, nn

from sparsefuse.models import Capabilities, Prediction
from sparsefuse.registry import build, lookup, names, takes
from sparsefuse.structures import Points


class Backbone(nn.Module):
    """A sparsefuse model as a Pointcept backbone. It returns logits [N, num_classes], also for duplicate voxels.

    A voxel network takes `grid_coord` as its voxel coordinates, unless it is given a `voxel_size`. Any other network
    reads `coord`.
    """

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__()
        spec = {"type": name, **options}
        self.on_grid = takes(spec, "voxel_size", "model") and "voxel_size" not in options
        if self.on_grid:
            spec["voxel_size"] = 1.0
        self.network = build(spec, kind="model")

    def forward(self, data: dict[str, Tensor]) -> Tensor:
        return self.predict(data).logits

    def predict(self, data: dict[str, Tensor]) -> Prediction:
        return self.network(Points(data["grid_coord" if self.on_grid else "coord"], data["feat"], data["offset"]))


@MODELS.register_module()
class DeepSupervisionSegmentor(nn.Module):
    """Like `DefaultSegmentor`, but `criteria` are summed over each of the backbone's heads, as PVC trains."""

    def __init__(self, backbone: dict[str, Any], criteria: list[dict[str, Any]]) -> None:
        super().__init__()
        self.backbone, self.criteria = build_model(backbone), build_criteria(criteria)

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        logits, heads = self.backbone.predict(data)
        out = {} if self.training else {"seg_logits": logits}
        if self.training or "segment" in data:
            out["loss"] = sum(self.criteria(head, data["segment"]) for head in heads)
        return out


def _backbone_class(name: str) -> type:
    """Makes a subclass of `Backbone` for the model `name`, since Pointcept's registry holds one class for each type."""

    def init(self: Backbone, **options: Any) -> None:
        Backbone.__init__(self, name, **options)

    return type(name, (Backbone,), {"__init__": init, "__module__": __name__})


def _unpickle_config(data: bytes) -> Config:
    return pickle.loads(data)


for _name in names("model"):
    if not Capabilities.of(lookup(_name, "model")).per_cloud:
        globals()[_name] = MODELS.register_module(module=_backbone_class(_name))

# Pointcept runs `custom_imports` only in the parent process, and sends the config to each spawned worker. Unpickling
# the config through a function of this module makes the worker import this module too, which registers the models.
ForkingPickler.register(Config, lambda config: (_unpickle_config, (pickle.dumps(config),)))
