"""SIMD for kernels: a vector type of `LANES` float32 values, as wide as the processor's registers.

Vectors support `+ - * /` and `< > ==`, with each other or with a scalar. `load` and `store` convert bfloat16, which
arrives as uint16, and stop at the end of a row, so one kernel serves any width and both types.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from sparsefuse.ops.dispatch import cdiv

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 16 if "+avx512bw" in FEATURES else 8 if "+avx2" in FEATURES else 4
TRANSPOSE_SIZE = LANES * LANES  # elements in the square block that `transpose` works on
REGISTERS = 32 if LANES == 16 or "+neon" in FEATURES else 16
HAS_BFLOAT16_DOT = LANES == 16 and "+avx512bf16" in FEATURES

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, INTS, SHORTS = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), I32, ir.IntType(16)))
_MASK = ir.VectorType(ir.IntType(1), LANES)
_UPPER_16_BITS = -0x10000


class _Register(types.Type):
    """The Numba type of a value that lives in one SIMD register."""

    def __init__(self, name: str, llvm: ir.Type) -> None:
        super().__init__(name)
        self.llvm = llvm


@register_model(_Register)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Register) -> None:
        super().__init__(manager, kind, kind.llvm)


vector, mask = _Register("vector", FLOATS), _Register("mask", _MASK)


def call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Emits a call to the LLVM intrinsic `name`, whose return type is `result`."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def int_min(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return call_intrinsic(builder, "llvm.smin.i64", I64, a, b)


def broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, INTS(None))


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _broadcast_args(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> list[ir.Value]:
    """Returns the arguments as vectors, with each scalar broadcast to all lanes."""
    return [
        value if isinstance(kind, _Register) else broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _lanewise(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Wraps `emit(builder, *vectors)` as a Numba code generator that accepts scalars too."""

    def generate(context, builder, signature, values):
        return emit(builder, *_broadcast_args(context, builder, signature, values))

    return generate


def _overload(function: Callable[..., Any], result: _Register, emit: Callable[..., ir.Value]) -> None:
    """Registers a binary operator for two vectors, or for a vector and a scalar in either order."""
    type_callable(function)(lambda context: lambda a, b: result if vector in (a, b) else None)
    for kinds in ((_Register, _Register), (_Register, types.Number), (types.Number, _Register)):
        lower_builtin(function, *kinds)(_lanewise(emit))


for _name in ("add", "sub", "mul", "truediv"):
    for _function in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _overload(_function, vector, getattr(ir.IRBuilder, f"f{_name.removeprefix('true')}"))
_overload(operator.lt, mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_overload(operator.gt, mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_overload(operator.eq, mask, lambda builder, a, b: builder.fcmp_ordered("==", a, b))


@intrinsic
def splat(typing, value):
    """Broadcasts a scalar to all lanes."""
    return vector(value), _lanewise(lambda builder, value: value)


@intrinsic
def fma(typing, a, b, c):
    """Fused multiply-add: `a·b + c`."""
    return vector(a, b, c), _lanewise(multiply_add)


@intrinsic
def where(typing, condition, a, b):
    return vector(condition, a, b), _lanewise(ir.IRBuilder.select)


@intrinsic
def relu(typing, x):
    """`max(x, 0)` in each lane. A NaN stays NaN."""
    zero = FLOATS(None)
    return vector(x), _lanewise(lambda builder, x: builder.select(builder.fcmp_ordered("<", x, zero), zero, x))


@intrinsic
def maximum(typing, a, b):
    """The larger value in each lane, or NaN if either is NaN."""

    def emit(builder, a, b):
        return builder.select(builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("uno", a, a)), a, b)

    return vector(a, b), _lanewise(emit)


@intrinsic
def exp(typing, x):
    """`e^x` for `x <= 0`, computed as `2^integer_part · 2^fraction` with a Taylor series for the second factor."""

    def emit(builder, x):
        min_exponent = FLOATS(-126.0)
        exponent = builder.fmul(x, FLOATS(1 / math.log(2)))
        exponent = builder.select(builder.fcmp_ordered(">", exponent, min_exponent), exponent, min_exponent)
        integer_part = builder.fptosi(builder.fsub(exponent, FLOATS(0.5)), INTS)
        fraction = builder.fsub(exponent, builder.sitofp(integer_part, FLOATS))
        series = FLOATS(None)
        for power in range(6, -1, -1):
            series = multiply_add(builder, series, fraction, FLOATS(math.log(2) ** power / math.factorial(power)))
        # A float32 power of two is its exponent plus the bias of 127, shifted past the 23 bits of the mantissa.
        power_of_two = builder.bitcast(builder.shl(builder.add(integer_part, INTS(127)), INTS(23)), FLOATS)
        return builder.fmul(series, power_of_two)

    return vector(x), _lanewise(emit)


def _lane_reduction(combine: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Builds a horizontal reduction: each step combines one half of the remaining lanes with the other half."""

    def emit(builder, x):
        for step in (LANES >> level for level in range(1, LANES.bit_length())):
            x = combine(builder, x, builder.shuffle_vector(x, x, INTS([lane ^ step for lane in range(LANES)])))
        return builder.extract_element(x, I32(0))

    return _lanewise(emit)


@intrinsic
def lane_sum(typing, x):
    return types.float32(x), _lane_reduction(ir.IRBuilder.fadd)


@intrinsic
def lane_max(typing, x):
    return types.float32(x), _lane_reduction(
        lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


@intrinsic
def lane_bits(typing, condition):
    """Converts a comparison's result to an integer whose bit `n` is set if lane `n` is true (x86's movemask)."""
    return types.intp(condition), _lanewise(
        lambda builder, flags: builder.zext(builder.bitcast(flags, ir.IntType(LANES)), I64)
    )


@intrinsic
def lowest_bit(typing, bits):
    """The index of the lowest set bit (count trailing zeros). `bits` must not be zero."""
    return types.intp(types.intp), lambda context, builder, _, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def clear_lowest_bit(typing, bits):
    """`bits & (bits - 1)`. With `lowest_bit`, this lets a loop visit only the true lanes of a `lane_bits` mask."""

    def generate(context, builder, signature, values):
        return builder.and_(values[0], builder.sub(values[0], I64(1)))

    return types.intp(types.intp), generate


@intrinsic
def first_lanes(typing, count):
    """`(1 << count) - 1`: the `lane_bits` mask of the first `count` lanes, which drops those past the end of a row."""

    def generate(context, builder, signature, values):
        return builder.sub(builder.shl(I64(1), values[0]), I64(1))

    return types.intp(types.intp), generate


@intrinsic
def count_below(typing, values, limit):
    """Counts how many of the `LANES` int64 values at the pointer `values` are below `limit`."""

    def generate(context, builder, signature, args):
        lanes = builder.load(builder.bitcast(args[0], ir.VectorType(I64, LANES).as_pointer()), align=8)
        below = builder.bitcast(builder.icmp_signed("<", lanes, broadcast(builder, args[1])), ir.IntType(LANES))
        return builder.ctpop(builder.zext(below, I64))

    return types.intp(values, types.int64), generate


def _rounded_bits(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Returns int32 lanes whose upper 16 bits are `x` rounded to the nearest bfloat16, with ties to even.

    Adding 0x7FFF carries into the upper bits if the lower ones are past halfway, and adding one more to an odd value
    makes a tie carry too. The carry could turn a NaN into a number, so NaNs are replaced by the quiet NaN 0x7FC00000.
    """
    bits = builder.bitcast(x, INTS)
    is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    nearest = builder.add(bits, builder.add(is_odd, INTS(0x7FFF)))
    return builder.select(builder.fcmp_unordered("uno", x, x), INTS(0x7FC00000), nearest)


@intrinsic
def round_to_bf16(typing, x):
    """Rounds each lane so that its upper 16 bits hold the nearest bfloat16, ready for `pack_bf16_pair`."""
    return vector(x), _lanewise(lambda builder, x: builder.bitcast(_rounded_bits(builder, x), FLOATS))


@intrinsic
def pack_bf16_pair(typing, first, second):
    """Packs the upper 16 bits of `first` and `second` into each lane, as the bfloat16 dot product reads them."""

    def emit(builder, first, second):
        first, second = builder.bitcast(first, INTS), builder.bitcast(second, INTS)
        both = builder.or_(builder.lshr(first, INTS(16)), builder.and_(second, INTS(_UPPER_16_BITS)))
        return builder.bitcast(both, FLOATS)

    return vector(first, second), _lanewise(emit)


def _to_float32(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """Widens loaded lanes to float32. A bfloat16 is the upper 16 bits of the float32 with the same value."""
    if stored.type == FLOATS:
        return stored
    return builder.bitcast(builder.shl(builder.zext(stored, INTS), INTS(16)), FLOATS)


@intrinsic
def at(typing, x, offset):
    """Returns a pointer `offset` elements past the start of an array's memory, or past another pointer.

    Indexing a pointer skips Numba's test for a negative index, which matters in the tightest loops.
    """

    def generate(context, builder, signature, values):
        is_pointer = isinstance(x, types.CPointer)
        return builder.gep(
            values[0] if is_pointer else context.make_array(x)(context, builder, values[0]).data, values[1:]
        )

    return types.CPointer(x.dtype)(x, types.intp), generate


@intrinsic
def matrix_at(typing, start, rows, columns, row_step, column_step):
    """Views memory as a float32 matrix with strides in elements. `start` is an array or an integer address."""
    kind = types.Array(types.float32, 2, "A")

    def generate(context, builder, signature, values):
        array = context.make_array(kind)(context, builder)
        if isinstance(start, types.Array):
            data = context.make_array(start)(context, builder, values[0]).data
        else:
            data = builder.inttoptr(values[0], FLOATS.element.as_pointer())
        strides = [builder.mul(step, I64(4)) for step in values[3:]]
        context.populate_array(array, data=data, shape=values[1:3], strides=strides, itemsize=4, meminfo=None)
        return array._getvalue()

    return kind(start, *[types.intp] * 4), generate


@intrinsic(prefer_literal=True)
def on_stack(typing, size, dtype):
    """Returns a pointer to a stack buffer of `size` values that lasts as long as the task. `size` is a constant."""

    def generate(context, builder, signature, values):
        buffer = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), size.literal_value)
        buffer.align = 64
        return buffer

    return types.CPointer(dtype.dtype)(size, dtype), generate


def _load_or_store(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, stored: ir.Value | None) -> Any:
    """Emits a load at `[row, column]`, or a store if `stored` is given, of the lanes that lie inside the row.

    The row must be contiguous. A 1-D array or a pointer counts as row 0, and a pointer is never masked.
    """
    kind = signature.args[0]
    assert kind.dtype in (types.float32, types.uint16), kind
    row, column = (context.cast(builder, values[n], signature.args[n], types.intp) for n in (1, 2))
    if isinstance(kind, types.CPointer):
        start = values[0]
        remaining = I64(LANES)
    else:
        array = context.make_array(kind)(context, builder, values[0])
        width = builder.extract_value(array.shape, kind.ndim - 1)
        start = cgutils.pointer_add(builder, array.data, builder.mul(row, builder.extract_value(array.strides, 0)))
        remaining = builder.sub(width, column)
    vector_type, suffix = (FLOATS, f"v{LANES}f32.p0") if kind.dtype == types.float32 else (SHORTS, f"v{LANES}i16.p0")
    pointer = builder.bitcast(builder.gep(start, [column]), vector_type.as_pointer())
    result = cgutils.alloca_once_value(builder, vector_type(None))
    with builder.if_else(builder.icmp_signed(">=", remaining, I64(LANES)), likely=True) as (full, partial):
        with full:  # masked accesses would halve the streaming speed, even with AVX-512
            if stored is None:
                builder.store(builder.load(pointer, align=2), result)
            else:
                builder.store(stored, pointer, align=2)
        with partial:
            lane_ids = INTS(list(range(LANES)))
            in_bounds = builder.icmp_signed("<", lane_ids, broadcast(builder, builder.trunc(remaining, I32)))
            if stored is None:
                zeros = vector_type(None)
                loaded = call_intrinsic(
                    builder, f"llvm.masked.load.{suffix}", vector_type, pointer, I32(2), in_bounds, zeros
                )
                builder.store(loaded, result)
            else:
                call_intrinsic(
                    builder, f"llvm.masked.store.{suffix}", ir.VoidType(), stored, pointer, I32(2), in_bounds
                )
    return builder.load(result)


@intrinsic
def load(typing, x, row, column):
    """Reads `x[row, column : column + LANES]`, with zeros past the end of the row."""

    def generate(context, builder, signature, values):
        return _to_float32(builder, _load_or_store(context, builder, signature, values, None))

    return vector(x, row, column), generate


@intrinsic
def store(typing, x, row, column, value):
    """Writes `x[row, column : column + LANES]`, and drops the lanes past the end of the row."""

    def generate(context, builder, signature, values):
        stored = values[3]
        if x.dtype == types.uint16:
            stored = builder.trunc(builder.lshr(_rounded_bits(builder, stored), INTS(16)), SHORTS)
        _load_or_store(context, builder, signature, values, stored)

    return types.void(x, row, column, vector), generate


def round_up_to_lanes(size: int) -> int:
    """Rounds `size` up to a multiple of `LANES`."""
    return cdiv(size, LANES) * LANES


@intrinsic
def transpose(typing, block):
    """Transposes the `LANES × LANES` float32 values at a pointer in place."""

    def generate(context, builder, signature, values):
        pointers = [builder.gep(builder.bitcast(values[0], FLOATS.as_pointer()), [I64(row)]) for row in range(LANES)]
        rows = [builder.load(pointer, align=4) for pointer in pointers]
        half = LANES // 2
        interleavings = [INTS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
        for _ in range(half.bit_length()):  # each round interleaves a row with the one half a block below
            rows = [
                builder.shuffle_vector(rows[n], rows[n + half], order) for n in range(half) for order in interleavings
            ]
        for row, pointer in zip(rows, pointers, strict=True):
            builder.store(row, pointer, align=4)

    return types.void(block), generate
