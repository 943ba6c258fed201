"""The inference copy of a model."""

from copy import deepcopy
from itertools import pairwise

import torch
from torch import nn

from sparsefuse.engines import engines_of
from sparsefuse.inference.graphs import GraphCache
from sparsefuse.models import Capabilities, Prediction
from sparsefuse.nn import Block
from sparsefuse.ops.dispatch import backend
from sparsefuse.ops.packing import freeze
from sparsefuse.structures import Points


def optimize(model: nn.Module, dtype: torch.dtype | None = None) -> "Optimized":
    """An inference-only copy of `model` on its present device, with its norms folded into its weights.

    On a GPU it computes in float16, unless `dtype` or the engine says otherwise, and replays CUDA graphs where the
    model and its engine allow them. `model` is not changed.
    """
    with torch.inference_mode(False):  # torch would not count the changes to such weights
        return model if isinstance(model, Optimized) else Optimized(model, dtype)


class Optimized(nn.Module):
    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.model = deepcopy(model).eval()
        for module in list(self.model.modules()):
            if isinstance(module, Block):
                module.fold()
        parameter, engines = next(self.model.parameters()), engines_of(self.model)
        halves = parameter.is_cuda and all(torch.float16 in engine.dtypes(parameter.device) for engine in engines)
        self.model.to(dtype or (torch.float16 if halves else parameter.dtype)).requires_grad_(False)
        freeze(self.model.parameters())
        self.capabilities = Capabilities.of(model)
        self._capturable = self.capabilities.capturable and all(engine.capturable for engine in engines)
        is_ours = all(type(part).__module__.startswith(("sparsefuse.", "torch.")) for part in self.model.modules())
        self.is_reentrant = parameter.is_cpu and is_ours and all(engine.name == "native" for engine in engines)
        self._graphs = GraphCache(self.model)
        self.eval()

    def train(self, mode: bool = True) -> "Optimized":
        return super().train(False)

    def forward(self, points: Points) -> Prediction:
        with torch.no_grad(), torch.autocast(points.feat.device.type, enabled=False):
            if self._capturable and backend(next(self.model.parameters())) == "triton" and len(points):
                return self._graphs(points)
            if not points.feat.is_cpu:
                return self.model(points)
            predictions = [self.model(group) for group in _groups(points, self.capabilities.cpu_batch_points)]
            logits, heads = zip(*predictions, strict=True)
            return Prediction(torch.cat(logits), torch.cat(heads, dim=1))


def _groups(points: Points, size: int) -> list[Points]:
    """Runs of whole clouds, each of about `size` points or one cloud."""
    ends = [0, *points.offset.tolist()]
    cuts = [0]
    for cloud in range(1, len(ends) - 1):
        if ends[cloud + 1] - ends[cuts[-1]] > size:
            cuts.append(cloud)
    return [
        Points.unchecked(
            points.coord[ends[first] : ends[last]],
            points.feat[ends[first] : ends[last]],
            points.offset[first:last] - ends[first],
        )
        for first, last in pairwise([*cuts, len(ends) - 1])
    ]
