"""The inner loop of every matrix product: a block of sums that stays in registers, as vector IR.

A product's columns are cut into panels of a few vectors. A word is a float32 value, or two bfloat16 ones where the
processor multiplies those.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from sparsefuse.ops.cpu.runtime import helper
from sparsefuse.ops.cpu.simd import (
    FLOATS,
    HAS_BFLOAT16_DOT,
    I32,
    I64,
    LANES,
    REGISTERS,
    WORDS,
    broadcast,
    call,
    multiply_add,
    smaller,
)
from sparsefuse.ops.dispatch import cdiv

# The rows of a block, by how many vectors wide it is. Its sums, one row of `b` and one value of `a` fill the registers.
_BLOCK_ROWS = {1: 8, 2: 8, 3: 8, 4: 6, 5: 5} if REGISTERS == 32 else {1: 8, 2: 6, 3: 4}
PANEL_VECTORS = max(_BLOCK_ROWS)
AHEAD = 4096  # cache lines that are fetched ahead, at most
_LINE = 64  # bytes


def is_paired(x: Tensor) -> bool:
    """Whether its words hold two values."""
    return HAS_BFLOAT16_DOT and x.dtype == torch.bfloat16


@cache
def panel_edges(columns: int) -> np.ndarray:
    """The first column of each panel, and the end of the last. They are as few and as even as can be."""
    vectors = cdiv(columns, LANES)
    panels = cdiv(vectors, PANEL_VECTORS)
    return np.arange(panels + 1) * vectors // max(1, panels) * LANES


@helper
def want(ahead, lines, x, start, stop):
    """Adds the cache lines of `x.flat[start:stop]` to the `lines` addresses in `ahead`, and returns their new count."""
    count = min(AHEAD - lines, ((stop - start) * x.itemsize + _LINE - 1) // _LINE)
    for line in range(count):
        ahead[lines + line] = np.intp(x.ctypes.data) + start * x.itemsize + line * _LINE
    return lines + max(0, count)


@intrinsic
def append_pairs(typing, a_rows, out_rows, count, entries, a_step, first_out_row, out_step):
    """Extends the lists that `add_products` takes by `LANES` entries of one table column, and returns their new length.

    An entry is an int32 input row, or negative for none. Each list needs room for `LANES` values past its end.
    """

    def generate(context, builder, signature, values):
        a_rows, out_rows, count, entries, a_step, first_out_row, out_step = values
        inputs = builder.load(builder.bitcast(entries, WORDS.as_pointer()))
        is_present, lanes = builder.icmp_signed(">=", inputs, WORDS(None)), WORDS(list(range(LANES)))

        def append(count: ir.Value, a_row: ir.Value, lane: ir.Value, like: Callable[[ir.Value], ir.Value]) -> None:
            wide = like(count).type
            out_row = builder.add(like(first_out_row), builder.mul(builder.zext(lane, wide), like(out_step)))
            for rows, value in ((a_rows, builder.mul(builder.zext(a_row, wide), like(a_step))), (out_rows, out_row)):
                builder.store(value, builder.bitcast(builder.gep(rows, [count]), wide.as_pointer()), align=8)

        if LANES == 16:  # AVX-512 moves the present lanes to the front in one instruction
            a_row, lane = (
                call(builder, "llvm.x86.avx512.mask.compress.v16i32", WORDS, vector, vector, is_present)
                for vector in (inputs, lanes)
            )
            append(count, a_row, lane, partial(broadcast, builder))
            return builder.add(count, builder.ctpop(builder.zext(builder.bitcast(is_present, ir.IntType(LANES)), I64)))
        for lane in map(I32, range(LANES)):  # an absent entry is written too, and overwritten, which needs no branch
            append(count, builder.extract_element(inputs, lane), lane, lambda value: value)
            count = builder.add(count, builder.zext(builder.extract_element(is_present, lane), I64))
        return count

    return types.intp(a_rows, out_rows, types.intp, entries, *[types.intp] * 3), generate


@intrinsic
def add_products(
    typing, out, out_rows, a, a_rows, rows, a_step, b, b_step, depth, vectors, ahead, first_line, end_line
):
    """`out[out_rows[r]:] += Σ_i a[a_rows[r] + i·a_step]·b[i·b_step:]`, for `r < rows` and `i < depth`.

    The slices are `vectors·LANES` wide, and no two rows of `out` may be the same. If `a` points to int32, each of
    its words and of `b`'s holds two bfloat16 values that follow each other along `i`. Between its blocks it
    prefetches the addresses `ahead[first_line:end_line]`, so that memory works while it multiplies.
    """

    def generate(context, builder, signature, values):
        *operands, vectors, ahead, first_line, end_line = values
        ahead, lines = builder.gep(ahead, [first_line]), builder.sub(end_line, first_line)
        rows, done = operands[4], builder.append_basic_block()
        lines_per_row = builder.sdiv(builder.add(lines, rows), call(builder, "llvm.smax.i64", I64, rows, I64(1)))
        switch = builder.switch(vectors, done)
        for width, height in _BLOCK_ROWS.items():
            switch.add_case(I64(width), case := builder.append_basic_block())
            builder.position_at_end(case)
            with cgutils.for_range_slice(builder, I64(0), rows, I64(height)) as (first, _):
                start, stop = (builder.mul(builder.add(first, I64(row)), lines_per_row) for row in (0, height))
                _prefetch(builder, ahead, start, smaller(builder, stop, lines))
                _block(builder, first, height, width, *operands)
            builder.branch(done)
        builder.position_at_end(done)

    size = types.intp
    return types.void(out, out_rows, a, a_rows, size, size, b, size, size, size, ahead, size, size), generate


def _prefetch(builder: ir.IRBuilder, addresses: ir.Value, start: ir.Value, stop: ir.Value) -> None:
    with cgutils.for_range_slice(builder, start, stop, I64(1)) as (line, _):
        place = builder.inttoptr(builder.load(builder.gep(addresses, [line])), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(2), I32(1))  # to read data, into L2


def _block(builder: ir.IRBuilder, first: ir.Value, height: int, width: int, *values: Any) -> None:
    """A last block that is not full repeats its last row. All sums are read before any is written, so that is safe."""
    out, out_rows, a, a_rows, rows, a_step, b, b_step, depth = values

    def row_starts(base: ir.Value, offsets: ir.Value) -> list[ir.Value]:
        last = builder.sub(rows, I64(1))
        numbers = [smaller(builder, builder.add(first, I64(row)), last) for row in range(height)]
        return [builder.gep(base, [builder.load(builder.gep(offsets, [number]))]) for number in numbers]

    def vectors_at(start: ir.Value) -> list[ir.Value]:
        return [builder.bitcast(builder.gep(start, [I64(n * LANES)]), FLOATS.as_pointer()) for n in range(width)]

    sources = row_starts(a, a_rows)
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(width)] for _ in range(height)]
    with cgutils.for_range(builder, depth) as loop:
        factors = [
            builder.load(place, align=4) for place in vectors_at(builder.gep(b, [builder.mul(loop.index, b_step)]))
        ]
        along = builder.mul(loop.index, a_step)
        for source, line in zip(sources, sums, strict=True):
            value = broadcast(builder, builder.load(builder.gep(source, [along])))
            for factor, total in zip(factors, line, strict=True):
                builder.store(_product_added(builder, value, factor, builder.load(total)), total)

    results = [
        (builder.fadd(builder.load(place, align=4), builder.load(total)), place)
        for start, line in zip(row_starts(out, out_rows), sums, strict=True)
        for place, total in zip(vectors_at(start), line, strict=True)
    ]
    for result, place in results:
        builder.store(result, place, align=4)


def _product_added(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    if a.type == FLOATS:
        return multiply_add(builder, a, b, total)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, builder.bitcast(b, WORDS))
