"""Finding the rows under a window, in a dense table or by binary search among sorted keys."""

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import real_rows

_BLOCK = 256


def find_rows(
    out: Tensor, coords: Tensor, num_valid: Tensor | None, rows: Tensor, keys: Tensor | None, _order: Tensor | None,
    first: list[int], shape: list[int], window: list[int],
) -> None:  # fmt: skip
    _find_kernel[(cdiv(len(coords) * window[0] * window[1], _BLOCK),)](
        out,
        coords,
        num_valid,
        rows,
        keys,
        len(coords),
        len(rows),
        len(rows).bit_length(),
        *first,
        *shape,
        *window,
        _BLOCK,
    )


@triton.jit(do_not_specialize=["outputs", "size", "bits", "b0", "x0", "y0", "z0", "nb", "nx", "ny", "nz"])
def _find_kernel(
    table, coords, num_valid, rows, keys, outputs, size, bits,
    b0: tl.int64, x0: tl.int64, y0: tl.int64, z0: tl.int64, nb: tl.int64, nx: tl.int64, ny: tl.int64, nz: tl.int64,
    KX: tl.constexpr, KY: tl.constexpr, KZ: tl.constexpr, SX: tl.constexpr, SY: tl.constexpr, SZ: tl.constexpr,
    DX: tl.constexpr, DY: tl.constexpr, DZ: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A lane takes one output's run of offsets along z. Their keys are close, so one search serves them all."""
    run = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    output, k = run // (KX * KY), run % (KX * KY)
    ok = output < real_rows(num_valid, outputs)
    b = tl.load(coords + output * 4, mask=ok, other=0).to(tl.int64) + b0
    x = tl.load(coords + output * 4 + 1, mask=ok, other=0).to(tl.int64) * SX + x0 + k // KY * DX
    y = tl.load(coords + output * 4 + 2, mask=ok, other=0).to(tl.int64) * SY + y0 + k % KY * DY
    z = tl.load(coords + output * 4 + 3, mask=ok, other=0).to(tl.int64) * SZ + z0
    ok &= (b >= 0) & (b < nb) & (x >= 0) & (x < nx) & (y >= 0) & (y < ny)
    key = ((b * nx + x) * ny + y) * nz + z

    place = tl.zeros((BLOCK,), tl.int64)  # how many keys are below `key`
    if keys is not None:
        for step in range(bits):
            probe = place + (tl.full((), 1, tl.int64) << (bits - 1 - step))
            reachable = ok & (probe <= size)
            place = tl.where(reachable & (tl.load(keys + probe - 1, mask=reachable, other=0) < key), probe, place)
    for offset in tl.static_range(KZ):
        wanted = key + offset * DZ
        inside = ok & (z + offset * DZ >= 0) & (z + offset * DZ < nz)
        if keys is not None:
            for _ in range(DZ if offset > 0 else 0):
                reachable = ok & (place < size)
                place += (reachable & (tl.load(keys + place, mask=reachable, other=0) < wanted)).to(tl.int64)
            inside &= place < size
            found = tl.load(
                rows + place, mask=inside & (tl.load(keys + place, mask=inside, other=0) == wanted), other=-1
            )
        else:
            found = tl.load(rows + wanted, mask=inside, other=-1)
        tl.store(table + run * KZ + offset, found, mask=output < outputs)
