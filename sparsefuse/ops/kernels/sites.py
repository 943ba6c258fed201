"""Finding the rows under a window, in a dense table or by binary search among sorted keys."""

import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.kernels.common import num_valid_rows

_BLOCK = 256


def find_rows(
    out: Tensor,
    coords: Tensor,
    num_valid: Tensor | None,
    rows: Tensor,
    keys: Tensor | None,
    _order: Tensor | None,
    first: list[int],
    shape: list[int],
    window: list[int],
) -> None:
    _find_kernel[(cdiv(len(coords) * window[0] * window[1], _BLOCK),)](
        out, coords, num_valid, rows, keys, len(coords), len(rows), len(rows).bit_length(),
        *first, *shape, *window, _BLOCK,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["num_outputs", "num_keys", "search_steps", "b0", "x0", "y0", "z0", "nb", "nx", "ny", "nz"]
)
def _find_kernel(
    table, coords, num_valid, rows, keys, num_outputs, num_keys, search_steps,
    b0: tl.int64, x0: tl.int64, y0: tl.int64, z0: tl.int64, nb: tl.int64, nx: tl.int64, ny: tl.int64, nz: tl.int64,
    KX: tl.constexpr, KY: tl.constexpr, KZ: tl.constexpr, SX: tl.constexpr, SY: tl.constexpr, SZ: tl.constexpr,
    DX: tl.constexpr, DY: tl.constexpr, DZ: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fills the neighbour table. A lane takes one output's run of KZ offsets along z.

    The keys of a run are close together, so one search serves them all. `b0` to `z0` are the position in the box of
    output 0's first offset, and `nb` to `nz` are the box's shape. K, S and D stand for the kernel size, the stride and
    the dilation. Without `keys`, `rows` is a dense table over the box.
    """
    run = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    out_row, k = run // (KX * KY), run % (KX * KY)
    mask = out_row < num_valid_rows(num_valid, num_outputs)
    b = tl.load(coords + out_row * 4, mask=mask, other=0).to(tl.int64) + b0
    x = tl.load(coords + out_row * 4 + 1, mask=mask, other=0).to(tl.int64) * SX + x0 + k // KY * DX
    y = tl.load(coords + out_row * 4 + 2, mask=mask, other=0).to(tl.int64) * SY + y0 + k % KY * DY
    z = tl.load(coords + out_row * 4 + 3, mask=mask, other=0).to(tl.int64) * SZ + z0
    mask &= (b >= 0) & (b < nb) & (x >= 0) & (x < nx) & (y >= 0) & (y < ny)
    key = ((b * nx + x) * ny + y) * nz + z

    # A branchless binary search counts the keys below `key`, from the highest bit of that count to the lowest.
    position = tl.zeros((BLOCK,), tl.int64)
    if keys is not None:
        for step in range(search_steps):
            probe = position + (tl.full((), 1, tl.int64) << (search_steps - 1 - step))
            in_range = mask & (probe <= num_keys)
            position = tl.where(in_range & (tl.load(keys + probe - 1, mask=in_range, other=0) < key), probe, position)
    for offset in tl.static_range(KZ):
        query_key = key + offset * DZ
        inside = mask & (z + offset * DZ >= 0) & (z + offset * DZ < nz)
        if keys is not None:
            # At most DZ keys lie between one offset's key and the next, so a short scan replaces a search.
            for _ in range(DZ if offset > 0 else 0):
                in_range = mask & (position < num_keys)
                position += (in_range & (tl.load(keys + position, mask=in_range, other=0) < query_key)).to(tl.int64)
            inside &= position < num_keys
            found = tl.load(
                rows + position, mask=inside & (tl.load(keys + position, mask=inside, other=0) == query_key), other=-1
            )
        else:
            found = tl.load(rows + query_key, mask=inside, other=-1)
        tl.store(table + run * KZ + offset, found, mask=out_row < num_outputs)
