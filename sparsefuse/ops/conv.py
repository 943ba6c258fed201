"""Sparse convolution along a neighbour table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import acc_dtype, autocast, needs_grad, operator, through_relu
from sparsefuse.ops.segments import spans
from sparsefuse.ops.tables import MASK_BITS, NeighborTable

_SORTED_WORK = 1 << 29  # rows × input × output channels from which sorting rows by mask repays its launches

Plan = tuple[Tensor, Tensor | None]  # a table, and an order to visit its rows in
WayBack = tuple[Plan, bool, tuple[Tensor, Tensor]]  # the reverse plan, whether it is mirrored, and the pairs


class Epilogue(NamedTuple):
    """What follows a convolution, in this order. The native engine does it before the result leaves the kernel."""

    bias: Tensor | None = None  # [D]
    residual: Tensor | None = None  # [V_out, D]
    relu: bool = False

    def apply(self, out: Tensor) -> Tensor:
        for term in (self.bias, self.residual):
            out = out if term is None else out + term.to(out.dtype)
        return out.relu() if self.relu else out


def gather_conv(
    feat: Tensor,
    weight: Tensor,
    table: NeighborTable,
    reverse: Callable[[], NeighborTable] | None,
    epilogue: Epilogue,
) -> Tensor:
    """`out[v] = Σ_k weight[k]·feat[table.rows[v, k]]`: [V_in, C], [K, D, C] -> [V_out, D].

    The input gradient runs along `reverse()`, so it needs no atomics and repeats bit for bit. None says that the
    table is its own reverse with the offsets mirrored. The weight gradient is summed in float32.
    """
    feat = autocast(feat)
    bias, residual, relu = epilogue
    residual = None if residual is None else residual.to(feat.dtype)
    plan = _plan(table, weight)
    if not needs_grad(feat, weight, bias, residual):
        return _convolve(feat, weight, bias, residual, *plan, relu, False)
    way_back = plan if reverse is None else _plan(reverse(), weight), reverse is None, table.pairs()
    return _Conv.apply(feat, weight, bias, residual, relu, plan, way_back)


def _plan(table: NeighborTable, weight: Tensor) -> Plan:
    k, d, c = weight.shape
    return table.rows, table.order() if 1 < k <= MASK_BITS and len(table.rows) * c * d >= _SORTED_WORK else None


def _allocate(feat: Tensor, weight: Tensor, bias: Any, residual: Any, table: Tensor, *_: Any) -> Tensor:
    return feat.new_empty((table.shape[0], weight.shape[1]))


@operator(_allocate, strided=("weight",))
def _convolve(
    feat: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    relu: bool,
    mirrored: bool,
) -> Tensor:
    """`mirrored` reads the weights from last to first. `order` changes no result."""
    exact, weight = feat.to(acc_dtype(feat)), (weight.flip(0) if mirrored else weight).to(acc_dtype(feat))
    out = exact.new_zeros((len(table), weight.shape[1]))
    for sources, matrix in zip(table.T, weight, strict=True):
        targets = (sources >= 0).nonzero()[:, 0]
        out.index_add_(0, targets, exact[sources[targets]] @ matrix.T)
    return Epilogue(bias, residual, relu).apply(out).to(feat.dtype)


@operator(lambda grad, feat, weight, *_: torch.empty_like(weight, dtype=acc_dtype(feat)), strided=("weight",))
def _weight_gradient(grad: Tensor, feat: Tensor, weight: Tensor, pairs: Tensor, starts: Tensor) -> Tensor:
    """It lies in memory as `weight` does, which spares autograd a copy."""
    out = torch.empty_like(weight, dtype=acc_dtype(feat))
    for k, span in enumerate(spans(starts)):
        sources, targets = pairs[:, span]
        out[k] = grad[targets].T.to(out.dtype) @ feat[sources].to(out.dtype)
    return out


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        feat: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        relu: bool,
        plan: Plan,
        way_back: WayBack,
    ) -> Tensor:
        out = _convolve(feat, weight, bias, residual, *plan, relu, False)
        ctx.way_back = way_back  # not saved for backward, which refuses tables built in inference mode
        ctx.save_for_backward(feat, weight, out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feat, weight, out = ctx.saved_tensors
        grad = through_relu(grad, out)
        for_feat, for_weight, for_bias, for_residual = ctx.needs_input_grad[:4]
        way_back: WayBack = ctx.way_back
        reverse, mirrored, pairs = way_back
        return (
            _convolve(grad, weight.mT, None, None, *reverse, False, mirrored) if for_feat else None,
            _weight_gradient(grad, feat, weight, *pairs) if for_weight else None,
            grad.sum(0, dtype=acc_dtype(grad)) if for_bias else None,
            grad if for_residual else None,
            *[None] * 3,
        )
