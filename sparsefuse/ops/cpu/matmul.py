"""Rows times a stack of matrices: what convolutions and linear layers share."""

from math import gcd

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.microkernel import (
    AHEAD,
    PANEL_VECTORS,
    add_products,
    append_pairs,
    is_paired,
    panel_edges,
    want,
)
from sparsefuse.ops.cpu.runtime import Kernel, as_array, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, at, load, on_stack, relu, splat, store, transpose
from sparsefuse.ops.cpu.weights import pack
from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.packing import packed

_TILE = 256  # output rows whose sums stay in cache
_SMALL_TILE, _SMALL_WEIGHTS = 48, 1 << 14  # rows whose sums stay in L1, for a dense product with so few words
_LEAST_WORK = 1 << 18  # multiplications that are worth waking a thread for
_SUMS = _TILE * PANEL_VECTORS * LANES
_PAIRS, _COLUMNS = _TILE + LANES, _TILE * LANES
_DEPTH = 96  # words of a panel of weights that stay in L1
_LONGEST_RUN = 2048  # rows in a task
_ENOUGH_TILES = 8  # for each thread. With fewer, each panel of a tile is a task of its own.


def multiply(
    out: Tensor, x: Tensor, weight: Tensor, *, table: Tensor | None = None, ptr: Tensor | None = None,
    mirrored: bool = False, bias: Tensor | None = None, residual: Tensor | None = None, relu: bool = False,
) -> None:  # fmt: skip
    """`out[v] = Σ_k weight[k]·x[table[v, k]]`, and then the epilogue: [V_in, C], [K, D, C] -> [V_out, D].

    Without a table, `weight[k]` serves the rows from `ptr[k]` to `ptr[k + 1]`, by default all of them.
    `mirrored` reads the weights from last to first.
    """
    (offsets, d, c), rows = weight.shape, out.shape[0]
    if x.shape[1:] != (c,):
        raise InputError(f"features of shape {list(x.shape)} do not fit a weight with {c} inputs")
    for term, shape in ((bias, (d,)), (residual, (rows, d)), (table, (rows, offsets))):
        if term is not None and term.shape != shape:
            raise InputError(f"a bias, a residual or a table has the shape {list(term.shape)}, not {list(shape)}")
    if in_pairs := is_paired(x):
        words = as_array(torch.nn.functional.pad(x, (0, 1)) if c % 2 else x).view(np.int32)
    else:
        words = as_array(x.float())
    panels = len(edges := panel_edges(d)) - 1
    tile, items, grain = _plan(rows, words.shape[1] * d, panels, is_dense=table is None)
    indices = np.empty((0, 0), np.int32) if table is None else as_array(table.int())
    _multiply_kernel[items, grain](
        out, words, packed(pack, weight, in_pairs, mirrored), edges, indices, indices.view(np.float32),
        np.array([0, rows]) if ptr is None else ptr, or_empty(bias, 1, torch.float32),
        or_empty(residual, 2, out.dtype), relu, tile, strays := np.zeros(1, bool),
    )  # fmt: skip
    if strays[0]:
        raise InputError(f"the table names a row past the {len(x)} that the features have")


def _plan(rows: int, weights: int, panels: int, is_dense: bool) -> tuple[int, int, int]:
    """The rows of a tile, the number of items, and the items in a task. No result depends on them."""
    threads, tile = torch.get_num_threads(), _SMALL_TILE if is_dense and weights <= _SMALL_WEIGHTS else _TILE
    tiles = cdiv(rows, tile)
    if is_dense and rows * weights < _LEAST_WORK:
        return tile, tiles * panels, max(1, tiles * panels)
    if tiles >= _ENOUGH_TILES * threads:
        return tile, tiles * panels, panels * min(_LONGEST_RUN // tile, tiles // (_ENOUGH_TILES * threads))
    step = threads // gcd(threads, panels)  # tiles whose panels the threads share out evenly
    tile = max(_SMALL_TILE, cdiv(rows, max(1, cdiv(tiles, step) * step)))
    return tile, cdiv(rows, tile) * panels, 1


@helper
def _transpose_table(columns, table_bits, first, rows, first_offset):
    """`LANES` offsets of a tile's rows, as square blocks that hold one offset in each vector."""
    for top in range(0, rows, LANES):
        block = at(columns, top * LANES)
        for n in range(LANES):  # the bits of -1.0 are a negative integer too
            store(block, 0, n * LANES, load(table_bits, first + top + n, first_offset) if top + n < rows else splat(-1))
        transpose(block)


@Kernel
def _multiply_kernel(task, out, x, weights, edges, table, table_bits, ptr, bias, residual, has_relu, tile, strays):
    """An item is one panel of one tile. For each offset it lists the tile's pairs, and multiplies only those."""
    words, panels, sums = x.shape[1], len(edges) - 1, on_stack(_SUMS, np.float32)
    offsets, steps = table.shape[1] if len(table) else len(ptr) - 1, max(1, (words + _DEPTH - 1) // _DEPTH)
    sources, targets, ahead = on_stack(_PAIRS, np.int64), on_stack(_PAIRS, np.int64), on_stack(AHEAD, np.int64)
    columns = on_stack(_COLUMNS, np.float32)
    for item in range(task.start, task.stop):
        first, panel = item // panels * tile, item % panels
        rows, left = min(tile, len(out) - first), edges[panel]
        width, entries, highest, lines = edges[panel + 1] - left, at(table, first * offsets), -1, 0
        for entry in range(rows * offsets if len(table) else 0):
            highest = max(highest, entries[entry])
        if highest >= len(x):
            strays[0] = True
            return
        # This panel's share of the next tile's rows. Sorted sites go on to read those that follow the highest so far.
        low, high = panel * tile // panels, (panel + 1) * tile // panels
        unread, pace = highest + 1 if len(table) else first + tile, len(x) / len(out)
        lines = want(
            ahead, lines, x, (unread + int(low * pace)) * words, min(len(x), unread + int(high * pace)) * words
        )
        low, high = first + tile + low, first + tile + high
        lines = want(ahead, lines, out, low * out.shape[1], high * out.shape[1])
        lines = want(ahead, lines, residual, low * residual.shape[1], high * residual.shape[1])
        lines_per_turn = lines // (steps * offsets if len(table) else steps) + 1
        for column in range(0, width, LANES):
            start_value = load(bias, 0, left + column)
            for row in range(rows):
                store(sums, 0, row * width + column, start_value)

        for k in range(offsets):
            count = 0
            if len(table):
                if k % LANES == 0:
                    _transpose_table(columns, table_bits, first, rows, k)
                for top in range(0, rows, LANES):
                    inputs = at(columns, (top + k % LANES) * LANES)
                    count = append_pairs(sources, targets, count, inputs, words, top * width, width)
            else:
                for row in range(max(first, ptr[k]), min(first + rows, ptr[k + 1])):
                    sources[count], targets[count] = row * words, (row - first) * width
                    count += 1
            for step in range(steps if count else 0):
                start, stop = step * words // steps, (step + 1) * words // steps
                turn = k * steps + step if len(table) else step
                factors = at(weights, left * offsets * words + (k * words + start) * width)
                add_products(
                    sums, targets, at(x, start), sources, count, 1, factors, width, stop - start, width // LANES,
                    ahead, turn * lines_per_turn, min(lines, (turn + 1) * lines_per_turn),
                )  # fmt: skip

        for row in range(rows):
            for column in range(0, width, LANES):
                value = load(sums, 0, row * width + column)
                if len(residual):
                    value += load(residual, first + row, left + column)
                store(out, first + row, left + column, relu(value) if has_relu else value)
