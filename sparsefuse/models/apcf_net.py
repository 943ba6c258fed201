"""APCF-Net (Lin et al., fig. 1): the PointConv backbone, APCF, a representation head and a classifier."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from sparsefuse.models.classifier import Classifier
from sparsefuse.models.inputs import checked_input
from sparsefuse.models.pointconv import SCENE, SHAPE, SHAPE_MLP, BackboneSpec, PointConvBackbone
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import APCF, Ladder, PyramidClassificationHead, PyramidSegmentationHead
from sparsefuse.registry import register
from sparsefuse.structures import Points
from sparsefuse.validation import check_arguments


def build_apcf(channels: Sequence[int], ladder: Ladder, options: Mapping[str, Any] | None) -> APCF:
    """Builds the APCF neck of a model from `options`, the `model.apcf` section of its config."""
    build = partial(APCF, channels, ladder)
    return build(**check_arguments(build, options or {}, "model.apcf"))


@register("model")
class APCFSegmenter(nn.Module):
    """APCF-Net for semantic segmentation: a PointConv backbone, `APCF` and a pyramid head label every point.

    `apcf` holds keyword arguments for `APCF`, whose switches are the rows of the paper's tables IV and V. The other
    arguments are those of `PointConvSegmenter`.
    """

    cpu_batch_points = 1 << 16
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
        apcf: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.backbone = PointConvBackbone(
            in_channels, BackboneSpec(SCENE.mlps, samples, neighbors, radii), width, filters
        )
        widths, ladder = self.backbone.widths, self.backbone.ladder
        self.apcf = build_apcf(widths, ladder, apcf)
        self.head = PyramidSegmentationHead(widths, 2 * widths[0], ladder)
        self.classifier = Classifier([2 * widths[0] + in_channels, 2 * widths[0]], num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        x, *pyramid = self.backbone(checked_input(self, points))
        fused = pyramid[0].with_feat(self.head(self.apcf(pyramid)))
        return self.classifier([fused.interpolated(x.sites).feat, x.feat])


@register("model")
class APCFClassifier(nn.Module):
    """APCF-Net for classification: a PointConv backbone, `APCF` and a pooling head give one label for each cloud.

    `apcf` holds keyword arguments for `APCF`. The other arguments are those of `PointConvClassifier`.
    """

    per_cloud = True
    cpu_batch_points = 1 << 14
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
        apcf: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.backbone = PointConvBackbone(
            in_channels, BackboneSpec(SHAPE.mlps, samples, neighbors, radii), width, filters
        )
        self.apcf = build_apcf(self.backbone.widths, self.backbone.ladder, apcf)
        self.apcf.freeze_unread(range(len(self.backbone.widths))[-2:])
        self.head = PyramidClassificationHead(self.backbone.widths, self.backbone.ladder)
        self.classifier = Classifier([self.head.out_channels, *self.backbone.scaled(SHAPE_MLP)], num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        pyramid = self.backbone(checked_input(self, points))[1:]
        return self.classifier(self.head(self.apcf(pyramid)))
