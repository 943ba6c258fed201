"""Linear layers."""

from torch import Tensor

from sparsefuse.ops.cpu.matmul import multiply
from sparsefuse.ops.cpu.outer import outer_sums


def product(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool) -> None:
    multiply(out, x, weight[None], bias=bias, residual=residual, relu=relu)


def outer_sum(out: Tensor, a: Tensor, b: Tensor) -> None:
    outer_sums(out[None], a, b)
