"""The GEMM microkernel, in vector IR: the inner loop of every matrix product, with its accumulators in registers.

The output's columns are split into panels that are a few vectors wide. The reduction axis is counted in 32-bit words: a
word is one float32 value, or two bfloat16 values on a processor with a bfloat16 dot product.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from operator import itemgetter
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
    INTS,
    LANES,
    REGISTERS,
    broadcast,
    call_intrinsic,
    int_min,
    multiply_add,
)
from sparsefuse.ops.dispatch import cdiv

# The rows of a register block, by its width in vectors. They are chosen so that the accumulators, the shorter of the
# two operands and one vector of the other fill the registers.
_BLOCK_M_BY_VECTORS = {1: 8, 2: 8, 3: 8, 4: 6, 5: 5} if REGISTERS == 32 else {1: 8, 2: 6, 3: 4, 4: 3}
MAX_PANEL_VECTORS = max(_BLOCK_M_BY_VECTORS)
MAX_PREFETCH_LINES = 4096  # the capacity of a prefetch list, in cache lines
_CACHE_LINE_BYTES = 64


def uses_bf16_dot(x: Tensor) -> bool:
    """Whether `x` is multiplied with the bfloat16 dot product, so that each word holds two values."""
    return HAS_BFLOAT16_DOT and x.dtype == torch.bfloat16


@cache
def panel_edges(columns: int) -> np.ndarray:
    """Splits columns into as few and as even panels as possible. Returns where each starts and where the last ends."""
    vectors = cdiv(columns, LANES)
    panels = cdiv(vectors, MAX_PANEL_VECTORS)
    return np.arange(panels + 1) * vectors // max(1, panels) * LANES


@helper
def queue_prefetch(prefetch_list, num_lines, x, start, stop):
    """Appends the addresses of the cache lines of `x.flat[start:stop]` to a prefetch list for `add_products`.

    The list holds `num_lines` addresses so far. Returns its new length; lines that do not fit are dropped.
    """
    needed = ((stop - start) * x.itemsize + _CACHE_LINE_BYTES - 1) // _CACHE_LINE_BYTES
    count = min(MAX_PREFETCH_LINES - num_lines, needed)
    for line in range(count):
        prefetch_list[num_lines + line] = np.intp(x.ctypes.data) + start * x.itemsize + line * _CACHE_LINE_BYTES
    return num_lines + max(0, count)


@intrinsic
def append_pairs(typing, a_rows, out_rows, count, entries, a_stride, first_out_row, out_stride):
    """Appends the (input, output) pairs among `LANES` entries of a table column to the row lists of `add_products`.

    An entry is an int32 input row, or negative if there is none. The lists hold `count` offsets so far, and each needs
    space for `LANES` more. Returns their new length.
    """

    def generate(context, builder, signature, values):
        a_rows, out_rows, count, entries, a_stride, first_out_row, out_stride = values
        inputs = builder.load(builder.bitcast(entries, INTS.as_pointer()))
        is_present = builder.icmp_signed(">=", inputs, INTS(None))
        lanes = INTS(list(range(LANES)))

        def append(count: ir.Value, a_row: ir.Value, lane: ir.Value, expand: Callable[[ir.Value], ir.Value]) -> None:
            index_type = expand(count).type
            out_offset = builder.mul(builder.zext(lane, index_type), expand(out_stride))
            out_row = builder.add(expand(first_out_row), out_offset)
            a_offset = builder.mul(builder.zext(a_row, index_type), expand(a_stride))
            for rows, value in ((a_rows, a_offset), (out_rows, out_row)):
                builder.store(value, builder.bitcast(builder.gep(rows, [count]), index_type.as_pointer()), align=8)

        if LANES == 16:  # AVX-512 moves the present lanes to the front in one instruction
            a_row, lane = (
                call_intrinsic(builder, "llvm.x86.avx512.mask.compress.v16i32", INTS, vector, vector, is_present)
                for vector in (inputs, lanes)
            )
            append(count, a_row, lane, partial(broadcast, builder))
            return builder.add(count, builder.ctpop(builder.zext(builder.bitcast(is_present, ir.IntType(LANES)), I64)))
        # To avoid a branch, an absent entry is written too, and the next entry overwrites it.
        for lane in map(I32, range(LANES)):
            append(count, builder.extract_element(inputs, lane), lane, lambda value: value)
            count = builder.add(count, builder.zext(builder.extract_element(is_present, lane), I64))
        return count

    return types.intp(a_rows, out_rows, types.intp, entries, *[types.intp] * 3), generate


@intrinsic
def add_products(
    typing, out, out_rows, a, a_rows, rows, a_stride, b, b_stride, depth, vectors, prefetch_list, first_line, end_line
):
    """`out[out_rows[r]:] += Σ_i a[a_rows[r] + i·a_stride]·b[i·b_stride:]`, for `r < rows` and `i < depth`.

    The slices are `vectors·LANES` wide, and no two rows of `out` may be the same. A stride may also be a pointer to a
    list of offsets, and `stride[i]` then stands for `i·stride`. If `a` points to int32, each word of `a` and `b` holds
    two bfloat16 values that are consecutive along `i`. The addresses in `prefetch_list[first_line:end_line]` are
    prefetched between register blocks, so that loads overlap the arithmetic.
    """

    def generate(context, builder, signature, values):
        *operands, vectors, prefetch_list, first_line, end_line = values
        prefetch_list = builder.gep(prefetch_list, [first_line])
        num_lines = builder.sub(end_line, first_line)
        rows = operands[4]
        done = builder.append_basic_block()
        lines_per_row = builder.sdiv(
            builder.add(num_lines, rows), call_intrinsic(builder, "llvm.smax.i64", I64, rows, I64(1))
        )
        switch = builder.switch(vectors, done)
        for block_vectors, block_m in _BLOCK_M_BY_VECTORS.items():
            switch.add_case(I64(block_vectors), case := builder.append_basic_block())
            builder.position_at_end(case)
            with cgutils.for_range_slice(builder, I64(0), rows, I64(block_m)) as (first, _):
                start, stop = (builder.mul(builder.add(first, I64(row)), lines_per_row) for row in (0, block_m))
                _prefetch(builder, prefetch_list, start, int_min(builder, stop, num_lines))
                _register_block(builder, first, block_m, block_vectors, *operands)
            builder.branch(done)
        builder.position_at_end(done)

    size = types.intp
    a_stride, b_stride = (kind if isinstance(kind, types.CPointer) else size for kind in (a_stride, b_stride))
    operands = out, out_rows, a, a_rows, size, a_stride, b, b_stride, size
    return types.void(*operands, size, prefetch_list, size, size), generate


def _prefetch(builder: ir.IRBuilder, addresses: ir.Value, start: ir.Value, stop: ir.Value) -> None:
    with cgutils.for_range_slice(builder, start, stop, I64(1)) as (line, _):
        address = builder.inttoptr(builder.load(builder.gep(addresses, [line])), cgutils.voidptr_t)
        # The three constants ask for a read, into L2, of data and not instructions.
        call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def _register_block(builder: ir.IRBuilder, first: ir.Value, block_m: int, block_vectors: int, *values: Any) -> None:
    """Emits the product for `block_m` rows from row `first`, with `block_vectors` accumulators for each row.

    A last block that is not full repeats its last row. That is safe because all outputs are read before any is written.
    """
    out, out_rows, a, a_rows, rows, a_stride, b, b_stride, depth = values

    def row_starts(base: ir.Value, offsets: ir.Value) -> list[ir.Value]:
        last = builder.sub(rows, I64(1))
        indices = [int_min(builder, builder.add(first, I64(row)), last) for row in range(block_m)]
        return [builder.gep(base, [builder.load(builder.gep(offsets, [index]))]) for index in indices]

    def vectors_at(start: ir.Value) -> list[ir.Value]:
        return [
            builder.bitcast(builder.gep(start, [I64(n * LANES)]), FLOATS.as_pointer()) for n in range(block_vectors)
        ]

    def offset(stride: ir.Value, index: ir.Value) -> ir.Value:
        return builder.mul(index, stride) if stride.type == I64 else builder.load(builder.gep(stride, [index]))

    a_starts = row_starts(a, a_rows)
    accs = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(block_vectors)] for _ in range(block_m)]
    with cgutils.for_range(builder, depth) as loop:
        b_pointers = vectors_at(builder.gep(b, [offset(b_stride, loop.index)]))
        a_offset = offset(a_stride, loop.index)
        # Each operand is loaded where it is first used, and the inner loop runs over those that stay in registers.
        load_a = cache(lambda row: broadcast(builder, builder.load(builder.gep(a_starts[row], [a_offset]))))
        load_b = cache(lambda column: builder.load(b_pointers[column], align=4))
        cells = product(range(block_m), range(block_vectors))
        for row, column in sorted(cells, key=itemgetter(int(block_m < block_vectors))):
            acc = accs[row][column]
            builder.store(_accumulate(builder, load_a(row), load_b(column), builder.load(acc)), acc)

    results = [
        (builder.fadd(builder.load(pointer, align=4), builder.load(acc)), pointer)
        for start, acc_row in zip(row_starts(out, out_rows), accs, strict=True)
        for pointer, acc in zip(vectors_at(start), acc_row, strict=True)
    ]
    for result, pointer in results:
        builder.store(result, pointer, align=4)


def _accumulate(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, acc: ir.Value) -> ir.Value:
    if a.type == FLOATS:
        return multiply_add(builder, a, b, acc)
    return call_intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, acc, a, builder.bitcast(b, INTS))
