"""APCF-Net (Lin et al., fig. 1): the PointConv backbone, APCF, a representation head and a classifier."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from sparsefuse.models.classifier import Classifier
from sparsefuse.models.inputs import accept
from sparsefuse.models.pointconv import SCENE, SHAPE, SHAPE_MLP, Plan, PointConvBackbone
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import APCF, Ladder, PyramidClassificationHead, PyramidSegmentationHead
from sparsefuse.registry import register
from sparsefuse.structures import Points
from sparsefuse.validation import check_arguments


def build_apcf(channels: Sequence[int], ladder: Ladder, options: Mapping[str, Any] | None) -> APCF:
    """From a model's `apcf` key."""
    build = partial(APCF, channels, ladder)
    return build(**check_arguments(build, options or {}, "model.apcf"))


@register("model")
class APCFSegmenter(nn.Module):
    """Labels every point. `apcf` holds `APCF`'s switches, the rows of the paper's tables IV and V."""

    cpu_batch_points = 1 << 16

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
        apcf: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.backbone = PointConvBackbone(in_channels, Plan(SCENE.mlps, samples, neighbors, radii), width, filters)
        widths, ladder = self.backbone.widths, self.backbone.ladder
        self.apcf = build_apcf(widths, ladder, apcf)
        self.head = PyramidSegmentationHead(widths, 2 * widths[0], ladder)
        self.classifier = Classifier([2 * widths[0] + in_channels, 2 * widths[0]], num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        x, *pyramid = self.backbone(accept(self, points))
        fused = pyramid[0].with_feat(self.head(self.apcf(pyramid)))
        return self.classifier([fused.interpolated(x.sites).feat, x.feat])


@register("model")
class APCFClassifier(nn.Module):
    """Labels each cloud."""

    per_cloud = True
    cpu_batch_points = 1 << 14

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
        apcf: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.backbone = PointConvBackbone(in_channels, Plan(SHAPE.mlps, samples, neighbors, radii), width, filters)
        self.apcf = build_apcf(self.backbone.widths, self.backbone.ladder, apcf)
        self.head = PyramidClassificationHead(self.backbone.widths, self.backbone.ladder)
        self.classifier = Classifier([self.head.out_channels, *self.backbone.scaled(SHAPE_MLP)], num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        return self.classifier(self.head(self.apcf(self.backbone(accept(self, points))[1:])))
