"""Weighted aggregation. A program serves one output point, with a small matrix product for each block of columns."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.kernels.common import add_tile, dot_precision, load_tile, store_tile, summed_into, tile


def _sizes(feat: Tensor, weights: Tensor) -> dict[str, Any]:
    (_, k, j), channels = weights.shape, feat.shape[1]
    return {
        "C": channels, "K": k, "J": j, "SLOTS": tile(k, 32), "FILTERS": tile(j, j), "COLUMNS": tile(channels, 64),
        "PRECISION": dot_precision(feat), "num_warps": 2, "num_stages": 1,
    }  # fmt: skip


def weighted(out: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    _forward_kernel[(len(rows),)](out, feat, rows, weights, **_sizes(feat, weights))


def weighted_backward(out: tuple[Tensor, Tensor], grad: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    with summed_into(out[0]) as grad_feat:
        _backward_kernel[(len(rows),)](grad_feat, out[1], grad, feat, rows, weights, **_sizes(feat, weights))


@triton.jit
def _forward_kernel(
    out, feat, rows, weights, C: tl.constexpr, K: tl.constexpr, J: tl.constexpr,
    SLOTS: tl.constexpr, FILTERS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    point, filters = tl.program_id(0).to(tl.int64), tl.arange(0, FILTERS)
    for column in range(0, C, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        total = tl.zeros((FILTERS, COLUMNS), tl.float32)
        for slot in range(0, K, SLOTS):
            slots = slot + tl.arange(0, SLOTS)
            source = tl.load(rows + point * K + slots, slots < K, -1)
            weight = load_tile(weights, point * K + slots, slots < K, filters, J)
            gathered = load_tile(feat, source, source >= 0, columns, C)
            total = tl.dot(tl.trans(weight), gathered, total, input_precision=PRECISION)
        store_tile(out, point * J + filters, filters < J, columns, C, total)


@triton.jit
def _backward_kernel(
    grad_feat, grad_weights, grad, feat, rows, weights, C: tl.constexpr, K: tl.constexpr, J: tl.constexpr,
    SLOTS: tl.constexpr, FILTERS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    point, filters = tl.program_id(0).to(tl.int64), tl.arange(0, FILTERS)
    for slot in range(0, K, SLOTS):
        slots = slot + tl.arange(0, SLOTS)
        source = tl.load(rows + point * K + slots, slots < K, -1)
        weight = load_tile(weights, point * K + slots, slots < K, filters, J)
        total = tl.zeros((SLOTS, FILTERS), tl.float32)
        for column in range(0, C, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            upstream = load_tile(grad, point * J + filters, filters < J, columns, C)
            gathered = load_tile(feat, source, source >= 0, columns, C)
            total = tl.dot(gathered, tl.trans(upstream), total, input_precision=PRECISION)
            add_tile(grad_feat, source, source >= 0, columns, C, tl.dot(weight, upstream, input_precision=PRECISION))
        store_tile(grad_weights, point * K + slots, slots < K, filters, J, total)
