"""Resamplers between adjacent levels of a pyramid. They let APCF work on points and on voxels alike."""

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

_MARGIN = 2  # how many cells a padded convolution's outputs may lie outside the box of its downsampled inputs
Level = Any  # a SparseTensor or a PointTensor: it has `feat`, `clouds` and `with_feat`


class Ladder(ABC):
    """A resampler: builds the upsampling and downsampling layers between adjacent levels of a pyramid.

    The layers are called with (source, target), and return the source's features at the target's coordinates. A
    subclass sets `kind` to the tensor class of its levels, and implements `up`, `down` and `spread`.
    """

    kind: ClassVar[type]

    @abstractmethod
    def up(self, level: int, channels: int) -> nn.Module:
        """Builds the layer that upsamples from `level + 1` to `level`, and keeps the width `channels`."""

    @abstractmethod
    def down(self, level: int, channels: int) -> nn.Module:
        """Builds the layer that downsamples from `level` to `level + 1`, and keeps the width `channels`."""

    @abstractmethod
    def spread(self, coarse: Level, fine: Level) -> Tensor:
        """Upsamples the features of `coarse` to the coordinates of `fine`, without learnt weights."""

    def arrange(self, level: Level) -> tuple[Level, Tensor | None]:
        """Returns the level with its rows grouped by cloud, and the `inverse` that restores the original rows.

        The inverse is None if no row has moved.
        """
        return level, None

    def enter(self, pyramid: Sequence[Level], channels: Sequence[int]) -> tuple[list[Level], list[Tensor | None]]:
        """Checks the type and width of each level, and returns the levels and the inverses that `arrange` gives."""
        for level in pyramid:
            if not isinstance(level, self.kind):
                raise InputError(
                    f"a {type(self).__name__} joins levels of {self.kind.__name__}, not of {type(level).__name__}"
                )
        widths = [level.feat.shape[1] for level in pyramid]
        if widths != list(channels):
            raise InputError(f"the pyramid must have the widths {list(channels)}, finest first, not {widths}")
        arranged = [self.arrange(level) for level in pyramid]
        return [level for level, _ in arranged], [inverse for _, inverse in arranged]


@dataclass(frozen=True)
class SparseLadder(Ladder):
    """A resampler for sparse tensors, made of strided and transposed convolutions.

    The voxel at `c` must have its parent at `floor(c / stride)` in the next level. Levels may also be tensors of spconv
    or MinkowskiEngine.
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
        # A voxel without a parent has the index -1, so it reads the row of zeros that is put first.
        return ops.gather(nn.functional.pad(coarse.feat, (0, 0, 1, 0)), parent.long() + 1)

    def enter(self, pyramid: Sequence[Level], channels: Sequence[int]) -> tuple[list[Level], list[Tensor | None]]:
        levels, inverses = super().enter([foreign.adopt(x) if foreign.is_sparse(x) else x for x in pyramid], channels)
        strides = [1, *ops.Window.of(1, self.stride).stride]
        for number, (fine, coarse) in enumerate(pairwise(level.grid.sites for level in levels), 1):
            axes = zip(fine.box.low, fine.box.high, strides, coarse.box.low, coarse.box.high, strict=True)
            is_outside = any(
                coarse_low < fine_low // stride - _MARGIN or coarse_high > fine_high // stride + _MARGIN
                for fine_low, fine_high, stride, coarse_low, coarse_high in axes
            )
            if len(coarse.coords) and is_outside:
                raise InputError(
                    f"level {number} does not lie where a stride of {self.stride} puts level {number - 1}: "
                    "levels go from fine to coarse, each with coordinates in its own cells"
                )
        return levels, inverses

    def arrange(self, level: SparseTensor) -> tuple[SparseTensor, Tensor | None]:
        return level.ordered()


@dataclass(frozen=True)
class PointLadder(Ladder):
    """A resampler for point tensors, which downsamples with `PointConv` and upsamples with `PointDeconv`.

    `radii` holds the density radius of each level but the coarsest, and `neighbors` the number of neighbours that
    downsampling reads there. Upsampling reads `up_neighbors`. `filters` is passed to both layers.
    """

    radii: Sequence[float]
    neighbors: Sequence[int]
    up_neighbors: int = 16
    filters: int = 32
    kind = PointTensor

    def up(self, level: int, channels: int) -> nn.Module:
        return PointDeconv(
            channels, channels, self.up_neighbors, self._for_level(self.radii, level), filters=self.filters
        )

    def down(self, level: int, channels: int) -> nn.Module:
        neighbors, radius = self._for_level(self.neighbors, level), self._for_level(self.radii, level)
        return PointConv(channels, channels, (), neighbors, radius, filters=self.filters)

    def spread(self, coarse: PointTensor, fine: PointTensor) -> Tensor:
        return coarse.interpolated(fine.sites).feat

    def _for_level(self, values: Sequence[Any], level: int) -> Any:
        if level >= len(values):
            raise InputError(f"radii and neighbors need an entry for each level but the coarsest, not {list(values)}")
        return values[level]
