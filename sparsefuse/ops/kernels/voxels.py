"""Normalisation into the unit cube, and voxelization through a dense table.

One kernel marks the occupied cells, a prefix sum numbers them, and a second kernel looks up each point's number.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import cloud_rows, load_tile, num_row_programs, store_row, store_tile
from sparsefuse.ops.voxels import FLAT

_BLOCK = 256


def corners(out: Tensor, _: Tensor, coord: Tensor, ptr: Tensor) -> None:
    _corners_kernel[(len(ptr) - 1,)](out, coord, ptr, BLOCK=2048, num_warps=16)


def unit_cube(out: tuple[Tensor, ...], _: Tensor, coord: Tensor, corners: Tensor, ptr: Tensor) -> None:
    _unit_cube_kernel[len(ptr) - 1, num_row_programs(len(coord), _BLOCK, 32)](*out, coord, corners, ptr, _BLOCK)


def occupied_cells(out: tuple[Tensor, ...], unit: Tensor, extent: Tensor, batch: Tensor, size: int) -> None:
    rows, coords, _, lookup, _ = out
    _mark_kernel[(cdiv(len(unit), _BLOCK),)](rows, lookup.zero_(), unit, extent, batch, len(unit), size, FLAT, _BLOCK)
    prefix_sum = lookup.view(-1).cumsum(0, dtype=torch.int32)
    _number_kernel[(cdiv(max(len(unit), len(prefix_sum)), _BLOCK),)](
        *out, prefix_sum, extent, len(unit), len(prefix_sum), len(coords), size, _BLOCK
    )


@triton.jit
def _corners_kernel(corners, coord, ptr, BLOCK: tl.constexpr):
    cloud, axes = tl.program_id(0), tl.arange(0, 4)
    start, end = cloud_rows(ptr, cloud)
    lows = tl.full((BLOCK, 4), float("inf"), coord.dtype.element_ty)
    highs = -lows
    for block_start in range(start, end, BLOCK):
        rows = tl.minimum(block_start + tl.arange(0, BLOCK), end - 1)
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
    for block_start in range(start + tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
        rows = block_start + tl.arange(0, BLOCK)
        shifted = (load_tile(coord, rows, rows < end, axes, 3) - low[None, :]).to(tl.float32)
        store_tile(unit, rows, rows < end, axes, 3, tl.div_rn(shifted, scale))


@triton.jit(do_not_specialize=["num_points"])
def _mark_kernel(
    keys, occupied, unit, extent, batch, num_points, G: tl.constexpr, FLAT: tl.constexpr, BLOCK: tl.constexpr
):
    """Writes the index of each point's cell in the dense [B, G, G, G] table, and marks that cell as occupied."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = rows < num_points
    cloud = tl.load(batch + rows, mask=mask, other=0)
    key = cloud
    for axis in tl.static_range(3):
        side = tl.load(extent + cloud * 3 + axis, mask=mask, other=1.0)
        cell_size = tl.where(side < FLAT, 1.0, tl.div_rn(side, tl.full((), G, tl.float32)))
        cell = tl.div_rn(tl.load(unit + rows * 3 + axis, mask=mask, other=0.0), cell_size).to(tl.int32)
        key = key * G + tl.minimum(tl.maximum(cell, 0), G - 1)
    tl.store(keys + rows, key, mask=mask)
    tl.store(occupied + key, 1, mask=mask)


@triton.jit(do_not_specialize=["num_points", "num_cells", "max_voxels"])
def _number_kernel(
    rows, coords, centres, lookup, num_valid, prefix_sum, extent, num_points, num_cells, max_voxels,
    G: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fills the outputs from the prefix sum over the occupied cells.

    Lane i does up to three jobs: it maps point i to its voxel, writes the voxel of cell i, and fills padding row i.
    """
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    num_voxels = tl.load(prefix_sum + num_cells - 1)
    if tl.program_id(0) == 0:
        tl.store(num_valid, num_voxels)

    key = tl.load(rows + lane, mask=lane < num_points, other=0)
    row = tl.load(prefix_sum + lane, mask=lane < num_cells, other=0).to(tl.int64) - 1
    num_before = tl.load(prefix_sum + lane - 1, mask=(lane > 0) & (lane < num_cells), other=0)
    is_occupied = row == num_before
    is_padding = (lane >= num_voxels) & (lane < max_voxels)
    tl.debug_barrier()  # `rows` is read and written in place
    tl.store(rows + lane, tl.load(prefix_sum + key) - 1, mask=lane < num_points)
    tl.store(lookup + lane, tl.where(is_occupied, row, -1), mask=lane < num_cells)

    cloud = lane // (G * G * G)
    tl.store(coords + row * 4, cloud, mask=is_occupied)
    tl.store(coords + lane * 4, -1, mask=is_padding)
    remaining = lane
    # A cell's index has z, y and x as its digits in base G, lowest first.
    for step in tl.static_range(3):
        cell, remaining = remaining % G, remaining // G
        side = tl.load(extent + cloud * 3 + 2 - step, mask=is_occupied, other=0.0)
        tl.store(coords + row * 4 + 3 - step, cell, mask=is_occupied)
        tl.store(coords + lane * 4 + 3 - step, -1, mask=is_padding)
        centre = (cell.to(tl.float32) + 0.5) * tl.div_rn(side, tl.full((), G, tl.float32))
        tl.store(centres + row * 3 + 2 - step, centre, mask=is_occupied)
        tl.store(centres + lane * 3 + 2 - step, 0.0, mask=is_padding)
