"""Interpolation. A program takes a tile of output rows and one block of columns."""

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import add_tile, load_tile, store_tile, summed_into, tile

_ROWS = 32


def _launch(rows: Tensor, channels: int) -> tuple[tuple[int, int], dict[str, int]]:
    columns = tile(channels, 128)
    sizes = {"C": channels, "K": rows.shape[1], "ROWS": _ROWS, "COLUMNS": columns}
    return (cdiv(len(rows), _ROWS), cdiv(channels, columns)), sizes


def interpolate(out: Tensor, feat: Tensor, rows: Tensor, weights: Tensor) -> None:
    grid, sizes = _launch(rows, feat.shape[1])
    _forward_kernel[grid](out, feat, rows, weights, len(rows), **sizes)


def interpolate_backward(out: Tensor, grad: Tensor, rows: Tensor, weights: Tensor, size: int) -> None:
    grid, sizes = _launch(rows, grad.shape[1])
    with summed_into(out) as total:
        _backward_kernel[grid](total, grad, rows, weights, len(rows), **sizes)


@triton.jit
def _neighbor(rows, weights, places, ok):
    return tl.load(rows + places, ok, -1), tl.load(weights + places, ok, 0.0)[:, None]


@triton.jit(do_not_specialize=["count"])
def _forward_kernel(
    out, feat, rows, weights, count, C: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in tl.static_range(K):
        source, weight = _neighbor(rows, weights, own * K + k, own < count)
        total += weight * load_tile(feat, source, source >= 0, columns, C).to(tl.float32)
    store_tile(out, own, own < count, columns, C, total)


@triton.jit(do_not_specialize=["count"])
def _backward_kernel(
    out, grad, rows, weights, count, C: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    upstream = load_tile(grad, own, own < count, columns, C).to(tl.float32)
    for k in tl.static_range(K):
        source, weight = _neighbor(rows, weights, own * K + k, own < count)
        add_tile(out, source, source >= 0, columns, C, weight * upstream)
