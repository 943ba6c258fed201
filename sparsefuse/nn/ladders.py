"""The ways between adjacent levels of a pyramid: all that APCF needs to know of points or of voxels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.blocks import SparseConvBlock
from sparsefuse.nn.conv import SparseConv3d, SparseConvTranspose3d
from sparsefuse.nn.pointconv import PointConv, PointDeconv
from sparsefuse.ops.window import Size
from sparsefuse.structures import PointTensor, SparseTensor, foreign

_SLACK = 2  # cells that a padded window may reach past the sites that it reads
Level = Any  # a SparseTensor or a PointTensor: it has `feat`, `clouds` and `with_feat`


class Ladder(ABC):
    """`up` and `down` build modules that are called with (source, target) and return a level on the target's sites."""

    kind: ClassVar[type]

    @abstractmethod
    def up(self, level: int, channels: int) -> nn.Module:
        """From `level + 1` to `level`."""

    @abstractmethod
    def down(self, level: int, channels: int) -> nn.Module:
        """From `level` to `level + 1`."""

    @abstractmethod
    def spread(self, coarse: Level, fine: Level) -> Tensor:
        """The features of `coarse` on the sites of `fine`, with no weights to learn."""

    def arrange(self, level: Level) -> tuple[Level, Tensor | None]:
        """The level with each cloud's rows together, and each old row's place unless nothing has moved."""
        return level, None

    def enter(self, pyramid: Sequence[Level], channels: Sequence[int]) -> tuple[list[Level], list[Tensor | None]]:
        """Checks a pyramid against its widths, and arranges each level."""
        if strays := [type(level).__name__ for level in pyramid if not isinstance(level, self.kind)]:
            raise InputError(f"a {type(self).__name__} joins levels of {self.kind.__name__}, not of {strays[0]}")
        if (widths := [level.feat.shape[1] for level in pyramid]) != list(channels):
            raise InputError(f"the pyramid must have the widths {list(channels)}, finest first, not {widths}")
        arranged = [self.arrange(level) for level in pyramid]
        return [level for level, _ in arranged], [rows for _, rows in arranged]


@dataclass(frozen=True)
class SparseLadder(Ladder):
    """Strided and transposed convolutions. A site `c` lies in the site `floor(c / stride)` of the next level.

    Levels may also be tensors of spconv or MinkowskiEngine.
    """

    stride: Size = 2
    engine: str = "auto"
    kind = SparseTensor

    def up(self, level: int, channels: int) -> nn.Module:
        return SparseConvBlock(
            SparseConvTranspose3d(channels, channels, self.stride, self.stride, 0, engine=self.engine)
        )

    def down(self, level: int, channels: int) -> nn.Module:
        return SparseConvBlock(SparseConv3d(channels, channels, self.stride, self.stride, 0, engine=self.engine))

    def spread(self, coarse: SparseTensor, fine: SparseTensor) -> Tensor:
        parent = fine.grid.link(coarse.grid, ops.Window.of(self.stride, self.stride, 0)).up().rows.amax(1)
        return ops.gather(nn.functional.pad(coarse.feat, (0, 0, 1, 0)), parent.long() + 1)  # zeros for an orphan

    def enter(self, pyramid: Sequence[Level], channels: Sequence[int]) -> tuple[list[Level], list[Tensor | None]]:
        levels, places = super().enter([foreign.adopt(x) if foreign.is_sparse(x) else x for x in pyramid], channels)
        steps = [1, *ops.Window.of(1, self.stride).stride]
        for number, (fine, coarse) in enumerate(pairwise(level.grid.sites for level in levels), 1):
            ends = zip(fine.box.low, fine.box.high, steps, coarse.box.low, coarse.box.high, strict=True)
            if len(coarse.coords) and any(c < a // s - _SLACK or d > b // s + _SLACK for a, b, s, c, d in ends):
                raise InputError(
                    f"level {number} does not lie where a stride of {self.stride} puts level {number - 1}: "
                    "levels go from fine to coarse, each with coordinates in its own cells"
                )
        return levels, places

    def arrange(self, level: SparseTensor) -> tuple[SparseTensor, Tensor | None]:
        return level.ordered()


@dataclass(frozen=True)
class PointLadder(Ladder):
    """PointConv and PointDeconv. Each level but the coarsest has a density radius, and a count of neighbours there."""

    radii: Sequence[float]
    neighbors: Sequence[int]
    up_neighbors: int = 16
    filters: int = 32
    kind = PointTensor

    def up(self, level: int, channels: int) -> nn.Module:
        return PointDeconv(channels, channels, self.up_neighbors, self._at(self.radii, level), filters=self.filters)

    def down(self, level: int, channels: int) -> nn.Module:
        neighbors, radius = self._at(self.neighbors, level), self._at(self.radii, level)
        return PointConv(channels, channels, (), neighbors, radius, filters=self.filters)

    def spread(self, coarse: PointTensor, fine: PointTensor) -> Tensor:
        return coarse.interpolated(fine.sites).feat

    def _at(self, values: Sequence[Any], level: int) -> Any:
        if level >= len(values):
            raise InputError(f"radii and neighbors need an entry for each level but the coarsest, not {list(values)}")
        return values[level]
