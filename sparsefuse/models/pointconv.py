"""The PointConv networks (Wu, Qi and Li): APCF-Net's backbone, and the baselines that it is measured against."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.models.classifier import Classifier
from sparsefuse.models.inputs import checked_input
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import LinearBlock, PointConv, PointDeconv, PointLadder
from sparsefuse.registry import register
from sparsefuse.structures import Points, PointTensor
from sparsefuse.validation import PositiveFloat, validated


class BackboneSpec(NamedTuple):
    """The architecture of a `PointConvBackbone`. Every field has one entry for each level, finest first."""

    mlps: Sequence[Sequence[int]]  # the hidden widths of the level's PointConv, and then its output width
    samples: Sequence[int]  # how many points farthest-point sampling keeps of each cloud; 1 means the centroid
    neighbors: Sequence[int]
    radii: Sequence[float]  # the radius of the density estimate on the level's input points


SCENE = BackboneSpec(
    mlps=((32, 32, 64), (64, 64, 128), (128, 128, 256), (256, 256, 512)),
    samples=(1024, 256, 64, 36),
    neighbors=(32, 32, 32, 32),
    radii=(0.1, 0.2, 0.4, 0.8),
)
SHAPE = BackboneSpec(
    mlps=((64, 64, 128), (128, 128, 256), (256, 512, 1024)),
    samples=(512, 128, 1),
    neighbors=(32, 64, 128),
    radii=(0.1, 0.2, 0.4),
)
SHAPE_MLP = (512, 256)
_DECODER_MLPS = ((128, 128, 128), (256, 128), (256, 256), (512, 512))  # finest first, from the input points


class PointConvBackbone(nn.Module):
    """An encoder that downsamples by farthest-point sampling, with one `PointConv` for each level.

    `plan` gives each level's widths, number of points, number of neighbours and density radius; the default is for
    scenes. `width` scales all widths. The attributes `widths` and `ladder` are what `APCF` needs to fuse the levels.
    """

    @validated
    def __init__(
        self, in_channels: int, plan: BackboneSpec = SCENE, width: PositiveFloat = 1.0, filters: int = 32
    ) -> None:
        super().__init__()
        mlps, samples, neighbors, radii = plan
        if not len(mlps) == len(samples) == len(neighbors) == len(radii):
            raise InputError(f"samples, neighbors and radii need {len(mlps)} entries each, one for each level")
        if not min(samples) > 0:
            raise InputError(f"samples should be greater than 0, not {min(samples)}")
        self.samples, self._width = list(samples), width
        self.widths = self.scaled([mlp[-1] for mlp in mlps])
        self.ladder = PointLadder(list(radii)[1:], list(neighbors)[1:], min(16, *neighbors), filters)
        in_out = pairwise([in_channels, *self.widths])
        self.layers = nn.ModuleList(
            PointConv(c_in, c_out, self.scaled(mlp[:-1]), k, radius, filters=filters)
            for (c_in, c_out), mlp, k, radius in zip(in_out, mlps, neighbors, radii, strict=True)
        )

    def scaled(self, widths: Sequence[int]) -> list[int]:
        return [max(1, round(channels * self._width)) for channels in widths]

    def forward(self, points: Points) -> list[PointTensor]:
        """Returns the input as a `PointTensor`, followed by each level from fine to coarse."""
        x = PointTensor.from_points(points)
        pyramid = [x]
        for layer, count in zip(self.layers, self.samples, strict=True):
            x = layer(x, x.sites.centroids() if count == 1 else x.sites.sampled(count))
            pyramid.append(x)
        return pyramid


@register("model")
class PointConvSegmenter(nn.Module):
    """PointConv for semantic segmentation: an encoder and a mirrored decoder with skip connections label every point.

    `width` scales all channel counts, and `filters` is passed to each `PointConv`. `samples`, `neighbors` and `radii`
    hold, for each of the four levels, the points kept of each cloud, the neighbours read and the density radius.
    """

    input_position = "last"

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
            in_channels, BackboneSpec(SCENE.mlps, samples, neighbors, radii), width, filters
        )
        mlps, skip_widths = [backbone.scaled(mlp) for mlp in _DECODER_MLPS], [in_channels, *backbone.widths[:-1]]
        coarse_widths = [*(mlp[-1] for mlp in mlps[1:]), backbone.widths[-1]]
        self.up, self.merge = nn.ModuleList(), nn.ModuleList()
        for (up_width, *merge_widths), coarse_width, skip_width, radius in zip(
            mlps, coarse_widths, skip_widths, radii, strict=True
        ):
            self.up.append(PointDeconv(coarse_width, up_width, backbone.ladder.up_neighbors, radius, filters=filters))
            in_out = pairwise([up_width + skip_width, *merge_widths])
            self.merge.append(nn.Sequential(*(LinearBlock(c_in, c_out) for c_in, c_out in in_out)))
        self.classifier = Classifier([mlps[0][-1]] * 2, num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        *skips, x = self.backbone(checked_input(self, points))
        for skip, up, merge in reversed(list(zip(skips, self.up, self.merge, strict=True))):
            x = skip.with_feat(merge([up(x, skip).feat, skip.feat]))
        return self.classifier(x.feat)


@register("model")
class PointConvClassifier(nn.Module):
    """PointConv for classification: it max-pools the encoder's last level, and gives one label for each cloud.

    The arguments are those of `PointConvSegmenter`, for three levels. A level with one sample is the cloud's centroid.
    """

    per_cloud = True
    input_position = "last"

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
        self.backbone = PointConvBackbone(
            in_channels, BackboneSpec(SHAPE.mlps, samples, neighbors, radii), width, filters
        )
        self.classifier = Classifier([self.backbone.widths[-1], *self.backbone.scaled(SHAPE_MLP)], num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        coarsest = self.backbone(checked_input(self, points))[-1]
        return self.classifier(ops.segment_max(coarsest.feat, coarsest.clouds))
