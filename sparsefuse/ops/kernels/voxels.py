"""Normalisation, and voxelization through a dense table: mark the cells, number them by a running sum, read back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import cloud_rows, load_tile, store_row, store_tile, strides
from sparsefuse.ops.voxels import FLAT

_BLOCK = 256


def corners(out: Tensor, _: Tensor, coord: Tensor, ptr: Tensor) -> None:
    _corners_kernel[(len(ptr) - 1,)](out, coord, ptr, BLOCK=2048, num_warps=16)


def unit_cube(out: tuple[Tensor, ...], _: Tensor, coord: Tensor, corners: Tensor, ptr: Tensor) -> None:
    _unit_cube_kernel[len(ptr) - 1, strides(len(coord), _BLOCK, 32)](*out, coord, corners, ptr, _BLOCK)


def occupied_cells(out: tuple[Tensor, ...], unit: Tensor, extent: Tensor, batch: Tensor, size: int) -> None:
    rows, coords, _, lookup, _ = out
    _mark_kernel[(cdiv(len(unit), _BLOCK),)](rows, lookup.zero_(), unit, extent, batch, len(unit), size, FLAT, _BLOCK)
    rank = lookup.view(-1).cumsum(0, dtype=torch.int32)
    _number_kernel[(cdiv(max(len(unit), len(rank)), _BLOCK),)](
        *out, rank, extent, len(unit), len(rank), len(coords), size, _BLOCK
    )


@triton.jit
def _corners_kernel(corners, coord, ptr, BLOCK: tl.constexpr):
    cloud, axes = tl.program_id(0), tl.arange(0, 4)
    start, end = cloud_rows(ptr, cloud)
    lows = tl.full((BLOCK, 4), float("inf"), coord.dtype.element_ty)
    highs = -lows
    for first in range(start, end, BLOCK):
        rows = tl.minimum(first + tl.arange(0, BLOCK), end - 1)
        xyz = load_tile(coord, rows, rows < end, axes, 3)
        lows, highs = tl.minimum(lows, xyz), tl.maximum(highs, xyz)
    store_row(corners, cloud, axes, 3, tl.where(end > start, tl.min(lows, 0), 0.0))
    store_row(corners, tl.num_programs(0) + cloud, axes, 3, tl.where(end > start, tl.max(highs, 0), 0.0))


@triton.jit
def _unit_cube_kernel(unit, extent, coord, corners, ptr, BLOCK: tl.constexpr):
    cloud, axes = tl.program_id(0), tl.arange(0, 4)
    start, end = cloud_rows(ptr, cloud)
    low = tl.load(corners + cloud * 3 + axes, mask=axes < 3, other=0.0)
    sides = (tl.load(corners + (tl.num_programs(0) + cloud) * 3 + axes, mask=axes < 3, other=0.0) - low).to(tl.float32)
    scale = tl.maximum(tl.max(sides, 0), 1e-30)
    if tl.program_id(1) == 0:
        store_row(extent, cloud, axes, 3, tl.div_rn(sides, scale))
    for first in range(start + tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
        rows = first + tl.arange(0, BLOCK)
        moved = (load_tile(coord, rows, rows < end, axes, 3) - low[None, :]).to(tl.float32)
        store_tile(unit, rows, rows < end, axes, 3, tl.div_rn(moved, scale))


@triton.jit(do_not_specialize=["points"])
def _mark_kernel(keys, occupied, unit, extent, batch, points, G: tl.constexpr, FLAT: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    ok = rows < points
    cloud = tl.load(batch + rows, mask=ok, other=0)
    key = cloud
    for axis in tl.static_range(3):
        side = tl.load(extent + cloud * 3 + axis, mask=ok, other=1.0)
        step = tl.where(side < FLAT, 1.0, tl.div_rn(side, tl.full((), G, tl.float32)))
        cell = tl.div_rn(tl.load(unit + rows * 3 + axis, mask=ok, other=0.0), step).to(tl.int32)
        key = key * G + tl.minimum(tl.maximum(cell, 0), G - 1)
    tl.store(keys + rows, key, mask=ok)
    tl.store(occupied + key, 1, mask=ok)


@triton.jit(do_not_specialize=["points", "cells", "bound"])
def _number_kernel(
    rows, coords, centres, lookup, num_valid, rank, extent, points, cells, bound, G: tl.constexpr, BLOCK: tl.constexpr
):
    """Lane i serves point i, cell i and padding row i, each if there is one."""
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = tl.load(rank + cells - 1)
    if tl.program_id(0) == 0:
        tl.store(num_valid, real)

    key = tl.load(rows + lane, mask=lane < points, other=0)
    row = tl.load(rank + lane, mask=lane < cells, other=0).to(tl.int64) - 1
    before = tl.load(rank + lane - 1, mask=(lane > 0) & (lane < cells), other=0)
    occupied, padding = row == before, (lane >= real) & (lane < bound)
    tl.debug_barrier()  # `rows` is read and written in place
    tl.store(rows + lane, tl.load(rank + key) - 1, mask=lane < points)
    tl.store(lookup + lane, tl.where(occupied, row, -1), mask=lane < cells)

    cloud = lane // (G * G * G)
    tl.store(coords + row * 4, cloud, mask=occupied)
    tl.store(coords + lane * 4, -1, mask=padding)
    rest = lane
    for step in tl.static_range(3):
        cell, rest = rest % G, rest // G
        side = tl.load(extent + cloud * 3 + 2 - step, mask=occupied, other=0.0)
        tl.store(coords + row * 4 + 3 - step, cell, mask=occupied)
        tl.store(coords + lane * 4 + 3 - step, -1, mask=padding)
        centre = (cell.to(tl.float32) + 0.5) * tl.div_rn(side, tl.full((), G, tl.float32))
        tl.store(centres + row * 3 + 2 - step, centre, mask=occupied)
        tl.store(centres + lane * 3 + 2 - step, 0.0, mask=padding)
