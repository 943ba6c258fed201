"""Exact kNN and radius density with no distance matrix.

Points are sorted along a Morton curve and cut into tiles, each with its bounding box. One program serves one query.
It visits tiles nearest first, merges each into a sorted list held in registers, and stops at the first box that is
farther than the last point it needs. A candidate is one int64: the bits of its squared distance above its row.
For the density, one program serves a whole tile, and visits the tiles whose boxes come within the radius of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import cloud_rows, power_of_two
from sparsefuse.ops.segments import Segments
from sparsefuse.ops.voxels import normalize

_BLOCK = 256
_FAR = tl.constexpr(0x7F800000)  # the bits of +infinity


def spatial_order(out: Tensor, coord: Tensor, batch: Tensor, ptr: Tensor, unit: bool) -> None:
    coord = coord if unit else normalize(coord, Segments(ptr, batch)).coord
    keys = torch.empty_like(batch, dtype=torch.int32)  # half the passes of an int64 radix sort
    bits = min(10, (31 - (len(ptr) - 1).bit_length()) // 3)
    _morton_kernel[(cdiv(len(coord), _BLOCK),)](keys, coord, batch, len(coord), bits, _BLOCK)
    torch.sort(keys, stable=True, out=(torch.empty_like(keys), out))


def nearest(
    out: Tensor, centres: Tensor, cloud: Tensor, coord: Tensor, order: Tensor, ptr: Tensor, k: int, dilation: int
) -> None:
    size = max(32, power_of_two(k * dilation))
    points, boxes = _tiles(coord, order, size)
    _search_kernel[(len(centres),)](
        out, centres, cloud, points, boxes, ptr, len(points), k, dilation, size, size.bit_length() - 1,
        BOXES=256 if size == 32 else 128, num_warps=max(1, size // 128),
    )  # fmt: skip


def density(
    out: Tensor, coord: Tensor, order: Tensor, batch: Tensor, ptr: Tensor, radius: float, variance: float
) -> None:
    points, boxes = _tiles(coord, order, 32)
    _density_kernel[(len(points),)](
        out, points, boxes, batch, ptr, len(coord), radius**2, -0.5 / variance, SIZE=32, BOXES=128, num_warps=2
    )


def _tiles(coord: Tensor, order: Tensor, size: int) -> tuple[Tensor, Tensor]:
    tiles = cdiv(len(coord), size)
    points, boxes = coord.new_empty((tiles, 4, size)), coord.new_empty((6, tiles))
    _tiles_kernel[(tiles,)](points, boxes, coord, order, len(coord), size, num_warps=max(1, size // 128))
    return points, boxes


@triton.jit(do_not_specialize=["points", "bits"])
def _morton_kernel(keys, coord, batch, points, bits, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.zeros((BLOCK,), tl.int32)
    for axis in tl.static_range(3):
        place = tl.load(coord + rows * 3 + axis, mask=rows < points, other=0.0)
        cell = tl.minimum(tl.maximum(place * 1024, 0.0), 1023.0).to(tl.int32)
        for bit in tl.static_range(10):
            key |= ((cell >> bit) & 1) << (3 * bit + axis)
    cloud = tl.load(batch + rows, mask=rows < points, other=0).to(tl.int32)
    tl.store(keys + rows, (cloud << (3 * bits)) | (key >> (30 - 3 * bits)), mask=rows < points)


@triton.jit(do_not_specialize=["count"])
def _tiles_kernel(points, boxes, coord, order, count, SIZE: tl.constexpr):
    """Writes a tile's x, y, z and rows, each as one run, and its box. The last tile repeats the last point."""
    tile, tiles, lanes = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, SIZE)
    rows = tl.load(order + tl.minimum(tile * SIZE + lanes, count - 1))
    for axis in tl.static_range(3):
        place = tl.load(coord + rows * 3 + axis)
        tl.store(points + (tile * 4 + axis) * SIZE + lanes, place)
        tl.store(boxes + 2 * axis * tiles + tile, tl.min(place, 0))
        tl.store(boxes + (2 * axis + 1) * tiles + tile, tl.max(place, 0))
    tl.store(points.to(tl.pointer_type(tl.int32)) + (tile * 4 + 3) * SIZE + lanes, rows.to(tl.int32))


@triton.jit
def _exchange(keys, falling, DISTANCE: tl.constexpr, SIZE: tl.constexpr):
    """Orders each pair of lanes that lie DISTANCE apart. A lane's partner is the pair's sum less its own key."""
    pairs = tl.reshape(keys, (SIZE // (2 * DISTANCE), 2, DISTANCE))
    other = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, (SIZE,))
    upper = (tl.arange(0, SIZE) & DISTANCE) != 0
    return tl.where((keys > other) == (upper == falling), other, keys)


@triton.jit
def _merge(best, keys, SIZE: tl.constexpr, LOG: tl.constexpr):
    """The SIZE smallest of a rising list and unordered keys, rising: a bitonic sort downward, then a bitonic merge."""
    lanes = tl.arange(0, SIZE)
    for stage in tl.static_range(1, LOG + 1):
        for step in tl.static_range(stage):
            keys = _exchange(keys, (lanes & (1 << stage)) == 0, 1 << (stage - 1 - step), SIZE)
    keys = tl.minimum(best, keys)
    for step in tl.static_range(LOG):
        keys = _exchange(keys, lanes < 0, 1 << (LOG - 1 - step), SIZE)
    return keys


@triton.jit
def _distance_bits(dx, dy, dz):
    """The squared distance as an int32 that orders as it does."""
    return tl.minimum((dx * dx + dy * dy + dz * dz).to(tl.int32, bitcast=True), _FAR - 1)


@triton.jit
def _gap(boxes, tiles, tile, ok, axis: tl.constexpr, first, last):
    """Along one axis, from the tiles' boxes to the stretch between `first` and `last`."""
    low = tl.load(boxes + 2 * axis * tiles + tile, mask=ok, other=0.0)
    high = tl.load(boxes + (2 * axis + 1) * tiles + tile, mask=ok, other=0.0)
    return tl.maximum(tl.maximum(low - last, first - high), 0.0)


@triton.jit(do_not_specialize=["tiles"])
def _search_kernel(
    out, centres, clouds, points, boxes, ptr, tiles,
    K: tl.constexpr, DILATION: tl.constexpr, SIZE: tl.constexpr, LOG: tl.constexpr, BOXES: tl.constexpr,
):  # fmt: skip
    query, lanes, slots = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, BOXES)
    cloud = tl.load(clouds + query)
    start, end = cloud_rows(ptr, tl.maximum(cloud, 0))
    end = tl.where(cloud >= 0, end, start)
    stride = tl.maximum(tl.minimum((end - start) // K, DILATION), 1)
    x, y, z = tl.load(centres + query * 3), tl.load(centres + query * 3 + 1), tl.load(centres + query * 3 + 2)

    best = tl.full((SIZE,), _FAR, tl.int64) << 32
    radius = tl.full((), _FAR - 1, tl.int32)
    last = tl.where(end > start, tl.cdiv(end, SIZE), 0)
    for first in range(start // SIZE, last, BOXES):
        tile, ok = first + slots, first + slots < last
        gaps = _distance_bits(
            _gap(boxes, tiles, tile, ok, 0, x, x),
            _gap(boxes, tiles, tile, ok, 1, y, y),
            _gap(boxes, tiles, tile, ok, 2, z, z),
        )
        # The slot replaces a gap's lowest bits, so one minimum finds both. Rounding down only visits more.
        gaps = tl.where(ok, gaps & -BOXES, _FAR) | slots
        closest = tl.min(gaps, 0)
        while (closest & -BOXES) <= radius:
            number = first + (closest & (BOXES - 1))
            own = points + number.to(tl.int64) * 4 * SIZE + lanes
            bits = _distance_bits(tl.load(own) - x, tl.load(own + SIZE) - y, tl.load(own + 2 * SIZE) - z)
            bits = tl.where((number * SIZE + lanes >= start) & (number * SIZE + lanes < end), bits, _FAR)
            if tl.min(bits, 0) <= radius:
                rows = tl.load(own + 3 * SIZE).to(tl.int32, bitcast=True)
                best = _merge(best, (bits.to(tl.int64) << 32) | rows.to(tl.int64), SIZE, LOG)
                needed = tl.where(lanes == (K - 1) * stride, (best >> 32).to(tl.int32), 0)
                radius = tl.minimum(tl.max(needed, 0), _FAR - 1)
            gaps = tl.where(gaps == closest, _FAR, gaps)
            closest = tl.min(gaps, 0)

    found = tl.where((best >> 32) < _FAR, best.to(tl.int32), -1)
    tl.store(out + query * K + lanes // stride, found, mask=(lanes % stride == 0) & (lanes // stride < K))


@triton.jit(do_not_specialize=["count"])
def _density_kernel(out, points, boxes, batch, ptr, count, reach, falloff, SIZE: tl.constexpr, BOXES: tl.constexpr):
    """`reach` is the squared radius. Sorting keeps clouds in place, so a tile's lanes have their rows' clouds."""
    mine, tiles, lanes, slots = tl.program_id(0), tl.num_programs(0), tl.arange(0, SIZE), tl.arange(0, BOXES)
    own = points + mine.to(tl.int64) * 4 * SIZE + lanes
    x, y, z = tl.load(own), tl.load(own + SIZE), tl.load(own + 2 * SIZE)
    start, end = cloud_rows(ptr, tl.load(batch + tl.minimum(mine * SIZE + lanes, count - 1)))
    total = tl.zeros((SIZE, SIZE), tl.float32)
    last = tl.cdiv(tl.max(end, 0), SIZE)
    for first in range(tl.min(start, 0) // SIZE, last, BOXES):
        tile, ok = first + slots, first + slots < last
        gx = _gap(boxes, tiles, tile, ok, 0, tl.min(x, 0), tl.max(x, 0))
        gy = _gap(boxes, tiles, tile, ok, 1, tl.min(y, 0), tl.max(y, 0))
        gz = _gap(boxes, tiles, tile, ok, 2, tl.min(z, 0), tl.max(z, 0))
        waiting = tl.where(ok & (gx * gx + gy * gy + gz * gz <= reach), slots, BOXES)
        slot = tl.min(waiting, 0)
        while slot < BOXES:
            other = points + (first + slot).to(tl.int64) * 4 * SIZE + lanes[None, :]
            dx, dy = tl.load(other) - x[:, None], tl.load(other + SIZE) - y[:, None]
            dz = tl.load(other + 2 * SIZE) - z[:, None]
            squared, places = dx * dx + dy * dy + dz * dz, (first + slot) * SIZE + lanes[None, :]
            counted = (squared < reach) & (places >= start[:, None]) & (places < end[:, None])
            total += tl.where(counted, tl.exp(squared * falloff), 0.0)
            waiting = tl.where(waiting == slot, BOXES, waiting)
            slot = tl.min(waiting, 0)
    rows = tl.load(own + 3 * SIZE).to(tl.int32, bitcast=True)
    tl.store(out + rows, tl.sum(total, 1), mask=mine * SIZE + lanes < count)
