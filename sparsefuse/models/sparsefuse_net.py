"""SparseFuseNet: a sparse encoder, APCF across its pyramid, and FSM joining it to a point branch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sparsefuse import ops
from sparsefuse.errors import require_positive
from sparsefuse.models.apcf_net import build_apcf
from sparsefuse.models.classifier import Classifier
from sparsefuse.models.inputs import accept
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


@register("model")
class SparseFuseNet(nn.Module):
    """Labels every point. A voxel pools its points' embeddings, and each point keeps its own beside the voxel's.

    So voxels can be coarse, which is where the speed comes from. APCF and its head take the place of a decoder.
    `apcf` holds `APCF`'s switches, and without `fsm` the branches are added. The rest is `SparseEncoder`'s.
    """

    cpu_batch_points = 1 << 16

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        voxel_size: float = 0.05,
        channels: Sequence[int] = (32, 64, 96, 128, 192),
        depths: Sequence[int] = (0, 1, 1, 2, 2),
        block: Mapping[str, Any] | None = None,
        apcf: Mapping[str, Any] | None = None,
        fsm: bool = True,
        engine: str = "auto",
        scatter: str = "auto",
    ) -> None:
        super().__init__()
        require_positive(in_channels=in_channels, voxel_size=voxel_size, channels=min(channels, default=0))
        self.in_channels, self.num_classes = in_channels, num_classes
        self.voxel_size, self.scatter = voxel_size, ops.scatter_backend(scatter)
        width, ladder = channels[0], SparseLadder(engine=engine)
        self.embed, self.point = LinearBlock(in_channels + 3, width), LinearBlock(width, width)
        self.encoder = SparseEncoder(width, channels, depths, block, engine)
        self.apcf = build_apcf(channels, ladder, apcf)
        self.head = PyramidSegmentationHead(channels, width, ladder)
        self.smooth = SparseConvBlock(SubmanifoldConv3d(width, width, engine=engine))  # the head's levels are blocky
        self.fsm = FSM(width, scatter) if fsm else None
        self.classifier = Classifier([width, width], num_classes)

    def forward(self, points: Points) -> Prediction:
        points = accept(self, points)
        voxels = ops.voxelize(points.coord, points.clouds, self.voxel_size)
        feat = self.embed(torch.cat([points.feat, 2 * voxels.fraction.to(points.feat.dtype) - 1], 1))
        x = SparseTensor(
            ops.scatter(feat, voxels.inverse, len(voxels.coords), "max", self.scatter), Grid.from_voxels(voxels)
        )
        voxel = self.smooth(x.with_feat(self.head(self.apcf(self.encoder(x))))).feat
        point = self.point(feat)
        if self.fsm is None:
            return self.classifier(point + ops.gather(voxel, voxels.inverse))
        return self.classifier(self.fsm(point, voxel, points.clouds, voxels.inverse))
