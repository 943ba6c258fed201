"""Farthest-point sampling. One program serves a cloud: its first points stay in registers, and any others stream by."""

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.kernels.common import cloud_rows

HELD = 8192
_STREAMED = 1024


def farthest(out: Tensor, coord: Tensor, ptr: Tensor, count: int) -> None:
    spilled = coord.new_full((len(coord),), float("inf"))
    _farthest_kernel[(len(out),)](out, coord, spilled, ptr, count, HELD, _STREAMED, num_warps=8)


@triton.jit
def _points(coord, rows, ok):
    place = coord + rows.to(tl.int64) * 3
    return tl.load(place, ok, 0.0), tl.load(place + 1, ok, 0.0), tl.load(place + 2, ok, 0.0)


@triton.jit
def _lowered(nearest, x, y, z, rows, coord, last):
    """Squared distances to the sample once `last` has joined it. A row that is taken holds -1."""
    place = coord + last.to(tl.int64) * 3
    dx, dy, dz = x - tl.load(place), y - tl.load(place + 1), z - tl.load(place + 2)
    return tl.where(rows == last, -1.0, tl.minimum(nearest, dx * dx + dy * dy + dz * dz))


@triton.jit(do_not_specialize=["count"])
def _farthest_kernel(out, coord, spilled, ptr, count, HELD: tl.constexpr, STREAMED: tl.constexpr):
    cloud = tl.program_id(0)
    start, end = cloud_rows(ptr, cloud)
    held = start + tl.arange(0, HELD)
    x, y, z = _points(coord, held, held < end)
    nearest = tl.where(held < end, float("inf"), -1.0)
    last = start
    for step in range(tl.minimum(count, end - start)):
        tl.store(out + cloud.to(tl.int64) * count + step, last.to(tl.int64))
        nearest = _lowered(nearest, x, y, z, held, coord, last)
        best, lane = tl.max(nearest, 0, return_indices=True)
        winner = start + lane
        for first in range(start + HELD, end, STREAMED):
            rows = first + tl.arange(0, STREAMED)
            u, v, w = _points(coord, rows, rows < end)
            rest = _lowered(tl.load(spilled + rows, rows < end, -1.0), u, v, w, rows, coord, last)
            tl.store(spilled + rows, rest, rows < end)
            rival, place = tl.max(rest, 0, return_indices=True)
            winner = tl.where(rival > best, first + place, winner)
            best = tl.maximum(rival, best)
        tl.debug_barrier()
        last = winner
    for first in range(end - start, count, STREAMED):
        spare = first + tl.arange(0, STREAMED)
        tl.store(out + cloud.to(tl.int64) * count + spare, -1, spare < count)
