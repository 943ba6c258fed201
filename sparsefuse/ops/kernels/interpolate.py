"""Interpolation. A program takes a tile of output rows and one block of channels."""

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import add_tile, atomic_accumulator, block_size, load_tile, store_tile

_BLOCK_M = 32


def _launch_config(rows: Tensor, channels: int) -> tuple[tuple[int, int], dict[str, int]]:
    block_c = block_size(channels, 128)
    meta = {"C": channels, "K": rows.shape[1], "BLOCK_M": _BLOCK_M, "BLOCK_C": block_c}
    return (cdiv(len(rows), _BLOCK_M), cdiv(channels, block_c)), meta


def interpolate(out: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    grid, meta = _launch_config(rows, feat.shape[1])
    _forward_kernel[grid](out, feat, rows, weights, len(rows), **meta)


def interpolate_backward(out: Tensor, grad: Tensor, rows: Tensor, weights: Tensor, size: int) -> None:
    grid, meta = _launch_config(rows, grad.shape[1])
    with atomic_accumulator(out) as acc:
        _backward_kernel[grid](acc, grad, rows, weights, len(rows), **meta)


@triton.jit
def _load_neighbor(rows, weights, entries, mask):
    """The input rows [BLOCK_M] and the weights [BLOCK_M, 1] at these flat `entries` of the [N, K] tables."""
    return tl.load(rows + entries, mask, -1), tl.load(weights + entries, mask, 0.0)[:, None]


@triton.jit(do_not_specialize=["num_rows"])
def _forward_kernel(
    out, feat, rows, weights, num_rows, C: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr
):
    out_rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    acc = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for k in tl.static_range(K):
        in_rows, weight = _load_neighbor(rows, weights, out_rows * K + k, out_rows < num_rows)
        acc += weight * load_tile(feat, in_rows, in_rows >= 0, cols, C).to(tl.float32)
    store_tile(out, out_rows, out_rows < num_rows, cols, C, acc)


@triton.jit(do_not_specialize=["num_rows"])
def _backward_kernel(
    out, grad, rows, weights, num_rows, C: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr
):
    out_rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    grad_out = load_tile(grad, out_rows, out_rows < num_rows, cols, C).to(tl.float32)
    for k in tl.static_range(K):
        in_rows, weight = _load_neighbor(rows, weights, out_rows * K + k, out_rows < num_rows)
        add_tile(out, in_rows, in_rows >= 0, cols, C, weight * grad_out)
