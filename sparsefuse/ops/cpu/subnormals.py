"""Lets a kernel treat subnormal floats as zero. An x86 processor may take a hundred times as long over one."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsefuse.ops.cpu.simd import FEATURES, I32, call_intrinsic

_HAS_MXCSR = "+sse2" in FEATURES  # the register that holds a thread's floating-point mode on x86
_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 1 << 15, 1 << 6


def _access_mxcsr(builder: ir.IRBuilder, instruction: str, mode: ir.Value) -> ir.Value:
    """Emits `stmxcsr` or `ldmxcsr` on memory that holds `mode`, and returns what it holds afterwards."""
    slot = cgutils.alloca_once_value(builder, mode)
    if _HAS_MXCSR:
        call_intrinsic(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t))
    return builder.load(slot)


@intrinsic
def flush_subnormals(typing):
    """Returns the thread's earlier mode, which the task must pass to `restore_float_mode` before it ends."""

    def generate(context, builder, signature, values):
        earlier = _access_mxcsr(builder, "stmxcsr", I32(0))
        _access_mxcsr(builder, "ldmxcsr", builder.or_(earlier, I32(_FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO)))
        return earlier

    return types.int32(), generate


@intrinsic
def restore_float_mode(typing, mode):
    def generate(context, builder, signature, values):
        _access_mxcsr(builder, "ldmxcsr", values[0])

    return types.void(types.int32), generate
