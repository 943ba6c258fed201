"""Weighted aggregation. A program serves one output point, with a small matrix product for each block of channels."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.kernels.common import add_tile, atomic_accumulator, block_size, dot_precision, load_tile, store_tile


def _launch_config(feat: Tensor, weights: Tensor) -> dict[str, Any]:
    (_, k, j), channels = weights.shape, feat.shape[1]
    return {
        "C": channels, "K": k, "J": j,
        "BLOCK_K": block_size(k, 32), "BLOCK_J": block_size(j, j), "BLOCK_C": block_size(channels, 64),
        "PRECISION": dot_precision(feat), "num_warps": 2, "num_stages": 1,
    }  # fmt: skip


def weighted(out: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    _forward_kernel[(len(rows),)](out, feat, rows, weights, **_launch_config(feat, weights))


def weighted_backward(out: tuple[Tensor, Tensor], grad: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    with atomic_accumulator(out[0]) as grad_feat:
        _backward_kernel[(len(rows),)](grad_feat, out[1], grad, feat, rows, weights, **_launch_config(feat, weights))


@triton.jit
def _forward_kernel(
    out, feat, rows, weights,
    C: tl.constexpr, K: tl.constexpr, J: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    point, filters = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_J)
    for col_start in range(0, C, BLOCK_C):
        cols = col_start + tl.arange(0, BLOCK_C)
        acc = tl.zeros((BLOCK_J, BLOCK_C), tl.float32)
        for k_start in range(0, K, BLOCK_K):
            ks = k_start + tl.arange(0, BLOCK_K)
            in_rows = tl.load(rows + point * K + ks, ks < K, -1)
            weight = load_tile(weights, point * K + ks, ks < K, filters, J)
            gathered = load_tile(feat, in_rows, in_rows >= 0, cols, C)
            acc = tl.dot(tl.trans(weight), gathered, acc, input_precision=PRECISION)
        store_tile(out, point * J + filters, filters < J, cols, C, acc)


@triton.jit
def _backward_kernel(
    grad_feat, grad_weights, grad, feat, rows, weights,
    C: tl.constexpr, K: tl.constexpr, J: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    point, filters = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_J)
    for k_start in range(0, K, BLOCK_K):
        ks = k_start + tl.arange(0, BLOCK_K)
        in_rows = tl.load(rows + point * K + ks, ks < K, -1)
        weight = load_tile(weights, point * K + ks, ks < K, filters, J)
        acc = tl.zeros((BLOCK_K, BLOCK_J), tl.float32)
        for col_start in range(0, C, BLOCK_C):
            cols = col_start + tl.arange(0, BLOCK_C)
            grad_out = load_tile(grad, point * J + filters, filters < J, cols, C)
            gathered = load_tile(feat, in_rows, in_rows >= 0, cols, C)
            acc = tl.dot(gathered, tl.trans(grad_out), acc, input_precision=PRECISION)
            add_tile(grad_feat, in_rows, in_rows >= 0, cols, C, tl.dot(weight, grad_out, input_precision=PRECISION))
        store_tile(grad_weights, point * K + ks, ks < K, filters, J, acc)
