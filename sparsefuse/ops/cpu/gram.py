"""Matrix products that are taken separately for each cloud of a batch."""

from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.groups import check_ptr
from sparsefuse.ops.cpu.matmul import multiply
from sparsefuse.ops.cpu.outer import outer_sums
from sparsefuse.ops.segments import sizes


def cloud_gram(out: Tensor, x: Tensor, y: Tensor, ptr: Tensor, mean: bool) -> None:
    check_ptr(ptr, len(x))
    check_ptr(ptr, len(y))
    outer_sums(out, x, y, ptr)
    if mean:
        out.div_(sizes(ptr)[:, None, None])


def cloud_linear(out: Tensor, x: Tensor, weight: Tensor, ptr: Tensor, mean: bool) -> None:
    check_ptr(ptr, len(x))
    if len(weight) != len(ptr) - 1:
        raise InputError(f"{len(ptr) - 1} clouds need as many weights, not {len(weight)}")
    multiply(out, x, weight / sizes(ptr)[:, None, None] if mean else weight, ptr=ptr)
