"""CUDA graphs for batches of changing size."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import nn

from sparsefuse.models import Capabilities, Prediction
from sparsefuse.structures import Points

MAX_GRAPHS = 16
MAX_POINTS = 1 << 19  # past this the kernels outlast their launches, and a graph would only pin memory


def bucket(size: int) -> int:
    """`size` rounded up to one of eight steps in each doubling, so that the graph of one shape is used again."""
    step = 1 << max(0, size.bit_length() - 4)
    return -(-size // step) * step


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class PaddedBatch:
    """Buffers of a fixed shape that take any batch of up to `rows` points in fewer than `clouds` clouds.

    Spare rows form one more cloud, which cannot change the others. They lie on a line, and so fill few voxels.
    """

    def __init__(self, like: Points, rows: int, clouds: int) -> None:
        self._line = like.coord.new_zeros((rows, 3))
        self._line[:, 0] = torch.linspace(0, 1, rows, device=like.coord.device)
        feat = like.feat.new_zeros((rows, like.feat.shape[1]))
        self.points = Points.unchecked(self._line.clone(), feat, like.offset.new_full((clouds,), rows))

    def fill(self, points: Points) -> None:
        real, clouds, own = len(points), len(points.offset), self.points
        own.coord[:real], own.feat[:real], own.offset[:clouds] = points.coord, points.feat, points.offset
        if real < len(own):
            own.coord[real:], own.feat[real:] = self._line[real:], 0
        if clouds < len(own.offset):
            own.offset[clouds:] = len(own)


class GraphCache:
    """Calls a model that never waits for the host through one graph for each bucket of sizes, in one memory pool."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._graphs: OrderedDict[Hashable, tuple[PaddedBatch, Callable[[], Prediction]]] = OrderedDict()
        self._pools: dict[torch.device, Any] = {}
        self._weights = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, (self._model,)  # a graph cannot be copied

    def __call__(self, points: Points) -> Prediction:
        if len(points) > MAX_POINTS:
            return self._model(points)
        if (weights := next(self._model.parameters()).data_ptr()) != self._weights:  # they were moved or cast
            self._graphs.clear()
            self._pools.clear()
            self._weights = weights
        rows = bucket(len(points))
        clouds = bucket(len(points.offset) + (rows > len(points)))
        key = rows, clouds, points.coord.dtype, points.feat.dtype, points.feat.shape[1], points.feat.device
        with torch.inference_mode(), torch.cuda.device_of(points.feat):
            if key not in self._graphs:
                batch = PaddedBatch(points, rows, clouds)
                batch.fill(points)
                self._graphs[key] = batch, self._capture(batch.points)
                if len(self._graphs) > MAX_GRAPHS:
                    self._graphs.popitem(last=False)
            self._graphs.move_to_end(key)
            batch, replay = self._graphs[key]
            batch.fill(points)
            logits, heads = replay()
        real = len(points.offset) if Capabilities.of(self._model).per_cloud else len(points)
        return Prediction(logits[:real].clone(), heads[:, :real].clone())

    def _capture(self, points: Points) -> Callable[[], Prediction]:
        device = points.feat.device
        stream = _capture_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._model(points)  # refuses bad input, compiles kernels and gives cuBLAS its workspace, outside the graph
        graph = torch.cuda.CUDAGraph()
        # thread_local: a loader may pin memory on another thread meanwhile.
        with torch.cuda.graph(graph, self._pools.get(device), stream, capture_error_mode="thread_local"):
            output = self._model(points)
        self._pools[device] = graph.pool()

        def replay() -> Prediction:
            graph.replay()
            return output

        return replay
