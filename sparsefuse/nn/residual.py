"""The residual block of sparse ResNets and U-Nets."""

from torch import nn

from sparsefuse.nn.blocks import LinearBlock, SparseConvBlock
from sparsefuse.nn.conv import SubmanifoldConv3d
from sparsefuse.registry import register
from sparsefuse.structures import SparseTensor


@register("layer")
class ResidualBlock(nn.Module):
    """ResNet's basic block: two 3×3×3 submanifold convolutions, with the input added before the last ReLU.

    If the widths differ, a linear layer and a norm project the input first.
    """

    def __init__(self, in_channels: int, out_channels: int, engine: str = "auto") -> None:
        super().__init__()
        self.first = SparseConvBlock(SubmanifoldConv3d(in_channels, out_channels, engine=engine))
        self.second = SparseConvBlock(SubmanifoldConv3d(out_channels, out_channels, engine=engine))
        self.skip = None if in_channels == out_channels else LinearBlock(in_channels, out_channels, relu=False)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.second(self.first(x), residual=x.feat if self.skip is None else self.skip(x.feat))
