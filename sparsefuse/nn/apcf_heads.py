"""APCF's representation heads (section II-C), which turn a pyramid into the features that a classifier reads."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.ladders import Ladder, Level, SparseLadder


class PyramidSegmentationHead(nn.Module):
    """Merges a pyramid into one feature vector for each row of its finest level (APCF fig. 2b).

    Every level is projected to the finest level's width and upsampled to its coordinates, and their concatenation
    passes through a `LinearBlock`. That block is linear before its norm, so each level is multiplied by its slice of
    the weight before it is upsampled. `channels` and `ladder` are the same as for `APCF`.
    """

    def __init__(self, channels: Sequence[int], out_channels: int, ladder: Ladder | None = None) -> None:
        super().__init__()
        self.channels, self.ladder = list(channels), ladder or SparseLadder()
        self.rescale = nn.ModuleList([nn.Identity(), *(LinearBlock(width, channels[0]) for width in channels[1:])])
        self.fuse = LinearBlock(len(channels) * channels[0], out_channels)

    def forward(self, pyramid: Sequence[Level]) -> Tensor:  # -> [N_finest, out_channels]
        levels, inverses = self.ladder.enter(pyramid, self.channels)
        weights = self.fuse.op.weight.chunk(len(levels), dim=1)
        merged = None
        for level, rescale, weight in reversed(list(zip(levels, self.rescale, weights, strict=True))):
            projected = ops.linear(rescale(level.feat), weight)
            merged = level.with_feat(projected if merged is None else projected + self.ladder.spread(merged, level))
        assert merged is not None
        out = self.fuse.finish(merged.feat)
        return out if inverses[0] is None else ops.gather(out, inverses[0])


class PyramidClassificationHead(nn.Module):
    """Max-pools the two coarsest levels over each cloud, and concatenates the results (APCF fig. 2a).

    `channels` and `ladder` are the same as for `APCF`. The attribute `out_channels` is the width of the result.
    """

    def __init__(self, channels: Sequence[int], ladder: Ladder | None = None) -> None:
        super().__init__()
        self.channels, self.ladder = list(channels), ladder or SparseLadder()
        self.out_channels = sum(channels[-2:])

    def forward(self, pyramid: Sequence[Level]) -> Tensor:  # -> [B, out_channels]
        levels, _ = self.ladder.enter(pyramid, self.channels)
        return torch.cat([ops.segment_max(level.feat, level.clouds) for level in levels[-2:]], 1)
