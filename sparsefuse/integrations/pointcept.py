"""Our segmentation networks in Pointcept's registry: `custom_imports = dict(imports=[this module])`."""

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
    """Gives logits [N, num_classes] for Pointcept's rows, repeated voxels included.

    A network on voxels takes `grid_coord` as its cells unless it is given a `voxel_size`. Any other reads `coord`.
    """

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__()
        spec = {"type": name, **options}
        self.on_grid = takes(spec, "voxel_size", "model") and "voxel_size" not in options
        self.network = build({**spec, **({"voxel_size": 1.0} if self.on_grid else {})}, kind="model")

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


def _named(name: str) -> type:
    def start(self: Backbone, **options: Any) -> None:
        Backbone.__init__(self, name, **options)

    return type(name, (Backbone,), {"__init__": start, "__module__": __name__})


def _unpickled(data: bytes) -> Config:
    return pickle.loads(data)


for _name in names("model"):
    if not Capabilities.of(lookup(_name, "model")).per_cloud:
        globals()[_name] = MODELS.register_module(module=_named(_name))

# Pointcept runs `custom_imports` in the parent process alone, and hands each spawned worker the config. To rebuild it
# through a function of this module, the worker has to import this module too.
ForkingPickler.register(Config, lambda config: (_unpickled, (pickle.dumps(config),)))
