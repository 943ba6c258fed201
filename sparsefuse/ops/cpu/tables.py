"""The forms of a neighbour table."""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel
from sparsefuse.ops.cpu.simd import at
from sparsefuse.ops.dispatch import cdiv

_ROWS = 256  # of a table, which stay in L1 while each offset takes its turn


def list_pairs(out: tuple[Tensor, Tensor], table: Tensor) -> None:
    (pairs, starts), tiles = out, cdiv(len(table), _ROWS)
    counts = np.zeros((tiles + 1, table.shape[1]), np.int64)
    _count_kernel[tiles, 4](counts, table)
    before = counts.cumsum(0)
    starts.numpy()[:] = np.r_[0, before[-1].cumsum()]
    _pairs_kernel[tiles, 4](pairs, before + starts.numpy()[:-1], table)


def reverse_table(out: Tensor, table: Tensor, _inputs: int) -> None:
    _reverse_kernel[len(table), 16 * _ROWS](out.fill_(-1), table)


@Kernel
def _count_kernel(task, counts, table):
    """Row `tile + 1` of `counts` gets that tile's entries at each offset."""
    for row in range(task.start * _ROWS, min(len(table), task.stop * _ROWS)):
        own, entries = at(counts, (row // _ROWS + 1) * table.shape[1]), at(table, row * table.shape[1])
        for k in range(table.shape[1]):
            own[k] += entries[k] >= 0


@Kernel
def _pairs_kernel(task, pairs, places, table):
    """Each entry is written, and only a real one is kept, which needs no branch."""
    sources, targets, entries, offsets = at(pairs, 0), at(pairs, pairs.shape[1]), at(table, 0), table.shape[1]
    for tile in range(task.start, task.stop):
        for k in range(offsets):
            place, end, row = places[tile, k], places[tile + 1, k], tile * _ROWS
            while place < end:
                source = entries[row * offsets + k]
                sources[place], targets[place] = source, row
                place += source >= 0
                row += 1


@Kernel
def _reverse_kernel(task, out, table):
    for row in range(task.start, task.stop):
        for k in range(table.shape[1]):
            if table[row, k] >= 0:
                out[table[row, k], k] = row
