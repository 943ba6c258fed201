"""Adaptive pyramid context fusion (Lin et al., section II-A)."""

from collections.abc import Sequence
from typing import cast

from torch import nn

from sparsefuse import ops
from sparsefuse.errors import InputError, require_positive
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.ladders import Ladder, Level, SparseLadder
from sparsefuse.nn.selection import SelectionUnit
from sparsefuse.structures import foreign


class APCF(nn.Module):
    """Passes features down a pyramid and back up, `stacks` times. Levels keep their type, sites, order and width.

    `channels` are the widths, finest level first. `ladder` is the way between levels, by default that of sparse tensors
    which halve. The switches are rows 1 to 6 of the paper's table IV: a level that is left out passes unchanged.
    """

    def __init__(
        self,
        channels: Sequence[int],
        ladder: Ladder | None = None,
        stacks: int = 1,
        *,
        lowest: bool = True,
        highest: bool = True,
        top_down: bool = True,
        bottom_up: bool = True,
        selection: bool = True,
        reduction: int = 16,
    ) -> None:
        super().__init__()
        require_positive(stacks=stacks)
        self.channels, self.ladder = list(channels), ladder or SparseLadder()
        fused = range(not lowest, len(channels) - (not highest))
        if len(fused) < 2:
            raise InputError(f"APCF needs two levels to fuse, and these switches leave {len(fused)} of {len(channels)}")
        routes = [(level + 1, level) for level in reversed(fused[:-1]) if top_down]
        routes += [(level, level + 1) for level in fused[:-1] if bottom_up]
        self.steps = nn.ModuleList(
            _Step(self.channels, self.ladder, source, target, reduction if selection else None)
            for source, target in routes * stacks
        )

    def forward(self, pyramid: Sequence[Level]) -> list[Level]:
        levels, places = self.ladder.enter(pyramid, self.channels)
        for step in cast(Sequence[_Step], self.steps):
            levels[step.target] = step(levels[step.source], levels[step.target])
        return [
            foreign.with_feat(given, level.feat if rows is None else ops.gather(level.feat, rows))
            for given, level, rows in zip(pyramid, levels, places, strict=True)
        ]


class _Step(nn.Module):
    """`S(U(source), target)` or `S(D(source), target)`. It convolves at the finer level's width."""

    def __init__(self, channels: list[int], ladder: Ladder, source: int, target: int, reduction: int | None) -> None:
        super().__init__()
        self.source, self.target, finer = source, target, min(source, target)
        self.narrow = LinearBlock(channels[source], channels[finer]) if source > target else nn.Identity()
        self.carry = (ladder.up if source > target else ladder.down)(finer, channels[finer])
        joint = channels[target] + channels[finer]
        self.select = None if reduction is None else SelectionUnit(joint, reduction)
        self.restore = LinearBlock(joint, channels[target])

    def forward(self, source: Level, target: Level) -> Level:
        parts = [target.feat, self.carry(source.with_feat(self.narrow(source.feat)), target).feat]
        return target.with_feat(self.restore(parts if self.select is None else self.select(*parts, target.clouds)))
