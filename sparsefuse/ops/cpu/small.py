"""Small float32 matrices that fit in one core's cache, and their products, for use inside a task."""

import numpy as np

from sparsefuse.ops.cpu.microkernel import MAX_PANEL_VECTORS, add_products
from sparsefuse.ops.cpu.runtime import helper, inline, routine
from sparsefuse.ops.cpu.simd import LANES, TRANSPOSE_SIZE, at, load, matrix_at, on_stack, splat, store, transpose

_BLOCK_M = 192  # output rows in one call of the microkernel
_BLOCK_K = 96  # the length of the reduction in one call


def padded_size(rows: int, columns: int) -> int:
    """Returns how many elements a `padded_matrix` of this shape takes."""
    return rows * pitch.py_func(columns)


@helper
def pitch(columns):
    """The row stride of a padded matrix: an odd number of vectors, which spreads the rows over the cache sets.

    `| LANES` sets the lowest bit of the number of vectors. Products write whole vectors into the padding at the end of
    a row, and nothing reads those values.
    """
    return (columns + LANES - 1) // LANES * LANES | LANES


@inline
def padded_matrix(buffer, rows, columns):
    """Views the start of a scratch buffer as a matrix whose rows are `pitch(columns)` apart."""
    return matrix_at(buffer, rows, columns, pitch(columns), 1)


@routine
def clear(out):
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            store(at(out[row], 0), 0, column, splat(0))


@helper
def _transpose_block(out, x, top, left):
    """Writes the square block of `x` at `[top, left]` to `out` at `[left, top]`."""
    block = on_stack(TRANSPOSE_SIZE, np.float32)
    for n in range(LANES):
        store(block, 0, n * LANES, load(x, min(top + n, len(x) - 1), left))
    transpose(block)
    for n in range(min(LANES, len(out) - left)):
        store(at(out[left + n], 0), 0, top, load(block, 0, n * LANES))


@routine
def transpose_into(out, x):
    for top in range(0, len(x), LANES):
        for left in range(0, len(out), LANES):
            _transpose_block(out, x, top, left)


@routine
def mirror_lower(out):
    """Completes a symmetric matrix whose blocks on and below the diagonal are filled."""
    for top in range(0, len(out), LANES):
        for left in range(0, top, LANES):
            _transpose_block(out, out, top, left)


@routine
def add_product(out, a, b, lower_only):
    """`out += a·b`, where `out` and `b` are padded matrices. `a` may have any strides.

    `lower_only` skips the blocks above the diagonal, which for a symmetric result is nearly half of the work.
    """
    out_rows = on_stack(_BLOCK_M, np.int64)
    a_rows = on_stack(_BLOCK_M, np.int64)
    a_stride = a.strides[1] // 4
    vectors = (out.shape[1] + LANES - 1) // LANES
    panels = (vectors + MAX_PANEL_VECTORS - 1) // MAX_PANEL_VECTORS
    for panel in range(panels):
        low, high = panel * vectors // panels, (panel + 1) * vectors // panels
        for top in range(low * LANES if lower_only else 0, len(out), _BLOCK_M):
            rows = min(_BLOCK_M, len(out) - top)
            for n in range(rows):
                out_rows[n], a_rows[n] = (top + n) * (out.strides[0] // 4), (top + n) * (a.strides[0] // 4)
            for start in range(0, len(b), _BLOCK_K):
                add_products(
                    at(out, low * LANES), out_rows, at(a, start * a_stride), a_rows, rows, a_stride,
                    at(b[start], low * LANES), b.strides[0] // 4, min(_BLOCK_K, len(b) - start), high - low,
                    a_rows, 0, 0,  # an empty prefetch list
                )  # fmt: skip


@helper
def product(out, a, b):
    clear(out)
    add_product(out, a, b, np.bool_(False))


@helper
def symmetric_product(out, a, b):
    """`out = a·b`, for a result that is known to be symmetric."""
    clear(out)
    add_product(out, a, b, np.bool_(True))
    mirror_lower(out)
