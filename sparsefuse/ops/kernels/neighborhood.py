"""A program takes a tile of centres with all of their neighbours."""

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import power_of_two


def weigh(out: tuple[Tensor, ...], coord: Tensor, centres: Tensor, rows: Tensor, density: Tensor | None) -> None:
    (count, k), slots = rows.shape, power_of_two(rows.shape[1])
    tile = max(1, 512 // slots)
    _weigh_kernel[(cdiv(count, tile),)](*out, coord, centres, rows, density, count, k, slots, tile)


@triton.jit(do_not_specialize=["count"])
def _weigh_kernel(
    offsets, weights, shares, coord, centres, rows, density, count,
    K: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    own, slots = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, SLOTS)[None, :]
    places, ok = own * K + slots, (own < count) & (slots < K)
    source = tl.load(rows + places, ok, -1).to(tl.int64)
    present, squared = (source >= 0).to(tl.float32), tl.zeros((ROWS, SLOTS), tl.float32)
    for axis in tl.static_range(3):
        centre = tl.load(centres + own * 3 + axis, own < count, 0.0)
        offset = (tl.load(coord + source * 3 + axis, source >= 0, 0.0) - centre) * present
        tl.store(offsets + places * 3 + axis, offset, ok)
        squared += offset * offset
    if density is None:
        weight = present / tl.maximum(squared, 1e-10)
        total = tl.sum(weight, 1)
    else:
        weight = present / tl.load(density + source, source >= 0, 1.0)
        total = tl.max(weight, 1)
    tl.store(weights + places, weight / tl.maximum(total, 1e-30)[:, None], ok)
    tl.store(shares + places, present / tl.maximum(tl.sum(present, 1), 1.0)[:, None], ok)
