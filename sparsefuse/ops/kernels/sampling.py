"""Farthest-point sampling, with one program for each cloud.

A cloud's first points stay in registers. Any others are read from memory again at every step.
"""

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.kernels.common import cloud_rows

BLOCK_REGISTERS = 8192  # the points of a cloud that stay in registers
_BLOCK_STREAM = 1024  # the block size for the others


def farthest(out: Tensor, coord: Tensor, ptr: Tensor, num_samples: int) -> None:
    streamed_dist = coord.new_full((len(coord),), float("inf"))
    _farthest_kernel[(len(out),)](
        out, coord, streamed_dist, ptr, num_samples, BLOCK_REGISTERS, _BLOCK_STREAM, num_warps=8
    )


@triton.jit
def _load_points(coord, rows, mask):
    pointers = coord + rows.to(tl.int64) * 3
    return tl.load(pointers, mask, 0.0), tl.load(pointers + 1, mask, 0.0), tl.load(pointers + 2, mask, 0.0)


@triton.jit
def _update_min_dist(min_dist, x, y, z, rows, coord, last):
    """Each point's squared distance to its nearest sample, once row `last` is a sample too. A sample holds -1."""
    pointers = coord + last.to(tl.int64) * 3
    dx = x - tl.load(pointers)
    dy = y - tl.load(pointers + 1)
    dz = z - tl.load(pointers + 2)
    return tl.where(rows == last, -1.0, tl.minimum(min_dist, dx * dx + dy * dy + dz * dz))


@triton.jit(do_not_specialize=["num_samples"])
def _farthest_kernel(
    out, coord, streamed_dist, ptr, num_samples, BLOCK_REGISTERS: tl.constexpr, BLOCK_STREAM: tl.constexpr
):
    cloud = tl.program_id(0)
    start, end = cloud_rows(ptr, cloud)
    held_rows = start + tl.arange(0, BLOCK_REGISTERS)
    x, y, z = _load_points(coord, held_rows, held_rows < end)
    min_dist = tl.where(held_rows < end, float("inf"), -1.0)
    last = start
    for step in range(tl.minimum(num_samples, end - start)):
        tl.store(out + cloud.to(tl.int64) * num_samples + step, last.to(tl.int64))
        min_dist = _update_min_dist(min_dist, x, y, z, held_rows, coord, last)
        best_dist, lane = tl.max(min_dist, 0, return_indices=True)
        best_row = start + lane
        for block_start in range(start + BLOCK_REGISTERS, end, BLOCK_STREAM):
            rows = block_start + tl.arange(0, BLOCK_STREAM)
            block_x, block_y, block_z = _load_points(coord, rows, rows < end)
            block_dist = _update_min_dist(
                tl.load(streamed_dist + rows, rows < end, -1.0), block_x, block_y, block_z, rows, coord, last
            )
            tl.store(streamed_dist + rows, block_dist, rows < end)
            block_best, block_lane = tl.max(block_dist, 0, return_indices=True)
            best_row = tl.where(block_best > best_dist, block_start + block_lane, best_row)
            best_dist = tl.maximum(block_best, best_dist)
        tl.debug_barrier()
        last = best_row
    for block_start in range(end - start, num_samples, BLOCK_STREAM):
        padding = block_start + tl.arange(0, BLOCK_STREAM)
        tl.store(out + cloud.to(tl.int64) * num_samples + padding, -1, padding < num_samples)
