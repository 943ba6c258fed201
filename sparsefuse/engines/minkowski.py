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
    name = "minkowski"
    package = "MinkowskiEngine"
    remedy = "bash tools/install_engines.sh minkowski"

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu" or (device.type == "cuda" and _package().is_cuda_available())

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return torch.float32, torch.float64

    def run(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool) -> Tensor:
        me = _package()
        sites = link.cached(_Translation)
        source, target = (sites.coarse, sites.fine) if transposed else (sites.fine, sites.coarse)
        function = me.MinkowskiConvolutionTransposeFunction if transposed else me.MinkowskiConvolutionFunction
        out = function.apply(
            feat if source.ours is None else feat.index_select(0, source.ours),
            packed(contiguous_as, weight.permute(4, 3, 2, 1, 0), feat.dtype).flatten(0, 2),  # x runs fastest
            _generator(link.window),
            import_module("MinkowskiEngineBackend._C").ConvolutionMode.DEFAULT,
            source.key,
            target.key,
            sites.manager,
        )
        return out if target.theirs is None else out.index_select(0, target.theirs)


class _Map:
    """Sites in a coordinate manager, which need not keep their order."""

    def __init__(self, manager: Any, coords: Tensor, name: str) -> None:
        self.key, (kept, _) = manager.insert_and_map(coords.int().contiguous(), [1, 1, 1], name)
        in_order = len(kept) == 0 or torch.equal(kept.long(), torch.arange(len(kept), device=kept.device))
        self.ours = None if in_order else kept.long()  # our row at each of its rows
        self.theirs = None if in_order else kept.argsort()  # its row at each of ours


class _Translation:
    """A link in MinkowskiEngine's terms.

    Each output is placed on the fine grid where its window is anchored, and the convolution has stride 1 between the
    two given sets. So any padding and either site rule can be had, not only the package's own.
    """

    def __init__(self, link: Link) -> None:
        me, window = _package(), link.window
        fine, coarse, _ = link.fine.compact(link.coarse, window, 1 << 30)
        reach = Window.of(window.kernel, dilation=window.dilation).padding  # it centres odd kernels only
        stride, anchor = constant([[1, *window.stride], [0, *reach]], fine)
        kind = me.CoordinateMapType.CUDA if fine.is_cuda else me.CoordinateMapType.CPU
        # Left to choose, a manager sets the whole process's OpenMP thread count.
        self.manager = me.CoordinateManager(3, torch.get_num_threads(), kind)
        self.fine = _Map(self.manager, fine, "fine")
        self.coarse = self.fine if link.is_submanifold else _Map(self.manager, coarse * stride + anchor, "coarse")


@cache
def _package() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about its CPU build, and its own docstrings
        import MinkowskiEngine

    return MinkowskiEngine


@cache
def _generator(window: Window) -> Any:
    return _package().KernelGenerator(list(window.kernel), 1, list(window.dilation), dimension=3)
