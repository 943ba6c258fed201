"""PVC for segmentation and for classification (Wang, Li and Duan, fig. 1)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.engines import get_engine
from sparsefuse.errors import InputError
from sparsefuse.models.classifier import Classifier
from sparsefuse.models.inputs import checked_input
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import ChannelAttention, LinearBlock, PVCLayer
from sparsefuse.ops.dispatch import acc_dtype
from sparsefuse.registry import register
from sparsefuse.structures import Geometry, Points, Segments
from sparsefuse.validation import PositiveFloat, PositiveInt, validated


class PVCBackbone(nn.Module):
    """A stack of `PVCLayer`s, one for each entry of `grids` and `dilations`. It returns every layer's features.

    The first layer has `64·width` channels, and each later one twice as many. `options` are passed to every layer.
    """

    @validated
    def __init__(
        self, in_channels: int, width: PositiveFloat, grids: Sequence[int], dilations: Sequence[int], **options: Any
    ) -> None:
        super().__init__()
        if len(grids) != len(dilations) or not grids:
            raise InputError(f"grids and dilations need one entry for each layer, not {grids} and {dilations}")
        get_engine(options.get("engine", "auto"))  # a wrong name is an error even where no layer uses it
        self.widths = [max(1, round(64 * width)) * 2**level for level in range(len(grids))]
        in_out = pairwise([in_channels, *self.widths])
        self.layers = nn.ModuleList(
            PVCLayer(c_in, c_out, grid, dilation, **options)
            for (c_in, c_out), grid, dilation in zip(in_out, grids, dilations, strict=True)
        )

    def forward(self, feat: Tensor, geometry: Geometry) -> list[Tensor]:  # [N, C] -> one [N, width] for each layer
        levels = []
        for layer in self.layers:
            feat = layer(feat, geometry)
            levels.append(feat)
        return levels


class PVCHead(nn.Module):
    """PVC's segmentation head, which gives logits [H, N, classes] from layers of the given `widths` (section 3.2).

    An MLP computes a global feature from all layers. Each layer's features are concatenated with it, and pass through
    channel attention and a classifier of their own. Without `deep_supervision` there is one classifier, on the global
    feature alone.
    """

    def __init__(self, widths: list[int], classes: int, channel_attention: bool, deep_supervision: bool) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        hidden_width, guide_width = 4 * widths[0], 2 * widths[0]
        self.guidance = nn.Sequential(LinearBlock(sum(widths), hidden_width), LinearBlock(hidden_width, guide_width))
        in_widths = [width + guide_width for width in widths] if deep_supervision else [guide_width]
        self.classifiers = nn.ModuleList(nn.Linear(width, classes) for width in in_widths)
        self.attention = nn.ModuleList(ChannelAttention() for _ in in_widths) if channel_attention else None

    def forward(self, levels: list[Tensor], clouds: Segments) -> Tensor:  # -> float32 [H, N, classes]
        guide = self.guidance(levels)
        inputs = [[level, guide] for level in levels] if self.deep_supervision else [[guide]]
        classifiers = cast(Sequence[nn.Linear], self.classifiers)
        if self.attention is None:
            heads = [
                ops.linear(parts, classifier.weight, classifier.bias)
                for parts, classifier in zip(inputs, classifiers, strict=True)
            ]
            return torch.stack(heads).to(acc_dtype(guide))
        guide_gram = ops.segment_gram(guide, None, clouds)
        attentions = cast(Sequence[ChannelAttention], self.attention)
        heads = []
        for parts, classifier, attention in zip(inputs, classifiers, attentions, strict=True):
            gram = _joint_gram(parts[0], guide, guide_gram, clouds) if self.deep_supervision else guide_gram
            weights = attention.fold_into(classifier.weight, gram).split([part.shape[1] for part in parts], dim=2)
            terms = (ops.segment_linear(part, weight, clouds) for part, weight in zip(parts, weights, strict=True))
            heads.append(sum(terms, classifier.bias.to(gram.dtype)))
        return torch.stack(heads)


def _joint_gram(level: Tensor, guide: Tensor, guide_gram: Tensor, clouds: Segments) -> Tensor:
    """Builds the Gram matrix [B, C + D, C + D] of `level` [N, C] concatenated with `guide` [N, D], block by block."""
    level_gram, cross_gram = ops.segment_gram(level, None, clouds), ops.segment_gram(level, guide, clouds)
    return torch.cat([torch.cat([level_gram, cross_gram], 2), torch.cat([cross_gram.mT, guide_gram], 2)], 1)


@register("model")
class PVCSegmenter(nn.Module):
    """PVC for semantic segmentation: point-voxel convolutions label every point.

    The defaults are the paper's full sparse model, and the last four arguments are the ablations of its table 4.
    `width` scales the first layer's 64 channels. `grids` and `dilations` hold each layer's voxel resolution and kNN
    dilation. In eval mode, a cloud's result does not depend on the other clouds in its batch.
    """

    capturable = True  # no shape depends on the coordinates, so a CUDA graph can capture the whole forward pass

    @validated
    def __init__(
        self,
        in_channels: int,
        num_classes: PositiveInt,
        width: float = 1.0,
        sparse: bool = True,
        engine: str = "auto",
        scatter: str = "auto",
        grids: Sequence[int] = (32, 16, 8, 4),
        dilations: Sequence[int] = (1, 2, 4, 8),
        neighbors: int = 32,
        local_aggregation: bool = True,
        fsm: bool = True,
        channel_attention: bool = True,
        deep_supervision: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.backbone = PVCBackbone(
            in_channels,
            width,
            grids,
            dilations,
            neighbors=neighbors,
            sparse=sparse,
            local_aggregation=local_aggregation,
            fsm=fsm,
            engine=engine,
            scatter=scatter,
        )
        self.head = PVCHead(self.backbone.widths, num_classes, channel_attention, deep_supervision)

    def forward(self, points: Points) -> Prediction:
        points = checked_input(self, points)
        geometry = Geometry(points, acc_dtype(points.feat))
        levels = self.backbone(points.feat, geometry)
        return Prediction.average(self.head(levels, geometry.clouds))


@register("model")
class PVCClassifier(nn.Module):
    """PVC for classification: it max-pools every layer's features, and gives one label for each cloud (section 4.1).

    `dropout` comes before the last linear layer. The other arguments are those of `PVCSegmenter`.
    """

    capturable = per_cloud = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        width: float = 1.0,
        sparse: bool = True,
        engine: str = "auto",
        scatter: str = "auto",
        grids: Sequence[int] = (32, 16, 8, 4),
        dilations: Sequence[int] = (1, 2, 4, 8),
        neighbors: int = 32,
        local_aggregation: bool = True,
        fsm: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        options = {"neighbors": neighbors, "sparse": sparse, "local_aggregation": local_aggregation, "fsm": fsm}
        self.backbone = PVCBackbone(in_channels, width, grids, dilations, engine=engine, scatter=scatter, **options)
        self.classifier = Classifier([sum(self.backbone.widths)], num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        points = checked_input(self, points)
        geometry = Geometry(points, acc_dtype(points.feat))
        levels = self.backbone(points.feat, geometry)
        return self.classifier(torch.cat([ops.segment_max(level, geometry.clouds) for level in levels], 1))
