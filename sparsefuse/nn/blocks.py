"""Blocks of a linear layer or a convolution, batch normalisation and a ReLU, which can be fused for inference."""

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.conv import SparseConv
from sparsefuse.structures import SparseTensor


class Block(nn.Module):
    """The base class of blocks that follow `op`, which has no bias, with batch normalisation over `channels`.

    `sf.optimize` calls `fold` on every block of a model.
    """

    def __init__(self, op: nn.Linear | nn.Conv3d | SparseConv, channels: int) -> None:
        super().__init__()
        self.op = op
        self.norm: nn.BatchNorm1d | None = nn.BatchNorm1d(channels)

    @torch.no_grad()
    def fold(self) -> None:
        """Folds the batch norm's running statistics into the weight and a bias. The block can then no longer train."""
        if (norm := self.norm) is not None:
            assert norm.running_mean is not None and norm.running_var is not None
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight = self.op.kernel if isinstance(self.op, SparseConv) else self.op.weight
            weight.movedim(0, -1).mul_(scale)
            self.op.bias = nn.Parameter(norm.bias - norm.running_mean * scale)
            self.norm = None


class LinearBlock(Block):
    """A linear layer, batch normalisation and, unless `relu` is false, a ReLU: one layer of a shared MLP."""

    def __init__(self, in_channels: int, out_channels: int, relu: bool = True) -> None:
        super().__init__(nn.Linear(in_channels, out_channels, bias=False), out_channels)
        self.relu = relu

    def forward(self, x: Tensor | list[Tensor]) -> Tensor:
        """Maps [N, C] to [N, D]. A list of tensors is treated as their concatenation along the channels."""
        if self.norm is None:
            return ops.linear(x, self.op.weight, self.op.bias, self.relu)
        return self.finish(ops.linear(x, self.op.weight))

    def finish(self, product: Tensor) -> Tensor:
        """Applies the norm and the ReLU, for a caller that has computed the product with `op.weight` itself."""
        if self.norm is None:
            return ops.Epilogue(self.op.bias, relu=self.relu).apply(product)
        return ops.batch_norm(product, self.norm, relu=self.relu)


class SparseConvBlock(Block):
    """The sparse convolution `conv`, which must have no bias, followed by batch normalisation and a ReLU."""

    def __init__(self, conv: SparseConv) -> None:
        if conv.bias is not None:
            raise InputError("a convolution ahead of a normalisation takes no bias")
        super().__init__(conv, conv.out_channels)

    def forward(self, *inputs: SparseTensor, residual: Tensor | None = None) -> SparseTensor:
        """Passes `inputs` to the convolution. `residual` [V, D] is added between the norm and the ReLU."""
        if self.norm is None:
            return self.op(*inputs, residual=residual, relu=True)
        out = self.op(*inputs)
        return out.with_feat(ops.batch_norm(out.feat, self.norm, out.grid.sites.num_valid, residual))


class DenseConvBlock(Block):
    """A dense 3×3×3 convolution, batch normalisation and a ReLU, on channels-last grids [B, G, G, G, C]."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(nn.Conv3d(in_channels, out_channels, 3, padding=1, bias=False), out_channels)

    def forward(self, x: Tensor) -> Tensor:  # [B, G, G, G, C] -> [B, G, G, G, D]
        out = self.op(x.movedim(-1, 1)).movedim(1, -1)
        return out.relu_() if self.norm is None else ops.batch_norm(out.flatten(0, 3), self.norm).view(out.shape)
