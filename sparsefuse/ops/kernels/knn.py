"""Exact kNN and radius density, with no distance matrix.

Points are sorted along a Morton curve and cut into tiles, each with its bounding box. For kNN, one program serves one
query. It visits tiles nearest first, merges each into a sorted list held in registers, and stops at the first box that
is farther than the last point it needs. A candidate is one int64, with the bits of its squared distance in the high
half and its row in the low half, so that sorting candidates sorts them by distance.

For the density, one program serves a whole tile, and visits the tiles whose boxes come within the radius of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import cloud_rows, next_power_of_2
from sparsefuse.ops.segments import Segments
from sparsefuse.ops.voxels import normalize

_BLOCK = 256
_INF_BITS = tl.constexpr(0x7F800000)  # the bits of float32 +infinity, which mark a candidate or a box as absent


def spatial_order(out: Tensor, coord: Tensor, batch: Tensor, ptr: Tensor, unit: bool) -> None:
    coord = coord if unit else normalize(coord, Segments(ptr, batch)).coord
    keys = torch.empty_like(batch, dtype=torch.int32)  # a radix sort takes half as many passes as on int64
    # A key holds the cloud above the Morton code, which gets what is left of the 31 bits.
    bits_per_axis = min(10, (31 - (len(ptr) - 1).bit_length()) // 3)
    _morton_kernel[(cdiv(len(coord), _BLOCK),)](keys, coord, batch, len(coord), bits_per_axis, _BLOCK)
    torch.sort(keys, stable=True, out=(torch.empty_like(keys), out))


def nearest(
    out: Tensor, centres: Tensor, cloud: Tensor, coord: Tensor, order: Tensor, ptr: Tensor, k: int, dilation: int
) -> None:
    tile_size = max(32, next_power_of_2(k * dilation))
    points, boxes = _build_tiles(coord, order, tile_size)
    _search_kernel[(len(centres),)](
        out, centres, cloud, points, boxes, ptr, len(points), k, dilation, tile_size, tile_size.bit_length() - 1,
        BLOCK_BOXES=256 if tile_size == 32 else 128, num_warps=max(1, tile_size // 128),
    )  # fmt: skip


def density(
    out: Tensor, coord: Tensor, order: Tensor, batch: Tensor, ptr: Tensor, radius: float, variance: float
) -> None:
    points, boxes = _build_tiles(coord, order, 32)
    _density_kernel[(len(points),)](
        out, points, boxes, batch, ptr, len(coord), radius**2, -0.5 / variance,
        TILE_SIZE=32, BLOCK_BOXES=128, num_warps=2,
    )  # fmt: skip


def _build_tiles(coord: Tensor, order: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """Cuts the sorted points into T tiles. Returns their points [T, 4, tile_size] and their boxes [6, T]."""
    num_tiles = cdiv(len(coord), tile_size)
    points = coord.new_empty((num_tiles, 4, tile_size))
    boxes = coord.new_empty((6, num_tiles))
    _tiles_kernel[(num_tiles,)](points, boxes, coord, order, len(coord), tile_size, num_warps=max(1, tile_size // 128))
    return points, boxes


@triton.jit(do_not_specialize=["num_points", "bits_per_axis"])
def _morton_kernel(keys, coord, batch, num_points, bits_per_axis, BLOCK: tl.constexpr):
    """Writes each point's sort key: its cloud, then the leading bits of its Morton code in the unit cube."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.zeros((BLOCK,), tl.int32)
    for axis in tl.static_range(3):
        position = tl.load(coord + rows * 3 + axis, mask=rows < num_points, other=0.0)
        cell = tl.minimum(tl.maximum(position * 1024, 0.0), 1023.0).to(tl.int32)
        for bit in tl.static_range(10):
            key |= ((cell >> bit) & 1) << (3 * bit + axis)
    cloud = tl.load(batch + rows, mask=rows < num_points, other=0).to(tl.int32)
    tl.store(keys + rows, (cloud << (3 * bits_per_axis)) | (key >> (30 - 3 * bits_per_axis)), mask=rows < num_points)


@triton.jit(do_not_specialize=["num_points"])
def _tiles_kernel(points, boxes, coord, order, num_points, TILE_SIZE: tl.constexpr):
    """Writes one tile's x, y, z and int32 rows, each contiguous, and its bounding box.

    The last tile is filled up with copies of the last point.
    """
    tile = tl.program_id(0).to(tl.int64)
    num_tiles = tl.num_programs(0)
    lanes = tl.arange(0, TILE_SIZE)
    rows = tl.load(order + tl.minimum(tile * TILE_SIZE + lanes, num_points - 1))
    for axis in tl.static_range(3):
        position = tl.load(coord + rows * 3 + axis)
        tl.store(points + (tile * 4 + axis) * TILE_SIZE + lanes, position)
        tl.store(boxes + 2 * axis * num_tiles + tile, tl.min(position, 0))
        tl.store(boxes + (2 * axis + 1) * num_tiles + tile, tl.max(position, 0))
    tl.store(points.to(tl.pointer_type(tl.int32)) + (tile * 4 + 3) * TILE_SIZE + lanes, rows.to(tl.int32))


@triton.jit
def _compare_and_swap(keys, descending, DISTANCE: tl.constexpr, TILE_SIZE: tl.constexpr):
    """One step of a bitonic network: puts in order each pair of lanes that lie DISTANCE apart.

    A lane gets its partner's key as the pair's sum less its own key, which needs no gather.
    """
    pairs = tl.reshape(keys, (TILE_SIZE // (2 * DISTANCE), 2, DISTANCE))
    partner = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, (TILE_SIZE,))
    is_upper = (tl.arange(0, TILE_SIZE) & DISTANCE) != 0
    return tl.where((keys > partner) == (is_upper == descending), partner, keys)


@triton.jit
def _merge(best, keys, TILE_SIZE: tl.constexpr, LOG_TILE_SIZE: tl.constexpr):
    """The TILE_SIZE smallest of the ascending `best` and the unordered `keys`, in ascending order.

    A bitonic sort puts `keys` in descending order. Their minimum with `best`, lane by lane, is then a bitonic sequence
    of the smallest, which a bitonic merge sorts.
    """
    lanes = tl.arange(0, TILE_SIZE)
    for stage in tl.static_range(1, LOG_TILE_SIZE + 1):
        for step in tl.static_range(stage):
            keys = _compare_and_swap(keys, (lanes & (1 << stage)) == 0, 1 << (stage - 1 - step), TILE_SIZE)
    keys = tl.minimum(best, keys)
    for step in tl.static_range(LOG_TILE_SIZE):
        keys = _compare_and_swap(keys, lanes < 0, 1 << (LOG_TILE_SIZE - 1 - step), TILE_SIZE)
    return keys


@triton.jit
def _distance_bits(dx, dy, dz):
    """The bits of the squared distance as an int32, kept below `_INF_BITS`.

    Floats that are not negative sort in the same order as their bits.
    """
    return tl.minimum((dx * dx + dy * dy + dz * dz).to(tl.int32, bitcast=True), _INF_BITS - 1)


@triton.jit
def _box_gap(boxes, num_tiles, tile_ids, mask, axis: tl.constexpr, query_low, query_high):
    """The distance along one axis from each tile's box to the interval from `query_low` to `query_high`."""
    low = tl.load(boxes + 2 * axis * num_tiles + tile_ids, mask=mask, other=0.0)
    high = tl.load(boxes + (2 * axis + 1) * num_tiles + tile_ids, mask=mask, other=0.0)
    return tl.maximum(tl.maximum(low - query_high, query_low - high), 0.0)


@triton.jit(do_not_specialize=["num_tiles"])
def _search_kernel(
    out, centres, query_batch, points, boxes, ptr, num_tiles,
    K: tl.constexpr, DILATION: tl.constexpr, TILE_SIZE: tl.constexpr, LOG_TILE_SIZE: tl.constexpr,
    BLOCK_BOXES: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, TILE_SIZE)
    slots = tl.arange(0, BLOCK_BOXES)
    cloud = tl.load(query_batch + query)
    start, end = cloud_rows(ptr, tl.maximum(cloud, 0))
    end = tl.where(cloud >= 0, end, start)
    dilation = tl.maximum(tl.minimum((end - start) // K, DILATION), 1)
    x = tl.load(centres + query * 3)
    y = tl.load(centres + query * 3 + 1)
    z = tl.load(centres + query * 3 + 2)

    best = tl.full((TILE_SIZE,), _INF_BITS, tl.int64) << 32
    radius_bits = tl.full((), _INF_BITS - 1, tl.int32)
    end_tile = tl.where(end > start, tl.cdiv(end, TILE_SIZE), 0)
    for first_tile in range(start // TILE_SIZE, end_tile, BLOCK_BOXES):
        tile_ids, mask = first_tile + slots, first_tile + slots < end_tile
        gaps = _distance_bits(
            _box_gap(boxes, num_tiles, tile_ids, mask, 0, x, x),
            _box_gap(boxes, num_tiles, tile_ids, mask, 1, y, y),
            _box_gap(boxes, num_tiles, tile_ids, mask, 2, z, z),
        )
        # Pack each box's slot into the lowest bits of its distance, so that one minimum finds both.
        # `& -BLOCK_BOXES` clears those bits. That rounds the distance down, which can only visit more tiles.
        gaps = tl.where(mask, gaps & -BLOCK_BOXES, _INF_BITS) | slots
        closest = tl.min(gaps, 0)
        while (closest & -BLOCK_BOXES) <= radius_bits:
            tile_id = first_tile + (closest & (BLOCK_BOXES - 1))
            pointers = points + tile_id.to(tl.int64) * 4 * TILE_SIZE + lanes
            distance_bits = _distance_bits(
                tl.load(pointers) - x, tl.load(pointers + TILE_SIZE) - y, tl.load(pointers + 2 * TILE_SIZE) - z
            )
            distance_bits = tl.where(
                (tile_id * TILE_SIZE + lanes >= start) & (tile_id * TILE_SIZE + lanes < end), distance_bits, _INF_BITS
            )
            if tl.min(distance_bits, 0) <= radius_bits:
                rows = tl.load(pointers + 3 * TILE_SIZE).to(tl.int32, bitcast=True)
                best = _merge(best, (distance_bits.to(tl.int64) << 32) | rows.to(tl.int64), TILE_SIZE, LOG_TILE_SIZE)
                # The search radius shrinks to the distance of the last neighbour that the query needs.
                kth_bits = tl.where(lanes == (K - 1) * dilation, (best >> 32).to(tl.int32), 0)
                radius_bits = tl.minimum(tl.max(kth_bits, 0), _INF_BITS - 1)
            gaps = tl.where(gaps == closest, _INF_BITS, gaps)
            closest = tl.min(gaps, 0)

    # A candidate's low 32 bits are its row.
    found = tl.where((best >> 32) < _INF_BITS, best.to(tl.int32), -1)
    tl.store(out + query * K + lanes // dilation, found, mask=(lanes % dilation == 0) & (lanes // dilation < K))


@triton.jit(do_not_specialize=["num_points"])
def _density_kernel(
    out, points, boxes, batch, ptr, num_points, radius_sq, falloff, TILE_SIZE: tl.constexpr, BLOCK_BOXES: tl.constexpr
):
    """Sums `exp(falloff·d²)` over the points of the same cloud within the radius, for each point of one tile.

    Sorting moves no point out of its cloud's range of rows, so `batch` and `ptr` hold for the sorted points too.
    """
    pid = tl.program_id(0)
    num_tiles = tl.num_programs(0)
    lanes = tl.arange(0, TILE_SIZE)
    slots = tl.arange(0, BLOCK_BOXES)
    query_pointers = points + pid.to(tl.int64) * 4 * TILE_SIZE + lanes
    x = tl.load(query_pointers)
    y = tl.load(query_pointers + TILE_SIZE)
    z = tl.load(query_pointers + 2 * TILE_SIZE)
    start, end = cloud_rows(ptr, tl.load(batch + tl.minimum(pid * TILE_SIZE + lanes, num_points - 1)))
    acc = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
    end_tile = tl.cdiv(tl.max(end, 0), TILE_SIZE)
    for first_tile in range(tl.min(start, 0) // TILE_SIZE, end_tile, BLOCK_BOXES):
        tile_ids, mask = first_tile + slots, first_tile + slots < end_tile
        gap_x = _box_gap(boxes, num_tiles, tile_ids, mask, 0, tl.min(x, 0), tl.max(x, 0))
        gap_y = _box_gap(boxes, num_tiles, tile_ids, mask, 1, tl.min(y, 0), tl.max(y, 0))
        gap_z = _box_gap(boxes, num_tiles, tile_ids, mask, 2, tl.min(z, 0), tl.max(z, 0))
        pending = tl.where(mask & (gap_x * gap_x + gap_y * gap_y + gap_z * gap_z <= radius_sq), slots, BLOCK_BOXES)
        slot = tl.min(pending, 0)
        while slot < BLOCK_BOXES:
            neighbor_pointers = points + (first_tile + slot).to(tl.int64) * 4 * TILE_SIZE + lanes[None, :]
            dx = tl.load(neighbor_pointers) - x[:, None]
            dy = tl.load(neighbor_pointers + TILE_SIZE) - y[:, None]
            dz = tl.load(neighbor_pointers + 2 * TILE_SIZE) - z[:, None]
            distance_sq = dx * dx + dy * dy + dz * dz
            sorted_rows = (first_tile + slot) * TILE_SIZE + lanes[None, :]
            in_range = (distance_sq < radius_sq) & (sorted_rows >= start[:, None]) & (sorted_rows < end[:, None])
            acc += tl.where(in_range, tl.exp(distance_sq * falloff), 0.0)
            pending = tl.where(pending == slot, BLOCK_BOXES, pending)
            slot = tl.min(pending, 0)
    rows = tl.load(query_pointers + 3 * TILE_SIZE).to(tl.int32, bitcast=True)
    tl.store(out + rows, tl.sum(acc, 1), mask=pid * TILE_SIZE + lanes < num_points)
