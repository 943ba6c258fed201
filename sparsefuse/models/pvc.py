"""PVC for segmentation and for classification (Wang, Li and Duan, fig. 1)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.engines import get_engine
from sparsefuse.errors import InputError, require_positive
from sparsefuse.models.classifier import Classifier
from sparsefuse.models.inputs import accept
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import ChannelAttention, LinearBlock, PVCLayer
from sparsefuse.ops.dispatch import acc_dtype
from sparsefuse.registry import register
from sparsefuse.structures import Geometry, Points, Segments


class PVCBackbone(nn.Module):
    """A stack of PVC layers, from `64·width` channels and doubling. `options` go to every layer."""

    def __init__(
        self, in_channels: int, width: float, grids: Sequence[int], dilations: Sequence[int], **options: Any
    ) -> None:
        super().__init__()
        if len(grids) != len(dilations) or not grids:
            raise InputError(f"grids and dilations need one entry for each layer, not {grids} and {dilations}")
        require_positive(width=width)
        get_engine(options.get("engine", "auto"))  # a wrong name is an error even where no layer uses it
        self.widths = [max(1, round(64 * width)) << level for level in range(len(grids))]
        self.layers = nn.ModuleList(
            PVCLayer(*io, grid, dilation, **options)
            for io, grid, dilation in zip(pairwise([in_channels, *self.widths]), grids, dilations, strict=True)
        )

    def forward(self, feat: Tensor, geometry: Geometry) -> list[Tensor]:  # [N, C] -> one [N, width] for each layer
        levels = []
        for layer in self.layers:
            feat = layer(feat, geometry)
            levels.append(feat)
        return levels


class PVCHead(nn.Module):
    """The global feature, then channel attention and a classifier beside every layer (PVC section 3.2).

    Without `deep_supervision` there is one classifier, on the global feature alone.
    """

    def __init__(self, widths: list[int], classes: int, channel_attention: bool, deep_supervision: bool) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        hidden, guide = 4 * widths[0], 2 * widths[0]
        self.guidance = nn.Sequential(LinearBlock(sum(widths), hidden), LinearBlock(hidden, guide))
        inputs = [width + guide for width in widths] if deep_supervision else [guide]
        self.classifiers = nn.ModuleList(nn.Linear(width, classes) for width in inputs)
        self.attention = nn.ModuleList(ChannelAttention() for _ in inputs) if channel_attention else None

    def forward(self, levels: list[Tensor], clouds: Segments) -> Tensor:  # -> float32 [H, N, classes]
        guide = self.guidance(levels)
        inputs = [[level, guide] for level in levels] if self.deep_supervision else [[guide]]
        classifiers = cast(Sequence[nn.Linear], self.classifiers)
        if self.attention is None:
            heads = [ops.linear(x, head.weight, head.bias) for x, head in zip(inputs, classifiers, strict=True)]
            return torch.stack(heads).to(acc_dtype(guide))
        shared = ops.segment_gram(guide, None, clouds)
        heads = []
        for x, head, attention in zip(
            inputs, classifiers, cast(Sequence[ChannelAttention], self.attention), strict=True
        ):
            gram = _joint_gram(x[0], guide, shared, clouds) if self.deep_supervision else shared
            weights = attention.fold_into(head.weight, gram).split([part.shape[1] for part in x], dim=2)
            terms = (ops.segment_linear(part, weight, clouds) for part, weight in zip(x, weights, strict=True))
            heads.append(sum(terms, head.bias.to(gram.dtype)))
        return torch.stack(heads)


def _joint_gram(level: Tensor, guide: Tensor, guide_gram: Tensor, clouds: Segments) -> Tensor:
    """The Gram matrix of `level` [N, C] beside `guide` [N, D], from its three distinct blocks: [B, C + D, C + D]."""
    own, cross = ops.segment_gram(level, None, clouds), ops.segment_gram(level, guide, clouds)
    return torch.cat([torch.cat([own, cross], 2), torch.cat([cross.mT, guide_gram], 2)], 1)


@register("model")
class PVCSegmenter(nn.Module):
    """Labels every point. The defaults are the paper's full sparse model; the four switches are its table 4.

    `width` scales the first layer's 64 channels. A cloud's result in eval mode does not depend on its batch-mates.
    """

    capturable = True  # no shape depends on the coordinates, so a CUDA graph can hold the whole pass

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
        channel_attention: bool = True,
        deep_supervision: bool = True,
    ) -> None:
        super().__init__()
        require_positive(num_classes=num_classes)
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
        points = accept(self, points)
        geometry = Geometry(points, acc_dtype(points.feat))
        levels = self.backbone(points.feat, geometry)
        return Prediction.average(self.head(levels, geometry.clouds))


@register("model")
class PVCClassifier(nn.Module):
    """Labels each cloud from the maxima of all layers' features (section 4.1)."""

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
        layer = {"neighbors": neighbors, "sparse": sparse, "local_aggregation": local_aggregation, "fsm": fsm}
        self.backbone = PVCBackbone(in_channels, width, grids, dilations, engine=engine, scatter=scatter, **layer)
        self.classifier = Classifier([sum(self.backbone.widths)], num_classes, dropout)

    def forward(self, points: Points) -> Prediction:
        points = accept(self, points)
        geometry = Geometry(points, acc_dtype(points.feat))
        levels = self.backbone(points.feat, geometry)
        return self.classifier(torch.cat([ops.segment_max(level, geometry.clouds) for level in levels], 1))
