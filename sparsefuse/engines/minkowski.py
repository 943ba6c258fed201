"""MinkowskiEngine 0.5.4 as an engine."""

import warnings
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sparsefuse.engines.adapter import Adapter
from sparsefuse.ops import Window
from sparsefuse.ops.keys import constant
from sparsefuse.ops.packing import contiguous_as, packed
from sparsefuse.registry import register
from sparsefuse.structures import Link


@register("engine", "minkowski")
class MinkowskiEngine(Adapter):
    """The engine "minkowski", which convolves with MinkowskiEngine 0.5.4 in float32 or float64."""

    name = "minkowski"
    package = "MinkowskiEngine"
    remedy = "bash tools/install_engines.sh minkowski"

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu" or (device.type == "cuda" and _import_minkowski().is_cuda_available())

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return torch.float32, torch.float64

    def run(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool) -> Tensor:
        me = _import_minkowski()
        maps = link.cached(_MinkowskiLink)
        source, target = (maps.coarse, maps.fine) if transposed else (maps.fine, maps.coarse)
        function = me.MinkowskiConvolutionTransposeFunction if transposed else me.MinkowskiConvolutionFunction
        out = function.apply(
            feat if source.to_manager_order is None else feat.index_select(0, source.to_manager_order),
            packed(contiguous_as, weight.permute(4, 3, 2, 1, 0), feat.dtype).flatten(0, 2),  # x runs fastest
            _kernel_generator(link.window),
            import_module("MinkowskiEngineBackend._C").ConvolutionMode.DEFAULT,
            source.key,
            target.key,
            maps.manager,
        )
        return out if target.from_manager_order is None else out.index_select(0, target.from_manager_order)


class _CoordinateMap:
    """Coordinates inserted into a coordinate manager, which may reorder them.

    The two permutations gather rows into the manager's order and back. They are None if it kept the order.
    """

    def __init__(self, manager: Any, coords: Tensor, name: str) -> None:
        self.key, (unique_index, _) = manager.insert_and_map(coords.int().contiguous(), [1, 1, 1], name)
        in_order = len(unique_index) == 0 or torch.equal(
            unique_index.long(), torch.arange(len(unique_index), device=unique_index.device)
        )
        self.to_manager_order = None if in_order else unique_index.long()
        self.from_manager_order = None if in_order else unique_index.argsort()


class _MinkowskiLink:
    """A `Link` as a coordinate manager of MinkowskiEngine, with one coordinate map for each side.

    Each output is placed on the fine grid where its window is anchored, and the convolution runs with stride 1 between
    the two maps. This supports any padding and both site rules, and not only those of the package.
    """

    def __init__(self, link: Link) -> None:
        me, window = _import_minkowski(), link.window
        fine, coarse, _ = link.fine.compact(link.coarse, window, 1 << 30)
        to_centre = Window.of(window.kernel, dilation=window.dilation).padding  # the package centres only odd kernels
        stride, anchor = constant([[1, *window.stride], [0, *to_centre]], fine)
        map_type = me.CoordinateMapType.CUDA if fine.is_cuda else me.CoordinateMapType.CPU
        # Without an explicit thread count, a manager changes the OpenMP thread count of the whole process.
        self.manager = me.CoordinateManager(3, torch.get_num_threads(), map_type)
        self.fine = _CoordinateMap(self.manager, fine, "fine")
        if link.is_submanifold:
            self.coarse = self.fine
        else:
            self.coarse = _CoordinateMap(self.manager, coarse * stride + anchor, "coarse")


@cache
def _import_minkowski() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import warns about a CPU-only build and about its own docstrings
        import MinkowskiEngine

    return MinkowskiEngine


@cache
def _kernel_generator(window: Window) -> Any:
    return _import_minkowski().KernelGenerator(list(window.kernel), 1, list(window.dilation), dimension=3)
