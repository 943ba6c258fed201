"""A sparse encoder that returns its whole pyramid."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.blocks import SparseConvBlock
from sparsefuse.nn.conv import SparseConv3d, SubmanifoldConv3d
from sparsefuse.registry import build, takes
from sparsefuse.structures import SparseTensor

_HALVE = ops.Window.of(2, 2)


class SparseEncoder(nn.Module):
    """One level for each of `channels`, each half as fine as the last: a convolution, and then `depths` blocks.

    `block` names a registered layer, which is built from two widths and maps a `SparseTensor` to one on the same sites.
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        depths: Sequence[int],
        block: Mapping[str, Any] | None = None,
        engine: str = "auto",
    ) -> None:
        super().__init__()
        if len(channels) != len(depths) or not channels:
            raise InputError(f"channels and depths need one entry for each level, not {channels} and {depths}")
        block = block or {"type": "ResidualBlock"}
        block = {**({"engine": engine} if takes(block, "engine", "layer") else {}), **block}
        self.channels, self.stages = list(channels), nn.ModuleList()
        for level, (fine, width, depth) in enumerate(zip([in_channels, *channels], channels, depths, strict=False)):
            conv = (SparseConv3d if level else SubmanifoldConv3d)(fine, width, engine=engine)
            blocks = [build(block, width, width, kind="layer") for _ in range(depth)]
            self.stages.append(nn.Sequential(SparseConvBlock(conv), *blocks))

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        grid, pyramid = x.grid, []
        for _ in self.channels[1:]:  # sizing a level waits for the GPU, which costs least before any work is queued
            grid = grid.coarser(_HALVE)
        for stage in self.stages:
            pyramid.append(x := stage(x))
        return pyramid
