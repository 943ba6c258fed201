"""SparseFuseNet: a sparse encoder, APCF across its pyramid, and FSM joining it to a point branch."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from annotated_types import MinLen
from torch import nn

from sparsefuse import ops
from sparsefuse.models.apcf_net import build_apcf
from sparsefuse.models.classifier import Classifier
from sparsefuse.models.inputs import checked_input
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import (
    FSM,
    LinearBlock,
    PyramidSegmentationHead,
    SparseConvBlock,
    SparseEncoder,
    SparseLadder,
    SubmanifoldConv3d,
)  # fmt: skip
from sparsefuse.registry import register
from sparsefuse.structures import Grid, Points, SparseTensor
from sparsefuse.validation import PositiveFloat, PositiveInt, validated


@register("model")
class SparseFuseNet(nn.Module):
    """A point-voxel network for semantic segmentation, with APCF and its head in place of a decoder.

    Each voxel, a cube of `voxel_size`, max-pools the embeddings of its points. Each point also keeps its embedding,
    which `FSM` fuses with the voxel's output. So the voxels can be coarse, which is where the speed comes from.

    `apcf` holds keyword arguments for `APCF`. Without `fsm` the point and voxel branches are added. `channels`,
    `depths` and `block` are those of `SparseEncoder`.
    """

    cpu_batch_points = 1 << 16
    input_position = "first"

    @validated
    def __init__(
        self,
        in_channels: PositiveInt,
        num_classes: int,
        voxel_size: PositiveFloat = 0.05,
        channels: Annotated[Sequence[PositiveInt], MinLen(1)] = (32, 64, 96, 128, 192),
        depths: Sequence[int] = (0, 1, 1, 2, 2),
        block: Mapping[str, Any] | None = None,
        apcf: Mapping[str, Any] | None = None,
        fsm: bool = True,
        engine: str = "auto",
        scatter: str = "auto",
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.voxel_size, self.scatter = voxel_size, ops.scatter_backend(scatter)
        width, ladder = channels[0], SparseLadder(engine=engine)
        self.embed, self.point = LinearBlock(in_channels + 3, width), LinearBlock(width, width)
        self.encoder = SparseEncoder(width, channels, depths, block, engine)
        self.apcf = build_apcf(channels, ladder, apcf)
        self.head = PyramidSegmentationHead(channels, width, ladder)
        # The head copies each coarse voxel to all of its children, and this convolution smooths the resulting blocks.
        self.smooth = SparseConvBlock(SubmanifoldConv3d(width, width, engine=engine))
        self.fsm = FSM(width, scatter) if fsm else None
        self.classifier = Classifier([width, width], num_classes)

    def forward(self, points: Points) -> Prediction:
        points = checked_input(self, points)
        voxels = ops.voxelize(points.coord, points.clouds, self.voxel_size, len(self.encoder.stages) - 1)
        position_in_voxel = 2 * voxels.fraction.to(points.feat.dtype) - 1  # from -1 to 1
        feat = self.embed(torch.cat([points.feat, position_in_voxel], 1))
        pooled = ops.scatter(feat, voxels.inverse, len(voxels.coords), "max", self.scatter)
        x = SparseTensor(pooled, Grid.from_voxels(voxels))
        voxel = self.smooth(x.with_feat(self.head(self.apcf(self.encoder(x))))).feat
        point = self.point(feat)
        if self.fsm is None:
            return self.classifier(point + ops.gather(voxel, voxels.inverse))
        return self.classifier(self.fsm(point, voxel, points.clouds, voxels.inverse))
