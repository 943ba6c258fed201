"""Converts a neighbour table (kernel map) to lists of (input, output) pairs, or to its transpose."""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel
from sparsefuse.ops.cpu.simd import at
from sparsefuse.ops.dispatch import cdiv

_BLOCK_ROWS = 256  # table rows in a tile, which stay in L1 while the kernel loops over the offsets


def list_pairs(out: tuple[Tensor, Tensor], table: Tensor) -> None:
    pairs, starts = out
    tiles = cdiv(len(table), _BLOCK_ROWS)
    counts = np.zeros((tiles + 1, table.shape[1]), np.int64)
    _count_kernel[tiles, 4](counts, table)
    pairs_before_tile = counts.cumsum(0)
    starts.numpy()[:] = np.r_[0, pairs_before_tile[-1].cumsum()]
    _pairs_kernel[tiles, 4](pairs, pairs_before_tile + starts.numpy()[:-1], table)


def reverse_table(out: Tensor, table: Tensor, _inputs: int) -> None:
    _reverse_kernel[len(table), 16 * _BLOCK_ROWS](out.fill_(-1), table)


@Kernel
def _count_kernel(task, counts, table):
    """Counts each tile's valid entries at each offset, into row `tile + 1` of `counts`."""
    for row in range(task.start * _BLOCK_ROWS, min(len(table), task.stop * _BLOCK_ROWS)):
        tile_counts = at(counts, (row // _BLOCK_ROWS + 1) * table.shape[1])
        entries = at(table, row * table.shape[1])
        for k in range(table.shape[1]):
            tile_counts[k] += entries[k] >= 0


@Kernel
def _pairs_kernel(task, pairs, tile_starts, table):
    """To avoid a branch, every entry is written, and the cursor advances only past the valid ones."""
    sources = at(pairs, 0)
    targets = at(pairs, pairs.shape[1])
    entries = at(table, 0)
    offsets = table.shape[1]
    for tile in range(task.start, task.stop):
        for k in range(offsets):
            cursor = tile_starts[tile, k]
            end = tile_starts[tile + 1, k]
            row = tile * _BLOCK_ROWS
            while cursor < end:
                source = entries[row * offsets + k]
                sources[cursor], targets[cursor] = source, row
                cursor += source >= 0
                row += 1


@Kernel
def _reverse_kernel(task, out, table):
    for row in range(task.start, task.stop):
        for k in range(table.shape[1]):
            if table[row, k] >= 0:
                out[table[row, k], k] = row
