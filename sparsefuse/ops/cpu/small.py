"""Small float32 matrices that a task keeps in its cache, and products of them."""

import numpy as np

from sparsefuse.ops.cpu.microkernel import PANEL_VECTORS, add_products
from sparsefuse.ops.cpu.runtime import helper, routine
from sparsefuse.ops.cpu.simd import BLOCK, LANES, at, load, on_stack, splat, store, transpose

_ROWS, _DEPTH = 96, 96  # of one call of the inner loop


def room_for(rows: int, columns: int) -> int:
    """The values of a matrix of that size, at its `pitch`."""
    return rows * pitch.py_func(columns)


@helper
def pitch(columns):
    """The step between rows: an odd number of vectors, which keeps them out of each other's cache sets.

    Products write to the ends of the rows' last vectors, and nothing reads those.
    """
    return (columns + LANES - 1) // LANES * LANES | LANES


@routine
def clear(out):
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            store(at(out[row], 0), 0, column, splat(0))


@routine
def transpose_into(out, x):
    block = on_stack(BLOCK, np.float32)
    for top in range(0, len(x), LANES):
        for left in range(0, len(out), LANES):
            for n in range(LANES):
                store(block, 0, n * LANES, load(x, min(top + n, len(x) - 1), left))
            transpose(block)
            for n in range(min(LANES, len(out) - left)):
                store(at(out[left + n], 0), 0, top, load(block, 0, n * LANES))


@routine
def add_product(out, a, b):
    """`out += a·b`, where `out` and `b` lie at their `pitch`. `a` may have any strides."""
    out_rows, a_rows, a_step = on_stack(_ROWS, np.int64), on_stack(_ROWS, np.int64), a.strides[1] // 4
    vectors = (out.shape[1] + LANES - 1) // LANES
    panels = (vectors + PANEL_VECTORS - 1) // PANEL_VECTORS
    for top in range(0, len(out), _ROWS):
        rows = min(_ROWS, len(out) - top)
        for n in range(rows):
            out_rows[n], a_rows[n] = (top + n) * (out.strides[0] // 4), (top + n) * (a.strides[0] // 4)
        for panel in range(panels):
            low, high = panel * vectors // panels, (panel + 1) * vectors // panels
            for start in range(0, len(b), _DEPTH):
                add_products(
                    at(out, low * LANES), out_rows, at(a, start * a_step), a_rows, rows, a_step,
                    at(b[start], low * LANES), b.strides[0] // 4, min(_DEPTH, len(b) - start), high - low, a_rows, 0, 0,
                )  # fmt: skip


@helper
def product(out, a, b):
    clear(out)
    add_product(out, a, b)
