"""Compiles kernels, keeps their code on disk, and runs their tasks on torch's own threads.

Numba's `prange` is not used. It starts a second pool, whose idle threads spin against torch's, it ignores
`torch.set_num_threads`, and it ends a forked process.
"""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from sparsefuse.ops.cpu.simd import FEATURES, round_up_to_lanes
from sparsefuse.ops.cpu.threads import GOMP_PARALLEL
from sparsefuse.ops.sources import sources_digest

# Numba's runtime (NRT) is off, so a kernel cannot allocate and its threads share no reference counts.
_OPTIONS: dict[str, Any] = {"_nrt": False, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_SCALAR_TYPES = {int, bool, float, np.float32, np.int64, np.uint64}
_TASK_ELEMENTS = 1 << 16  # elements per task, for a kernel that only streams through memory
_ROW_GAP = 32  # float32 values in the pair of cache lines that a processor fetches together
_SOURCES_DIGEST = sources_digest("cpu")  # as they were imported, whatever is installed later

# Decorators for functions that kernels call. LLVM inlines a `helper`; a `routine` is too long for that.
helper = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
routine = numba.njit(no_cpython_wrapper=True, **_OPTIONS)
# An `inline` function is copied into its caller before typing, and never compiled by itself. So it may return a new
# view of an array, which a `helper` may not, and it does not optimise a second copy of each routine that it calls.
inline = numba.njit(inline="always", **_OPTIONS)


class Task(NamedTuple):
    """One chunk of a launch: the items from `start` up to `stop`."""

    id: int  # the task's index within the launch
    start: int
    stop: int
    thread: int  # the index of the thread that runs it, which selects a row of a `scratch` array


class Strided(NamedTuple):
    """Marks an array argument that may have any strides, so that one compiled kernel serves all of its layouts."""

    values: Tensor | np.ndarray


class Kernel:
    """Decorator that turns `body(task, *args)` into a parallel kernel.

    `kernel[size, grain](*args)` splits `size` items into tasks of `grain` items and runs the body on each. Tensors
    arrive as arrays, bfloat16 ones as uint16. A body is compiled once for each set of argument types.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._entries: dict[tuple, Callable[..., None]] = {}

    def __getitem__(self, size_and_grain: tuple[int, int]) -> Callable[..., None]:
        return partial(self._launch, *size_and_grain)

    def serial(self, *args: Any) -> None:
        """Runs the body as one task."""
        self._launch(1, 1, *args)

    def _launch(self, size: int, grain: int, *args: Any) -> None:
        args, key = zip(*map(_convert_argument, args), strict=True)
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = _compile(self._body, key)
        threads = torch.get_num_threads() if size > grain else 1
        counters = np.zeros(2, np.int64)  # the next thread index and the next task id, both taken atomically
        if threads == 1 or GOMP_PARALLEL:
            entry(GOMP_PARALLEL if threads > 1 else 0, threads, counters, size, grain, args)
        else:
            list(_pool(threads).map(lambda _: entry(0, 1, counters, size, grain, args), range(threads)))


def by_rows(x: Tensor) -> tuple[int, int]:
    """Returns the `(size, grain)` of a launch that streams through the rows of `x` [N, C]."""
    return x.shape[0], max(16, _TASK_ELEMENTS // max(1, x.shape[1]))


def scratch(*shape: int) -> np.ndarray:
    """Allocates a float32 buffer of `shape` for each thread. It uses torch, which aligns memory to a cache line."""
    return torch.empty((torch.get_num_threads(), *shape), dtype=torch.float32, device="cpu").numpy()


def accumulators(rows: int, channels: int) -> np.ndarray:
    """Allocates float32 zeros [rows, at least `channels`] for tasks to add to.

    The rows are aligned and lie apart, since threads that write to neighbouring cache lines halve each other's speed.
    """
    return torch.zeros((rows, round_up_to_lanes(channels) + _ROW_GAP), dtype=torch.float32, device="cpu").numpy()


def or_empty(x: Tensor | None, ndim: int, dtype: torch.dtype) -> Tensor | np.ndarray:
    """Converts an optional argument to `dtype`. None becomes an empty array, so one compiled kernel serves both."""
    if x is None:
        return _empty(ndim, dtype)
    return x if x.dtype == dtype else x.to(dtype)


@cache
def _empty(ndim: int, dtype: torch.dtype) -> np.ndarray:
    return as_array(torch.empty((0,) * ndim, dtype=dtype, device="cpu"))


def _convert_argument(arg: Any) -> tuple[Any, Any]:
    """Returns the value to pass to a kernel, and a hashable key from which `_numba_type` derives its type."""
    kind = type(arg)
    layout = "C"
    if kind in _SCALAR_TYPES:
        return arg, kind
    if kind is tuple:
        return arg, types.UniTuple(types.intp, len(arg))
    if kind is Strided:
        arg = arg.values
        layout = "A"
    array = arg if isinstance(arg, np.ndarray) else as_array(arg)
    flags = array.flags
    assert flags.c_contiguous or layout == "A"
    return array, (array.dtype, array.ndim, layout, not flags.writeable)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.Array(numba.from_dtype(kind[0]), *kind[1:])
    return kind if isinstance(kind, types.Type) else numba.typeof(kind())


def as_array(x: Tensor) -> np.ndarray:
    """Views a tensor as a NumPy array without copying. NumPy has no bfloat16, so that becomes uint16."""
    if x.dtype is torch.bfloat16:
        return x.view(torch.uint16).numpy()
    return (x.detach() if x.requires_grad and torch.is_grad_enabled() else x).numpy()


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def _entry(gomp_parallel, threads, counters, size, grain, args):
    run_tasks(gomp_parallel, threads, counters, size, grain, args)  # type: ignore[name-defined]  # noqa: F821  see `_compile`


def _compile(body: Callable[..., None], key: tuple) -> Callable[..., None]:
    """Compiles a copy of `_entry` whose `run_tasks` runs `body` on the argument types in `key`.

    Numba's cache overlooks changes to other files, and mixes up the variants of one function when several processes
    write them at once. So each variant is a separate function, named with a hash of all that its code depends on.
    """
    args = types.Tuple([_numba_type(kind) for kind in key])
    entry = FunctionType(_entry.__code__, {"__name__": __name__, "run_tasks": _task_runner(body)})
    digest = hashlib.sha256(f"{_SOURCES_DIGEST} {body.__module__} {args} {FEATURES}".encode()).hexdigest()[:20]
    entry.__qualname__ = f"{body.__name__}_{digest}"
    dispatcher = numba.njit(**_OPTIONS)(entry)
    with suppress(RuntimeError):  # no folder can be written to, so each process compiles for itself
        dispatcher.enable_caching()
    return dispatcher.compile((types.intp, types.intp, types.int64[::1], types.intp, types.intp, args))


@cache
def _warn_compiling_once() -> None:
    logging.getLogger(__name__).warning("Compiling kernels for this processor. That takes some seconds, once.")


def _task_runner(body: Callable[..., None]) -> Any:
    """Builds the intrinsic that runs `_worker` through `GOMP_parallel`, or directly if that address is zero."""

    @intrinsic
    def run_tasks(typing, gomp_parallel, threads, counters, size, grain, args):
        _warn_compiling_once()
        task_type = types.NamedUniTuple(types.intp, 4, Task)
        signature = types.void(task_type, *args)
        compiled = numba.njit(signature, no_cpython_wrapper=True, **_OPTIONS)(body).overloads[signature.args]

        def generate(context, builder, _, values):
            gomp_parallel, threads, counters_data, *shared = values
            counters_data = context.make_array(counters)(context, builder, counters_data).data
            frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [counters_data, *shared]))
            work = _worker(context, builder.module, frame.type, compiled)
            context.add_linking_libs([compiled.library])
            with builder.if_else(cgutils.is_null(builder, gomp_parallel)) as (serially, in_parallel):
                with serially:
                    builder.call(work, [frame])
                with in_parallel:
                    gomp_args = [work, frame, builder.trunc(threads, cgutils.int32_t), cgutils.int32_t(0)]
                    gomp_type = ir.FunctionType(ir.VoidType(), [value.type for value in gomp_args])
                    builder.call(builder.inttoptr(gomp_parallel, gomp_type.as_pointer()), gomp_args)

        return types.void(gomp_parallel, threads, counters, size, grain, args), generate

    return run_tasks


def _worker(context: Any, module: ir.Module, frame_type: ir.Type, compiled: Any) -> ir.Function:
    """Emits the function that each thread runs: it claims the next task with an atomic add until none is left."""
    work = ir.Function(module, ir.FunctionType(ir.VoidType(), [frame_type]), "work")
    work.linkage = "internal"
    builder = ir.IRBuilder(work.append_basic_block())
    one = cgutils.intp_t(1)
    counters, size, grain, args = cgutils.unpack_tuple(builder, builder.load(work.args[0]), 4)
    thread = builder.atomic_rmw("add", counters, one, "monotonic")
    next_task, run, done = (work.append_basic_block() for _ in range(3))
    builder.branch(next_task)

    builder.position_at_end(next_task)
    task_id = builder.atomic_rmw("add", builder.gep(counters, [one]), one, "monotonic")
    start = builder.mul(task_id, grain)
    builder.cbranch(builder.icmp_signed("<", start, size), run, done)

    builder.position_at_end(run)
    end = builder.add(start, grain)
    stop = builder.select(builder.icmp_signed("<", end, size), end, size)
    task = cgutils.pack_array(builder, [task_id, start, stop, thread])
    arg_types = compiled.signature.args
    values = [task, *cgutils.unpack_tuple(builder, args, len(arg_types) - 1)]
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    builder.branch(next_task)

    builder.position_at_end(done)
    builder.ret_void()
    return work
