"""Newton-Schulz rounds. A task takes one matrix through all of them, in cache."""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.microkernel import small_product
from sparsefuse.ops.cpu.runtime import Kernel, scratch
from sparsefuse.ops.cpu.simd import LANES, at, fma, load, store, whole_vectors
from sparsefuse.ops.polar import QUINTIC, ROUNDS


def orthogonalizer(out: Tensor, gram: Tensor) -> None:
    size = gram.shape[1]
    width = whole_vectors(size) | LANES
    _rounds_kernel[len(gram), 1](
        out, gram, scratch(4, size, width), np.arange(size) * width, np.float32(QUINTIC), ROUNDS
    )


@Kernel
def _rounds_kernel(task, out, given, room, rows, quintic, rounds):
    gram, factor, total, spare = room[task.thread, 0], room[task.thread, 1], room[task.thread, 2], room[task.thread, 3]
    size, step = len(gram), np.intp(1)
    for row in range(size):
        for column in range(0, size, LANES):
            store(gram, row, column, load(given[task.number], row, column))
    for number in range(rounds):
        small_product(factor, rows, at(gram, 0), rows, step, gram, size)
        for row in range(size):
            for column in range(0, size, LANES):
                store(
                    factor,
                    row,
                    column,
                    fma(load(factor, row, column), quintic[2], load(gram, row, column) * quintic[1]),
                )
            factor[row, row] += quintic[0]
        if number + 1 < rounds:
            small_product(spare, rows, at(factor, 0), rows, step, gram, size)
            small_product(gram, rows, at(spare, 0), rows, step, factor, size)
        if number:
            small_product(spare, rows, at(factor, 0), rows, step, total, size)
            total, spare = spare, total
        else:
            total, factor = factor, total
    for row in range(size):
        for column in range(0, size, LANES):
            store(out[task.number], row, column, load(total, row, column))
