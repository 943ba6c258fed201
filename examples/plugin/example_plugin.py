"""A package that adds a layer, a model, a data set and an engine. Its pyproject.toml names them as entry points."""

import numpy as np
import torch
from torch import Tensor, nn

import sparsefuse as sf


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, ratio: int = 2, engine: str = "auto") -> None:
        super().__init__()
        hidden = in_channels // ratio
        self.narrow = sf.nn.LinearBlock(in_channels, hidden)
        self.conv = sf.nn.SparseConvBlock(sf.nn.SubmanifoldConv3d(hidden, out_channels, engine=engine))

    def forward(self, x: sf.SparseTensor) -> sf.SparseTensor:
        return self.conv(x.with_feat(self.narrow(x.feat)), residual=x.feat)


class PointMLP(nn.Module):
    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.layers = nn.Sequential(sf.nn.LinearBlock(in_channels, 16), nn.Linear(16, num_classes))

    def forward(self, points: sf.Points) -> sf.models.Prediction:
        return sf.models.Prediction.single(self.layers(points.feat))


class Slopes(sf.data.RoomDataset):
    classes = ("foot", "top")

    def rooms(self, split: str) -> list[sf.data.Room]:
        x, y = np.random.default_rng(len(split)).random((2, 2000)) * 4
        return [sf.data.Room.from_arrays(split, np.c_[x, y, x / 2], None, x > 2)]


class LoopingEngine(sf.engines.Engine):
    """One product for each offset of the kernel."""

    name = "looping"

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return (torch.float32,)

    def convolve(
        self, feat: Tensor, weight: Tensor, link: sf.structures.Link, transposed: bool, epilogue: sf.ops.Epilogue
    ) -> Tensor:
        rows, padded = (link.up() if transposed else link.down()).rows.long(), nn.functional.pad(feat, (0, 0, 0, 1))
        terms = [padded[column] @ part.T for column, part in zip(rows.T, weight.flatten(2).unbind(2), strict=True)]
        return epilogue.apply(torch.stack(terms).sum(0))
