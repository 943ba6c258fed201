"""Neighbours' offsets and weights. A program takes a tile of centres with all of their neighbours."""

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import next_power_of_2


def weigh(out: tuple[Tensor, ...], coord: Tensor, centres: Tensor, rows: Tensor, density: Tensor | None) -> None:
    (num_centres, k), block_k = rows.shape, next_power_of_2(rows.shape[1])
    block_m = max(1, 512 // block_k)
    _weigh_kernel[(cdiv(num_centres, block_m),)](*out, coord, centres, rows, density, num_centres, k, block_k, block_m)


@triton.jit(do_not_specialize=["num_centres"])
def _weigh_kernel(
    offsets, weights, shares, coord, centres, rows, density, num_centres,
    K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    centre_ids = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    ks = tl.arange(0, BLOCK_K)[None, :]
    entries, mask = centre_ids * K + ks, (centre_ids < num_centres) & (ks < K)
    in_rows = tl.load(rows + entries, mask, -1).to(tl.int64)
    present = (in_rows >= 0).to(tl.float32)
    distance_sq = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for axis in tl.static_range(3):
        centre = tl.load(centres + centre_ids * 3 + axis, centre_ids < num_centres, 0.0)
        offset = (tl.load(coord + in_rows * 3 + axis, in_rows >= 0, 0.0) - centre) * present
        tl.store(offsets + entries * 3 + axis, offset, mask)
        distance_sq += offset * offset
    if density is None:
        weight = present / tl.maximum(distance_sq, 1e-10)
        normalizer = tl.sum(weight, 1)
    else:
        weight = present / tl.load(density + in_rows, in_rows >= 0, 1.0)
        normalizer = tl.max(weight, 1)
    tl.store(weights + entries, weight / tl.maximum(normalizer, 1e-30)[:, None], mask)
    tl.store(shares + entries, present / tl.maximum(tl.sum(present, 1), 1.0)[:, None], mask)
