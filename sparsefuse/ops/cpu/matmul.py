"""The tiled GEMM that convolutions and linear layers share: rows of features times a stack of weight matrices."""

from math import gcd

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.microkernel import (
    MAX_PANEL_VECTORS,
    MAX_PREFETCH_LINES,
    add_products,
    append_pairs,
    panel_edges,
    queue_prefetch,
    uses_bf16_dot,
)
from sparsefuse.ops.cpu.runtime import Kernel, as_array, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, at, load, on_stack, relu, splat, store, transpose
from sparsefuse.ops.cpu.weights import pack
from sparsefuse.ops.dispatch import cdiv
from sparsefuse.ops.packing import packed

_BLOCK_M = 256  # output rows in a tile, whose accumulators stay in cache
_SMALL_BLOCK_M = 48  # the same for a dense product with a small weight, so that they stay in L1
_SMALL_WEIGHT_WORDS = 1 << 14  # the largest weight that counts as small
_MIN_PARALLEL_WORK = 1 << 18  # a dense product with fewer multiplications is not worth waking a thread for
_ACC_SIZE = _BLOCK_M * MAX_PANEL_VECTORS * LANES
_PAIR_LIST_SIZE = _BLOCK_M + LANES
_TRANSPOSED_TABLE_SIZE = _BLOCK_M * LANES
_BLOCK_K = 96  # words along the reduction axis, so that a block of a weight panel stays in L1
_MAX_TASK_ROWS = 2048
_MIN_TILES_PER_THREAD = 8  # with fewer, each panel of a tile becomes a separate task
_NO_TABLE = np.empty((0, 0), np.int32)


def multiply(
    out: Tensor, x: Tensor, weight: Tensor, *, table: Tensor | None = None, ptr: Tensor | None = None,
    mirrored: bool = False, bias: Tensor | None = None, residual: Tensor | None = None, relu: bool = False,
) -> None:  # fmt: skip
    """`out[v] = Σ_k weight[k]·x[table[v, k]]`, then bias, residual and ReLU: [V_in, C], [K, D, C] -> [V_out, D].

    Without a table, `weight[k]` multiplies the rows from `ptr[k]` to `ptr[k + 1]`, by default all of them. `mirrored`
    reverses the order of the K weight matrices.
    """
    offsets, d, c = weight.shape
    rows = out.shape[0]
    if x.shape[1:] != (c,):
        raise InputError(f"features of shape {list(x.shape)} do not fit a weight with {c} inputs")
    for term, shape in ((bias, (d,)), (residual, (rows, d)), (table, (rows, offsets))):
        if term is not None and term.shape != shape:
            raise InputError(f"a bias, a residual or a table has the shape {list(term.shape)}, not {list(shape)}")
    if bf16_pairs := uses_bf16_dot(x):
        words = as_array(torch.nn.functional.pad(x, (0, 1)) if c % 2 else x).view(np.int32)
    else:
        words = as_array(x.float())
    edges = panel_edges(d)
    panels = len(edges) - 1
    block_m, items, grain = _choose_tiling(rows, words.shape[1] * d, panels, is_dense=table is None)
    indices = _NO_TABLE if table is None else as_array(table.int())
    out_of_range = np.zeros(1, bool)
    _multiply_kernel[items, grain](
        out, words, packed(pack, weight, bf16_pairs, mirrored), edges, indices, indices.view(np.float32),
        np.array([0, rows]) if ptr is None else ptr, or_empty(bias, 1, torch.float32),
        or_empty(residual, 2, out.dtype), relu, block_m, out_of_range,
    )  # fmt: skip
    if out_of_range[0]:
        raise InputError(f"the table names a row past the {len(x)} that the features have")


def _choose_tiling(rows: int, weight_words: int, panels: int, is_dense: bool) -> tuple[int, int, int]:
    """Returns the rows in a tile, and the launch's size and grain. No result depends on these choices."""
    threads = torch.get_num_threads()
    block_m = _SMALL_BLOCK_M if is_dense and weight_words <= _SMALL_WEIGHT_WORDS else _BLOCK_M
    tiles = cdiv(rows, block_m)
    if is_dense and rows * weight_words < _MIN_PARALLEL_WORK:
        return block_m, tiles * panels, max(1, tiles * panels)
    if tiles >= _MIN_TILES_PER_THREAD * threads:
        tiles_per_task = min(_MAX_TASK_ROWS // block_m, tiles // (_MIN_TILES_PER_THREAD * threads))
        return block_m, tiles * panels, panels * tiles_per_task
    tile_multiple = threads // gcd(threads, panels)  # the fewest tiles whose panels divide evenly among the threads
    block_m = max(_SMALL_BLOCK_M, cdiv(rows, max(1, cdiv(tiles, tile_multiple) * tile_multiple)))
    return block_m, cdiv(rows, block_m) * panels, 1


@helper
def _transpose_table(transposed_table, table_bits, first_row, rows, first_offset):
    """Transposes `LANES` columns of a tile's table in square blocks, so that each vector holds one kernel offset.

    `table_bits` is the int32 table viewed as float32, the type that vectors hold. Rows past the tile are filled with
    -1.0, whose bits are also a negative integer and so mean "no neighbour".
    """
    for top in range(0, rows, LANES):
        block = at(transposed_table, top * LANES)
        for n in range(LANES):
            entries = load(table_bits, first_row + top + n, first_offset) if top + n < rows else splat(-1)
            store(block, 0, n * LANES, entries)
        transpose(block)


@Kernel
def _multiply_kernel(
    task, out, x, weights, edges, table, table_bits, ptr, bias, residual, has_relu, block_m, out_of_range
):
    """Computes output tiles. An item of the launch is one column panel of one tile of rows.

    For each kernel offset it lists the tile's (input, output) pairs and multiplies only those. It sets `out_of_range`
    and stops if the table names a row that `x` does not have.
    """
    words = x.shape[1]
    panels = len(edges) - 1
    acc = on_stack(_ACC_SIZE, np.float32)
    offsets = table.shape[1] if len(table) else len(ptr) - 1
    k_blocks = max(1, (words + _BLOCK_K - 1) // _BLOCK_K)
    x_rows = on_stack(_PAIR_LIST_SIZE, np.int64)
    acc_rows = on_stack(_PAIR_LIST_SIZE, np.int64)
    prefetch_list = on_stack(MAX_PREFETCH_LINES, np.int64)
    transposed_table = on_stack(_TRANSPOSED_TABLE_SIZE, np.float32)
    for item in range(task.start, task.stop):
        first_row = item // panels * block_m
        panel = item % panels
        rows = min(block_m, len(out) - first_row)
        first_column = edges[panel]
        width = edges[panel + 1] - first_column
        entries = at(table, first_row * offsets)
        max_input = -1
        num_lines = 0
        for entry in range(rows * offsets if len(table) else 0):
            max_input = max(max_input, entries[entry])
        if max_input >= len(x):
            out_of_range[0] = True
            return

        # Each panel prefetches its share of the next tile's rows. With sorted sites, the next tile reads the input
        # rows that follow the highest one read so far.
        low, high = panel * block_m // panels, (panel + 1) * block_m // panels
        next_input = max_input + 1 if len(table) else first_row + block_m
        inputs_per_output = len(x) / len(out)
        x_start = (next_input + int(low * inputs_per_output)) * words
        x_stop = min(len(x), next_input + int(high * inputs_per_output)) * words
        num_lines = queue_prefetch(prefetch_list, num_lines, x, x_start, x_stop)
        low, high = first_row + block_m + low, first_row + block_m + high
        num_lines = queue_prefetch(prefetch_list, num_lines, out, low * out.shape[1], high * out.shape[1])
        num_lines = queue_prefetch(
            prefetch_list, num_lines, residual, low * residual.shape[1], high * residual.shape[1]
        )
        lines_per_call = num_lines // (k_blocks * offsets if len(table) else k_blocks) + 1

        for column in range(0, width, LANES):
            bias_vector = load(bias, 0, first_column + column)
            for row in range(rows):
                store(acc, 0, row * width + column, bias_vector)

        for offset in range(offsets):
            num_pairs = 0
            if len(table):
                if offset % LANES == 0:
                    _transpose_table(transposed_table, table_bits, first_row, rows, offset)
                for top in range(0, rows, LANES):
                    inputs = at(transposed_table, (top + offset % LANES) * LANES)
                    num_pairs = append_pairs(x_rows, acc_rows, num_pairs, inputs, words, top * width, width)
            else:
                for row in range(max(first_row, ptr[offset]), min(first_row + rows, ptr[offset + 1])):
                    x_rows[num_pairs], acc_rows[num_pairs] = row * words, (row - first_row) * width
                    num_pairs += 1
            for k_block in range(k_blocks if num_pairs else 0):
                start, stop = k_block * words // k_blocks, (k_block + 1) * words // k_blocks
                call_index = offset * k_blocks + k_block if len(table) else k_block
                weight_block = at(weights, first_column * offsets * words + (offset * words + start) * width)
                add_products(
                    acc, acc_rows, at(x, start), x_rows, num_pairs, 1,
                    weight_block, width, stop - start, width // LANES,
                    prefetch_list, call_index * lines_per_call, min(num_lines, (call_index + 1) * lines_per_call),
                )  # fmt: skip

        for row in range(rows):
            for column in range(0, width, LANES):
                value = load(acc, 0, row * width + column)
                if len(residual):
                    value += load(residual, first_row + row, first_column + column)
                store(out, first_row + row, first_column + column, relu(value) if has_relu else value)
