"""A backbone and a neck for mmdetection3d: `custom_imports = dict(imports=[this module])`."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet3d.registry import MODELS
from torch import Tensor, nn

from sparsefuse.errors import InputError
from sparsefuse.nn import APCF, PyramidSegmentationHead, SparseEncoder, SparseLadder
from sparsefuse.structures import SparseTensor


@MODELS.register_module()
class SparseFuseBackbone(nn.Module):
    """`SparseEncoder` as the backbone of a `MinkUNet` segmentor. It returns a feature pyramid for `APCFNeck`.

    `batch_first` says whether the batch index is the first column of `coors` or the last, and must match the data
    preprocessor's setting.
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int] = (32, 64, 96, 128, 192),
        depths: Sequence[int] = (1, 1, 1, 2, 2),
        batch_first: bool = True,
        engine: str = "auto",
    ) -> None:
        super().__init__()
        self.batch_first, self.encoder = batch_first, SparseEncoder(in_channels, channels, depths, engine=engine)

    def forward(self, voxel_features: Tensor, coors: Tensor) -> list[SparseTensor]:  # [V, C], integer [V, 4]
        coors = coors if self.batch_first else coors.roll(1, 1)
        batch_steps = coors[:, 0].diff(prepend=coors.new_zeros(1))
        if len(coors) > 1 and bool(torch.logical_or(batch_steps < 0, batch_steps > 1).any()):
            raise InputError(
                f"the batch index is not where batch_first={self.batch_first} says: match the data_preprocessor"
            )
        return self.encoder(SparseTensor(voxel_features, coors))


@MODELS.register_module()
class APCFNeck(nn.Module):
    """`APCF` as a neck, on a pyramid of sparsefuse, spconv or MinkowskiEngine tensors. `options` are passed to it.

    With `out_channels` it returns features [V, out_channels] on the finest level, and otherwise the fused pyramid.
    """

    def __init__(
        self, in_channels: Sequence[int], out_channels: int | None = None, engine: str = "auto", **options: Any
    ) -> None:
        super().__init__()
        ladder = SparseLadder(engine=engine)
        self.apcf = APCF(in_channels, ladder, **options)
        self.head = PyramidSegmentationHead(in_channels, out_channels, ladder) if out_channels else nn.Identity()

    def forward(self, pyramid: Sequence[Any]) -> Any:
        return self.head(self.apcf(pyramid))
