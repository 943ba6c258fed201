"""The PointConv networks (Wu, Qi and Li): APCF-Net's backbone, and the baselines that it is measured against."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from sparsefuse import ops
from sparsefuse.errors import InputError, require_positive
from sparsefuse.models.classifier import Classifier
from sparsefuse.models.inputs import accept
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import LinearBlock, PointConv, PointDeconv, PointLadder
from sparsefuse.registry import register
from sparsefuse.structures import Points, PointTensor


class Plan(NamedTuple):
    """One entry for each level."""

    mlps: Sequence[Sequence[int]]  # its PointConv's hidden widths, and then its output width
    samples: Sequence[int]  # its farthest points in each cloud; a level of one is the centroid
    neighbors: Sequence[int]
    radii: Sequence[float]  # of the density of the points that it reads


SCENE = Plan(
    ((32, 32, 64), (64, 64, 128), (128, 128, 256), (256, 256, 512)),
    (1024, 256, 64, 36),
    (32,) * 4,
    (0.1, 0.2, 0.4, 0.8),
)
SHAPE = Plan(((64, 64, 128), (128, 128, 256), (256, 512, 1024)), (512, 128, 1), (32, 64, 128), (0.1, 0.2, 0.4))
SHAPE_MLP = (512, 256)
_DECODER = ((128, 128, 128), (256, 128), (256, 256), (512, 512))  # onto the input points, then onto each level


class PointConvBackbone(nn.Module):
    """One PointConv for each level of `plan`, with its widths scaled by `width`."""

    def __init__(self, in_channels: int, plan: Plan = SCENE, width: float = 1.0, filters: int = 32) -> None:
        super().__init__()
        mlps, samples, neighbors, radii = plan
        if not len(mlps) == len(samples) == len(neighbors) == len(radii):
            raise InputError(f"samples, neighbors and radii need {len(mlps)} entries each, one for each level")
        require_positive(width=width, samples=min(samples))
        self.samples, self._width = list(samples), width
        self.widths = self.scaled([mlp[-1] for mlp in mlps])
        self.ladder = PointLadder(list(radii)[1:], list(neighbors)[1:], min(16, *neighbors), filters)
        self.layers = nn.ModuleList(
            PointConv(*io, self.scaled(mlp[:-1]), k, radius, filters=filters)
            for io, mlp, k, radius in zip(pairwise([in_channels, *self.widths]), mlps, neighbors, radii, strict=True)
        )

    def scaled(self, widths: Sequence[int]) -> list[int]:
        return [max(1, round(channels * self._width)) for channels in widths]

    def forward(self, points: Points) -> list[PointTensor]:
        """The input, and then each level."""
        pyramid = [x := PointTensor.from_points(points)]
        for layer, count in zip(self.layers, self.samples, strict=True):
            x = layer(x, x.sites.centroids() if count == 1 else x.sites.sampled(count))
            pyramid.append(x)
        return pyramid


@register("model")
class PointConvSegmenter(nn.Module):
    """Labels every point, through a decoder that mirrors the backbone."""

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        width: float = 1.0,
        filters: int = 32,
        samples: Sequence[int] = SCENE.samples,
        neighbors: Sequence[int] = SCENE.neighbors,
        radii: Sequence[float] = SCENE.radii,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.backbone = backbone = PointConvBackbone(
            in_channels, Plan(SCENE.mlps, samples, neighbors, radii), width, filters
        )
        mlps, skips = [backbone.scaled(mlp) for mlp in _DECODER], [in_channels, *backbone.widths[:-1]]
        below = [*(mlp[-1] for mlp in mlps[1:]), backbone.widths[-1]]
        self.up, self.merge = nn.ModuleList(), nn.ModuleList()
        for (first, *rest), coarse, skip, radius in zip(mlps, below, skips, radii, strict=True):
            self.up.append(PointDeconv(coarse, first, backbone.ladder.up_neighbors, radius, filters=filters))
            self.merge.append(nn.Sequential(*(LinearBlock(*io) for io in pairwise([first + skip, *rest]))))
        self.classifier = Classifier([mlps[0][-1]] * 2, num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        *skips, x = self.backbone(accept(self, points))
        for skip, up, merge in reversed(list(zip(skips, self.up, self.merge, strict=True))):
            x = skip.with_feat(merge([up(x, skip).feat, skip.feat]))
        return self.classifier(x.feat)


@register("model")
class PointConvClassifier(nn.Module):
    """Labels each cloud from the maximum of its last level."""

    per_cloud = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        width: float = 1.0,
        filters: int = 32,
        samples: Sequence[int] = SHAPE.samples,
        neighbors: Sequence[int] = SHAPE.neighbors,
        radii: Sequence[float] = SHAPE.radii,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.backbone = PointConvBackbone(in_channels, Plan(SHAPE.mlps, samples, neighbors, radii), width, filters)
        self.classifier = Classifier([self.backbone.widths[-1], *self.backbone.scaled(SHAPE_MLP)], num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        top = self.backbone(accept(self, points))[-1]
        return self.classifier(ops.segment_max(top.feat, top.clouds))
