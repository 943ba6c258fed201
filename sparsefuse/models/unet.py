"""A sparse U-Net in the shape of MinkUNet34C."""

from collections.abc import Sequence

import torch
from torch import nn

from sparsefuse import ops
from sparsefuse.errors import InputError, require_positive
from sparsefuse.models.inputs import accept
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import ResidualBlock, SparseConv3d, SparseConvBlock, SparseConvTranspose3d, SubmanifoldConv3d
from sparsefuse.ops.dispatch import acc_dtype
from sparsefuse.registry import register
from sparsefuse.structures import Points, SparseTensor

_HALVE = ops.Window.of(2, 2)


class UNetBackbone(nn.Module):
    """Halves the grid once for each of `depths`, with that many residual blocks, and returns to the input's sites.

    `encoder` holds the widths from the finest level to the coarsest, and `decoder` those of all but the coarsest.
    """

    def __init__(
        self, in_channels: int, encoder: Sequence[int], decoder: Sequence[int], depths: Sequence[int], engine: str
    ) -> None:
        super().__init__()
        if not len(encoder) - 1 == len(decoder) == len(depths) > 0:
            raise InputError(
                f"encoder needs one entry more than decoder and depths, not {encoder}, {decoder}, {depths}"
            )
        self.stem = SparseConvBlock(SubmanifoldConv3d(in_channels, encoder[0], engine=engine))
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (out, below) in enumerate(zip(decoder, [*decoder[1:], encoder[-1]], strict=True)):
            fine, coarse = encoder[level], encoder[level + 1]
            blocks = [ResidualBlock(coarse, coarse, engine) for _ in range(depths[level])]
            self.down.append(nn.Sequential(SparseConvBlock(SparseConv3d(fine, coarse, engine=engine)), *blocks))
            self.up.append(SparseConvBlock(SparseConvTranspose3d(below, out, engine=engine)))
            self.merge.append(nn.Sequential(ResidualBlock(out + fine, out, engine), ResidualBlock(out, out, engine)))

    def forward(self, x: SparseTensor) -> SparseTensor:  # [V, C] -> [V, decoder[0]]
        grid = x.grid
        for _ in self.down:  # sizing a level waits for the GPU, which costs least before any convolution is queued
            grid = grid.coarser(_HALVE)
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for level in reversed(range(len(skips))):
            skip = skips.pop()
            x = self.up[level](x, skip)
            x = self.merge[level](x.with_feat(torch.cat([x.feat, skip.feat], 1)))
        return x


@register("model")
class SparseUNet(nn.Module):
    """Labels every point with the label of its voxel, a cube of `voxel_size` that holds its points' mean features."""

    cpu_batch_points = 1 << 16

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        voxel_size: float = 0.05,
        encoder: Sequence[int] = (32, 32, 64, 128, 256),
        decoder: Sequence[int] = (96, 96, 128, 256),
        depths: Sequence[int] = (2, 3, 4, 6),
        engine: str = "auto",
        scatter: str = "auto",
    ) -> None:
        super().__init__()
        require_positive(num_classes=num_classes, voxel_size=voxel_size)
        self.in_channels, self.num_classes = in_channels, num_classes
        self.voxel_size, self.scatter = voxel_size, ops.scatter_backend(scatter)
        self.backbone = UNetBackbone(in_channels, encoder, decoder, depths, engine)
        self.head = nn.Linear(decoder[0], num_classes)

    def forward(self, points: Points) -> Prediction:
        x, rows = SparseTensor.from_points(accept(self, points), self.voxel_size, scatter=self.scatter)
        logits = ops.linear(self.backbone(x).feat, self.head.weight, self.head.bias)
        return Prediction.single(ops.gather(logits.to(acc_dtype(logits)), rows))
