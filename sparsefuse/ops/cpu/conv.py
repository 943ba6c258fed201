"""Sparse convolution as an implicit GEMM over row indices: nothing is scattered, and no zero is multiplied."""

from torch import Tensor

from sparsefuse.ops.cpu.matmul import multiply
from sparsefuse.ops.cpu.outer import outer_sums


def convolve(
    out: Tensor, feat: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
    table: Tensor, _order: Tensor | None, relu: bool, mirrored: bool,
) -> None:  # fmt: skip
    multiply(out, feat, weight, table=table, mirrored=mirrored, bias=bias, residual=residual, relu=relu)


def weight_gradient(out: Tensor, grad: Tensor, feat: Tensor, _weight: Tensor, pairs: Tensor, starts: Tensor) -> None:
    outer_sums(out, grad, feat, starts, pairs)
