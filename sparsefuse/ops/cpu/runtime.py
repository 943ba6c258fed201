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
from pathlib import Path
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

from sparsefuse.ops.cpu.simd import FEATURES
from sparsefuse.ops.cpu.threads import GOMP_PARALLEL

# Without Numba's runtime a kernel cannot allocate, and its threads share no reference counts.
_OPTIONS: dict[str, Any] = {"_nrt": False, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_NUMBERS = {int, bool, float, np.float32, np.int64, np.uint64}
_ELEMENTS = 1 << 16  # in a task of a kernel that only streams through memory
_OPS = Path(__file__).parents[1]  # a kernel's constants and helpers may come from any of these files
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted([*_OPS.glob("*.py"), *_OPS.glob("cpu/*.py")])))).digest()

helper = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)  # a function that kernels call
routine = numba.njit(no_cpython_wrapper=True, **_OPTIONS)  # one that is too long to be copied into each caller


class Task(NamedTuple):
    """One share of a launch: the items from `start` to `stop`."""

    number: int
    start: int
    stop: int
    thread: int  # its row in a `scratch` array


class Strided(NamedTuple):
    """Marks an argument that may lie in memory in any way. One compiled kernel then serves all of its layouts."""

    values: Tensor | np.ndarray


class Kernel:
    """Decorator for `body(task, *args)`. `kernel[size, grain](*args)` cuts `size` items into tasks of `grain`.

    Tensors arrive as arrays, bfloat16 ones as uint16. A body is compiled once for each set of argument types.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._entries: dict[tuple, Callable[..., None]] = {}

    def __getitem__(self, items: tuple[int, int]) -> Callable[..., None]:
        return partial(self._launch, *items)

    def serial(self, *args: Any) -> None:
        """Runs the body as one task."""
        self._launch(1, 1, *args)

    def _launch(self, size: int, grain: int, *args: Any) -> None:
        args, key = zip(*map(_argument, args), strict=True)
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = _compile(self._body, key)
        threads = torch.get_num_threads() if size > grain else 1
        counters = np.zeros(2, np.int64)  # of the threads that have joined, and of the tasks that were taken
        if threads == 1 or GOMP_PARALLEL:
            entry(GOMP_PARALLEL if threads > 1 else 0, threads, counters, size, grain, args)
        else:
            list(_pool(threads).map(lambda _: entry(0, 1, counters, size, grain, args), range(threads)))


def by_rows(x: Tensor) -> tuple[int, int]:
    """The size and the grain of a launch that streams through the rows of [N, C]."""
    return x.shape[0], max(16, _ELEMENTS // max(1, x.shape[1]))


def scratch(*shape: int) -> np.ndarray:
    """float32 room of that shape for each thread. It comes from torch, which starts it on a cache line."""
    return torch.empty((torch.get_num_threads(), *shape), dtype=torch.float32, device="cpu").numpy()


def or_empty(x: Tensor | None, ndim: int, dtype: torch.dtype) -> Tensor | np.ndarray:
    """An optional argument. An absent one has no rows, so that one compiled kernel serves both cases."""
    return _empty(ndim, dtype) if x is None else x if x.dtype == dtype else x.to(dtype)


@cache
def _empty(ndim: int, dtype: torch.dtype) -> np.ndarray:
    return as_array(torch.empty((0,) * ndim, dtype=dtype, device="cpu"))


def _argument(arg: Any) -> tuple[Any, Any]:
    """The value that a kernel gets, and what tells its type."""
    kind, layout = type(arg), "C"
    if kind in _NUMBERS:
        return arg, kind
    if kind is tuple:
        return arg, types.UniTuple(types.intp, len(arg))
    if kind is Strided:
        arg, layout = arg.values, "A"
    array = arg if isinstance(arg, np.ndarray) else as_array(arg)
    flags = array.flags
    assert flags.c_contiguous or layout == "A"
    return array, (array.dtype, array.ndim, layout, not flags.writeable)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.Array(numba.from_dtype(kind[0]), *kind[1:])
    return kind if isinstance(kind, types.Type) else numba.typeof(kind())


def as_array(x: Tensor) -> np.ndarray:
    """The same memory, with bfloat16 as uint16."""
    if x.dtype == torch.bfloat16:
        return x.view(torch.uint16).numpy()
    return (x.detach() if x.requires_grad else x).numpy()


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def _entry(fork, threads, counters, size, grain, args):
    run_tasks(fork, threads, counters, size, grain, args)  # type: ignore[name-defined]  # noqa: F821  see `_compile`


def _compile(body: Callable[..., None], key: tuple) -> Callable[..., None]:
    """A copy of `_entry` whose `run_tasks` runs `body`.

    Numba's cache overlooks changes to other files, and mixes up the variants of one function when processes write
    them at once. So each variant is a function of its own, named after all that its code depends on.
    """
    args = types.Tuple([_numba_type(kind) for kind in key])
    entry = FunctionType(_entry.__code__, {"__name__": __name__, "run_tasks": _task_runner(body)})
    digest = hashlib.sha256(_SOURCES + f"{body.__module__} {args} {FEATURES}".encode()).hexdigest()[:20]
    entry.__qualname__ = f"{body.__name__}_{digest}"
    dispatcher = numba.njit(**_OPTIONS)(entry)
    with suppress(RuntimeError):  # no folder can be written to, so each process compiles for itself
        dispatcher.enable_caching()
    return dispatcher.compile((types.intp, types.intp, types.int64[::1], types.intp, types.intp, args))


@cache
def _announce() -> None:
    logging.getLogger(__name__).warning("Compiling kernels for this processor. That takes some seconds, once.")


def _task_runner(body: Callable[..., None]) -> Any:
    @intrinsic
    def run_tasks(typing, fork, threads, counters, size, grain, args):
        _announce()
        task_type = types.NamedUniTuple(types.intp, 4, Task)
        signature = types.void(task_type, *args)
        compiled = numba.njit(signature, no_cpython_wrapper=True, **_OPTIONS)(body).overloads[signature.args]

        def generate(context, builder, _, values):
            fork, threads, tally, *shared = values
            tally = context.make_array(counters)(context, builder, tally).data
            frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [tally, *shared]))
            work = _worker(context, builder.module, frame.type, compiled)
            context.add_linking_libs([compiled.library])
            with builder.if_else(cgutils.is_null(builder, fork)) as (alone, together):
                with alone:
                    builder.call(work, [frame])
                with together:
                    team = [work, frame, builder.trunc(threads, cgutils.int32_t), cgutils.int32_t(0)]
                    parallel = ir.FunctionType(ir.VoidType(), [value.type for value in team])
                    builder.call(builder.inttoptr(fork, parallel.as_pointer()), team)

        return types.void(fork, threads, counters, size, grain, args), generate

    return run_tasks


def _worker(context: Any, module: ir.Module, frame_type: ir.Type, compiled: Any) -> ir.Function:
    """What each thread runs: it takes the next task until none is left."""
    work = ir.Function(module, ir.FunctionType(ir.VoidType(), [frame_type]), "work")
    work.linkage = "internal"
    builder, one = ir.IRBuilder(work.append_basic_block()), cgutils.intp_t(1)
    counters, size, grain, args = cgutils.unpack_tuple(builder, builder.load(work.args[0]), 4)
    thread = builder.atomic_rmw("add", counters, one, "monotonic")
    take, run, done = (work.append_basic_block() for _ in range(3))
    builder.branch(take)

    builder.position_at_end(take)
    number = builder.atomic_rmw("add", builder.gep(counters, [one]), one, "monotonic")
    start = builder.mul(number, grain)
    builder.cbranch(builder.icmp_signed("<", start, size), run, done)

    builder.position_at_end(run)
    end = builder.add(start, grain)
    stop = builder.select(builder.icmp_signed("<", end, size), end, size)
    task, kinds = cgutils.pack_array(builder, [number, start, stop, thread]), compiled.signature.args
    values = [task, *cgutils.unpack_tuple(builder, args, len(kinds) - 1)]
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    builder.branch(take)

    builder.position_at_end(done)
    builder.ret_void()
    return work
