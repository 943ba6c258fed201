"""Reductions and blends over clouds. A program takes a cloud, every few tiles of its rows and a block of columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import (
    add_tile,
    cloud_rows,
    load_row,
    load_tile,
    store_row,
    store_tile,
    strides,
    summed_into,
    tile,
)

_ROWS = 32


def _launch(x: Tensor, rows: int, ptr: Tensor) -> tuple[tuple[int, int, int], dict[str, int]]:
    clouds, columns = len(ptr) - 1, tile(x.shape[1], 128)
    grid = clouds, strides(rows, _ROWS, max(32, 256 // clouds)), cdiv(x.shape[1], columns)
    return grid, {"C": x.shape[1], "ROWS": _ROWS, "COLUMNS": columns}


def cloud_mean(out: Tensor, x: Tensor, rows: Tensor | None, ptr: Tensor) -> None:
    grid, sizes = _launch(x, len(x if rows is None else rows), ptr)
    parts = out.new_empty((*grid[:2], x.shape[1]))
    _mean_kernel[grid](parts, x, rows, ptr, **sizes)
    torch.sum(parts, 1, out=out)


def cloud_argmax(out: Tensor, x: Tensor, ptr: Tensor) -> None:
    _argmax_kernel[len(out), cdiv(x.shape[1], 16)](out, x, ptr, x.shape[1], ROWS=128, COLUMNS=16)


def mix(out: Tensor, a: Tensor, b: Tensor | None, share: Tensor, rows: Tensor | None, ptr: Tensor) -> None:
    grid, sizes = _launch(a, len(a), ptr)
    _mix_kernel[grid](out, a, b, share, rows, ptr, **sizes)


def mix_backward(
    out: tuple[Tensor, ...],
    grad: Tensor,
    mixed: Tensor,
    b: Tensor | None,
    share: Tensor,
    rows: Tensor | None,
    ptr: Tensor,
) -> None:
    grad_a, grad_b, moment = out
    grid, sizes = _launch(mixed, len(mixed), ptr)
    parts = share.new_empty((*grid[:2], mixed.shape[1]))
    with summed_into(grad_b) as for_b:
        _mix_backward_kernel[grid](grad_a, for_b, parts, grad, mixed, b, share, rows, ptr, **sizes)
    torch.sum(parts, 1, out=moment)


@triton.jit
def _source(rows, own, ok):
    if rows is not None:
        own = tl.load(rows + own, mask=ok, other=0).to(tl.int32)
    return own


@triton.jit
def _mean_kernel(parts, x, rows, ptr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    cloud, part, split = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = cloud_rows(ptr, cloud)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start + part * ROWS, end, split * ROWS):
        own = first + tl.arange(0, ROWS)
        total += load_tile(x, _source(rows, own, own < end), own < end, columns, C).to(tl.float32)
    store_row(parts, cloud * split + part, columns, C, tl.sum(total, 0) / tl.maximum(end - start, 1))


@triton.jit
def _argmax_kernel(out, x, ptr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    cloud, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = cloud_rows(ptr, cloud)
    best, place = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32), tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(start, end, ROWS):
        own = first + tl.arange(0, ROWS)
        values = load_tile(x, own, own < end, columns, C).to(tl.float32)
        values = tl.where(values == values, values, float("inf"))  # a NaN wins, so that it shows
        higher = (own < end)[:, None] & (values > best)
        best, place = tl.where(higher, values, best), tl.where(higher, own[:, None], place)
    winner = tl.min(tl.where(best == tl.max(best, 0)[None, :], place, end), 0)
    store_row(out, cloud, columns, C, winner)


@triton.jit
def _mix_kernel(out, a, b, share, rows, ptr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    cloud, part, split = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = cloud_rows(ptr, cloud)
    weight = load_row(share, cloud, columns, C)[None, :]
    for first in range(start + part * ROWS, end, split * ROWS):
        own = first + tl.arange(0, ROWS)
        ok = own < end
        mixed = weight * load_tile(a, own, ok, columns, C).to(tl.float32)
        if b is not None:
            mixed += (1 - weight) * load_tile(b, _source(rows, own, ok), ok, columns, C).to(tl.float32)
        store_tile(out, own, ok, columns, C, mixed)


@triton.jit
def _mix_backward_kernel(
    grad_a,
    grad_b,
    parts,
    grad,
    mixed,
    b,
    share,
    rows,
    ptr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    cloud, part, split = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = cloud_rows(ptr, cloud)
    weight = load_row(share, cloud, columns, C)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start + part * ROWS, end, split * ROWS):
        own = first + tl.arange(0, ROWS)
        ok = own < end
        upstream = load_tile(grad, own, ok, columns, C).to(tl.float32)
        gap = load_tile(mixed, own, ok, columns, C).to(tl.float32)
        if b is not None:
            source = _source(rows, own, ok)
            gap -= load_tile(b, source, ok, columns, C).to(tl.float32)
            add_tile(grad_b, source, ok, columns, C, upstream * (1 - weight))
        total += upstream * gap
        store_tile(grad_a, own, ok, columns, C, upstream * weight)
    store_row(parts, cloud * split + part, columns, C, tl.sum(total, 0))
