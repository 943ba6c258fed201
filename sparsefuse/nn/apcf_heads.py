"""APCF's representation heads (section II-C), which turn a pyramid into the features that a classifier reads."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.ladders import Ladder, Level, SparseLadder


class PyramidSegmentationHead(nn.Module):
    """Every level at the finest level's sites and width, side by side, through one more layer (fig. 2b).

    That layer is linear before its norm, so each level's share of it runs at the level's own sites.
    """

    def __init__(self, channels: Sequence[int], out_channels: int, ladder: Ladder | None = None) -> None:
        super().__init__()
        self.channels, self.ladder = list(channels), ladder or SparseLadder()
        self.rescale = nn.ModuleList([nn.Identity(), *(LinearBlock(width, channels[0]) for width in channels[1:])])
        self.fuse = LinearBlock(len(channels) * channels[0], out_channels)

    def forward(self, pyramid: Sequence[Level]) -> Tensor:  # -> [N_finest, out_channels]
        levels, places = self.ladder.enter(pyramid, self.channels)
        weights, coarse = self.fuse.op.weight.chunk(len(levels), dim=1), None
        for level, rescale, weight in reversed(list(zip(levels, self.rescale, weights, strict=True))):
            total = ops.linear(rescale(level.feat), weight)
            coarse = level.with_feat(total if coarse is None else total + self.ladder.spread(coarse, level))
        assert coarse is not None
        out = self.fuse.finish(coarse.feat)
        return out if places[0] is None else ops.gather(out, places[0])


class PyramidClassificationHead(nn.Module):
    """The maxima of the two coarsest levels over each cloud, side by side (fig. 2a)."""

    def __init__(self, channels: Sequence[int], ladder: Ladder | None = None) -> None:
        super().__init__()
        self.channels, self.ladder = list(channels), ladder or SparseLadder()
        self.out_channels = sum(channels[-2:])

    def forward(self, pyramid: Sequence[Level]) -> Tensor:  # -> [B, out_channels]
        levels, _ = self.ladder.enter(pyramid, self.channels)
        return torch.cat([ops.segment_max(level.feat, level.clouds) for level in levels[-2:]], 1)
