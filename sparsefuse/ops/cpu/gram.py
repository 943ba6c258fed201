"""Matrix products taken cloud by cloud."""

from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.groups import check_clouds
from sparsefuse.ops.cpu.matmul import multiply
from sparsefuse.ops.cpu.outer import outer_sums
from sparsefuse.ops.segments import sizes


def cloud_gram(out: Tensor, x: Tensor, y: Tensor, bounds: Tensor, mean: bool) -> None:
    check_clouds(bounds, len(x))
    check_clouds(bounds, len(y))
    outer_sums(out, x, y, bounds)
    if mean:
        out.div_(sizes(bounds)[:, None, None])


def cloud_linear(out: Tensor, x: Tensor, weight: Tensor, bounds: Tensor, mean: bool) -> None:
    check_clouds(bounds, len(x))
    if len(weight) != len(bounds) - 1:
        raise InputError(f"{len(bounds) - 1} clouds need as many weights, not {len(weight)}")
    multiply(out, x, weight / sizes(bounds)[:, None, None] if mean else weight, bounds=bounds)
