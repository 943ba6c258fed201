"""A vector of `LANES` float32 values for kernels, as wide as the processor's registers.

Vectors take `+ - *` and comparisons, with each other or with a number. `load` and `store` convert bfloat16, which
arrives as uint16, and stop at the end of a row, so a kernel serves any width and both types.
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

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 16 if "+avx512bw" in FEATURES else 8 if "+avx2" in FEATURES else 4
BLOCK = LANES * LANES  # values that `transpose` takes
REGISTERS = 32 if LANES == 16 or "+neon" in FEATURES else 16
HAS_BFLOAT16_DOT = LANES == 16 and "+avx512bf16" in FEATURES

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, WORDS, HALVES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), I32, ir.IntType(16)))
_FLAGS = ir.VectorType(ir.IntType(1), LANES)
_UPPER_HALF = -0x10000


class _Register(types.Type):
    def __init__(self, name: str, llvm: ir.Type) -> None:
        super().__init__(name)
        self.llvm = llvm


@register_model(_Register)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Register) -> None:
        super().__init__(manager, kind, kind.llvm)


vector, mask = _Register("vector", FLOATS), _Register("mask", _FLAGS)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Calls one of LLVM's own functions."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def smaller(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return call(builder, "llvm.smin.i64", I64, a, b)


def broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _vectors(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> list[ir.Value]:
    """The arguments, with each number put in every lane."""
    return [
        value if isinstance(kind, _Register) else broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _lanewise(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    return lambda context, builder, signature, values: emit(builder, *_vectors(context, builder, signature, values))


def _overload(function: Callable[..., Any], result: _Register, emit: Callable[..., ir.Value]) -> None:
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
    """A number in every lane."""
    return vector(value), _lanewise(lambda builder, value: value)


@intrinsic
def fma(typing, a, b, c):
    """`a·b + c`."""
    return vector(a, b, c), _lanewise(multiply_add)


@intrinsic
def where(typing, condition, a, b):
    return vector(condition, a, b), _lanewise(ir.IRBuilder.select)


@intrinsic
def relu(typing, x):
    """A NaN passes."""
    zero = FLOATS(None)
    return vector(x), _lanewise(lambda builder, x: builder.select(builder.fcmp_ordered("<", x, zero), zero, x))


@intrinsic
def maximum(typing, a, b):
    """A NaN on either side wins."""

    def emit(builder, a, b):
        return builder.select(builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("uno", a, a)), a, b)

    return vector(a, b), _lanewise(emit)


@intrinsic
def exp(typing, x):
    """For `x` of zero or less: a power of two, times the Taylor series of the rest."""

    def emit(builder, x):
        lowest = FLOATS(-126.0)
        twos = builder.fmul(x, FLOATS(1 / math.log(2)))
        twos = builder.select(builder.fcmp_ordered(">", twos, lowest), twos, lowest)
        whole = builder.fptosi(builder.fsub(twos, FLOATS(0.5)), WORDS)
        rest, series = builder.fsub(twos, builder.sitofp(whole, FLOATS)), FLOATS(None)
        for power in range(6, -1, -1):
            series = multiply_add(builder, series, rest, FLOATS(math.log(2) ** power / math.factorial(power)))
        return builder.fmul(series, builder.bitcast(builder.shl(builder.add(whole, WORDS(127)), WORDS(23)), FLOATS))

    return vector(x), _lanewise(emit)


def _folded(combine: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Folds the lanes into one number, half onto half."""

    def emit(builder, x):
        for step in (LANES >> level for level in range(1, LANES.bit_length())):
            x = combine(builder, x, builder.shuffle_vector(x, x, WORDS([lane ^ step for lane in range(LANES)])))
        return builder.extract_element(x, I32(0))

    return _lanewise(emit)


@intrinsic
def lane_sum(typing, x):
    return types.float32(x), _folded(ir.IRBuilder.fadd)


@intrinsic
def lane_max(typing, x):
    return types.float32(x), _folded(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def lane_bits(typing, condition):
    """An integer whose bit `n` is set where lane `n` holds."""
    return types.intp(condition), _lanewise(
        lambda builder, flags: builder.zext(builder.bitcast(flags, ir.IntType(LANES)), I64)
    )


@intrinsic
def lowest_bit(typing, bits):
    """The place of the lowest bit that is set."""
    return types.intp(types.intp), lambda context, builder, _, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def count_below(typing, values, limit):
    """How many of the `LANES` int64 values at a pointer are below `limit`."""

    def generate(context, builder, signature, args):
        lanes = builder.load(builder.bitcast(args[0], ir.VectorType(I64, LANES).as_pointer()), align=8)
        below = builder.bitcast(builder.icmp_signed("<", lanes, broadcast(builder, args[1])), ir.IntType(LANES))
        return builder.ctpop(builder.zext(below, I64))

    return types.intp(values, types.int64), generate


def _rounded_bits(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Words whose upper halves are the nearest bfloat16 values, with ties to even."""
    bits = builder.bitcast(x, WORDS)
    odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    nearest = builder.add(bits, builder.add(odd, WORDS(0x7FFF)))
    return builder.select(builder.fcmp_unordered("uno", x, x), WORDS(0x7FC00000), nearest)


@intrinsic
def rounded(typing, x):
    """`x` with the nearest bfloat16 in the upper half of each lane, ready for `paired`."""
    return vector(x), _lanewise(lambda builder, x: builder.bitcast(_rounded_bits(builder, x), FLOATS))


@intrinsic
def paired(typing, first, second):
    """The upper halves of both, side by side in each lane, as the bfloat16 dot product reads them."""

    def emit(builder, first, second):
        first, second = builder.bitcast(first, WORDS), builder.bitcast(second, WORDS)
        both = builder.or_(builder.lshr(first, WORDS(16)), builder.and_(second, WORDS(_UPPER_HALF)))
        return builder.bitcast(both, FLOATS)

    return vector(first, second), _lanewise(emit)


def _widened(builder: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    if stored.type == FLOATS:
        return stored
    return builder.bitcast(builder.shl(builder.zext(stored, WORDS), WORDS(16)), FLOATS)


@intrinsic
def at(typing, x, offset):
    """A pointer to element `offset` of an array, counted through its memory, or that far past another pointer.

    Indexing it skips the test for a negative index, which matters in the tightest loops.
    """

    def generate(context, builder, signature, values):
        is_pointer = isinstance(x, types.CPointer)
        return builder.gep(
            values[0] if is_pointer else context.make_array(x)(context, builder, values[0]).data, values[1:]
        )

    return types.CPointer(x.dtype)(x, types.intp), generate


@intrinsic
def matrix_at(typing, start, rows, columns, row_step, column_step):
    """The float32 matrix that begins where an array does, or at an integer address."""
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
    """A pointer to room for a constant number of values, which lasts as long as the task."""

    def generate(context, builder, signature, values):
        room = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), size.literal_value)
        room.align = 64
        return room

    return types.CPointer(dtype.dtype)(size, dtype), generate


def _access(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, stored: ir.Value | None) -> Any:
    """Reads or writes the lanes at `[row, column]` that lie inside the row, which must be contiguous.

    A 1-D array or a pointer is row 0.
    """
    kind = signature.args[0]
    assert kind.dtype in (types.float32, types.uint16), kind
    row, column = (context.cast(builder, values[n], signature.args[n], types.intp) for n in (1, 2))
    if isinstance(kind, types.CPointer):
        start, left = values[0], I64(LANES)
    else:
        array = context.make_array(kind)(context, builder, values[0])
        width = builder.extract_value(array.shape, kind.ndim - 1)
        start = cgutils.pointer_add(builder, array.data, builder.mul(row, builder.extract_value(array.strides, 0)))
        left = builder.sub(width, column)
    lanes, suffix = (FLOATS, f"v{LANES}f32.p0") if kind.dtype == types.float32 else (HALVES, f"v{LANES}i16.p0")
    place = builder.bitcast(builder.gep(start, [column]), lanes.as_pointer())
    result = cgutils.alloca_once_value(builder, lanes(None))
    with builder.if_else(builder.icmp_signed(">=", left, I64(LANES)), likely=True) as (whole, partial):
        with whole:  # a mask would slow a stream through memory to half, even with AVX-512
            if stored is None:
                builder.store(builder.load(place, align=2), result)
            else:
                builder.store(stored, place, align=2)
        with partial:
            inside = builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, builder.trunc(left, I32)))
            if stored is None:
                builder.store(
                    call(builder, f"llvm.masked.load.{suffix}", lanes, place, I32(2), inside, lanes(None)), result
                )
            else:
                call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), stored, place, I32(2), inside)
    return builder.load(result)


@intrinsic
def load(typing, x, row, column):
    """`x[row, column : column + LANES]`, with zeros past the end of the row."""

    def generate(context, builder, signature, values):
        return _widened(builder, _access(context, builder, signature, values, None))

    return vector(x, row, column), generate


@intrinsic
def store(typing, x, row, column, value):
    def generate(context, builder, signature, values):
        stored = values[3]
        if x.dtype == types.uint16:
            stored = builder.trunc(builder.lshr(_rounded_bits(builder, stored), WORDS(16)), HALVES)
        _access(context, builder, signature, values, stored)

    return types.void(x, row, column, vector), generate


def whole_vectors(size: int) -> int:
    """`size` rounded up to a multiple of `LANES`."""
    return -(-size // LANES) * LANES


@intrinsic
def transpose(typing, block):
    """Transposes the `LANES × LANES` float32 values at a pointer."""

    def generate(context, builder, signature, values):
        places = [builder.gep(builder.bitcast(values[0], FLOATS.as_pointer()), [I64(row)]) for row in range(LANES)]
        rows, half = [builder.load(place, align=4) for place in places], LANES // 2
        zips = [WORDS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
        for _ in range(half.bit_length()):  # each round interleaves a row with the one half a block below
            rows = [builder.shuffle_vector(rows[n], rows[n + half], order) for n in range(half) for order in zips]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place, align=4)

    return types.void(block), generate
