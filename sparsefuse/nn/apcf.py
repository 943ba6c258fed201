"""Adaptive pyramid context fusion (Lin et al., section II-A)."""

from collections.abc import Iterable, Sequence
from typing import cast

from torch import nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.ladders import Ladder, Level, SparseLadder
from sparsefuse.nn.selection import SelectionUnit
from sparsefuse.structures import foreign
from sparsefuse.validation import PositiveInt, validated


class APCF(nn.Module):
    """Adaptive pyramid context fusion: a neck that exchanges features between the levels of a feature pyramid.

    It makes a top-down pass and then a bottom-up pass, `stacks` times. `channels` holds the width of each level, finest
    first. `ladder` resamples between adjacent levels; the default is for sparse tensors with a stride of 2.

    The switches are rows 1 to 6 of the paper's table IV. `lowest` and `highest` include the finest and the coarsest
    level, and a level that is left out passes unchanged. `top_down` and `bottom_up` enable the two passes. `selection`
    enables the `SelectionUnit` of each step, and `reduction` is passed to it.
    """

    @validated
    def __init__(
        self,
        channels: Sequence[int],
        ladder: Ladder | None = None,
        stacks: PositiveInt = 1,
        *,
        lowest: bool = True,
        highest: bool = True,
        top_down: bool = True,
        bottom_up: bool = True,
        selection: bool = True,
        reduction: int = 16,
    ) -> None:
        super().__init__()
        self.channels, self.ladder = list(channels), ladder or SparseLadder()
        fused = range(0 if lowest else 1, len(channels) if highest else len(channels) - 1)
        if len(fused) < 2:
            raise InputError(f"APCF needs two levels to fuse, and these switches leave {len(fused)} of {len(channels)}")
        routes = []
        if top_down:
            routes += [(level + 1, level) for level in reversed(fused[:-1])]
        if bottom_up:
            routes += [(level, level + 1) for level in fused[:-1]]
        self.steps = nn.ModuleList(
            _FusionStep(self.channels, self.ladder, source, target, reduction if selection else None)
            for source, target in routes * stacks
        )

    def freeze_unread(self, read_levels: Iterable[int]) -> None:
        """Freezes the steps that reach none of those output levels. DDP refuses a weight that gets no gradient."""
        needed = set(read_levels)
        for step in reversed(cast(Sequence[_FusionStep], self.steps)):
            if step.target in needed:
                needed.add(step.source)
            else:
                step.requires_grad_(False)

    def forward(self, pyramid: Sequence[Level]) -> list[Level]:
        """Returns the fused levels. Each keeps the type, coordinates, row order and width of its input."""
        levels, inverses = self.ladder.enter(pyramid, self.channels)
        for step in cast(Sequence[_FusionStep], self.steps):
            levels[step.target] = step(levels[step.source], levels[step.target])
        return [
            foreign.with_feat(original, level.feat if inverse is None else ops.gather(level.feat, inverse))
            for original, level, inverse in zip(pyramid, levels, inverses, strict=True)
        ]


class _FusionStep(nn.Module):
    """Resamples one level onto an adjacent one, and fuses the two.

    In the paper this is `S(U(source), target)` or `S(D(source), target)`. It convolves at the finer level's width.
    """

    def __init__(self, channels: list[int], ladder: Ladder, source: int, target: int, reduction: int | None) -> None:
        super().__init__()
        self.source, self.target = source, target
        finer = min(source, target)
        self.narrow = LinearBlock(channels[source], channels[finer]) if source > target else nn.Identity()
        build_resampler = ladder.up if source > target else ladder.down
        self.carry = build_resampler(finer, channels[finer])
        concat_channels = channels[target] + channels[finer]
        self.select = None if reduction is None else SelectionUnit(concat_channels, reduction)
        self.restore = LinearBlock(concat_channels, channels[target])

    def forward(self, source: Level, target: Level) -> Level:
        resampled = self.carry(source.with_feat(self.narrow(source.feat)), target).feat
        if self.select is None:
            return target.with_feat(self.restore([target.feat, resampled]))
        return target.with_feat(self.restore(self.select(target.feat, resampled, target.clouds)))
