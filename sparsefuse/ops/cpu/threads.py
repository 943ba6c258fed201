"""torch's OpenMP threads: kernels run on them, and independent jobs can share them out."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_TORCH = ctypes.CDLL(torch._C.__file__)  # a symbol that is looked up through it is from the OpenMP that torch uses
GOMP_PARALLEL = ctypes.cast(getattr(_TORCH, "GOMP_parallel", 0), ctypes.c_void_p).value  # Windows has none

if hasattr(os, "register_at_fork"):  # the threads do not survive a fork, and a child would wait for them for ever
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def side_by_side(job: Callable[[Item], Result], items: Iterable[Item], most: int) -> Generator[Result, None, None]:
    """`map(job, items)`, with up to `most` jobs at once, each on its share of torch's threads.

    Jobs of many short steps run faster so than one after another on all threads.
    """
    threads, items = torch.get_num_threads(), iter(items)
    first = list(islice(items, min(most, threads) if GOMP_PARALLEL else 1))
    if len(first) < 2:
        yield from map(job, chain(first, items))
        return
    running: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(len(first), initializer=_use_threads, initargs=(threads // len(first),)) as pool:
        try:
            _use_threads(1)  # or this thread's idle team would spin on the cores that the jobs need
            for item in chain(first, items):
                running.append(pool.submit(job, item))
                if len(running) > len(first) + 1:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            _use_threads(threads)
            pool.shutdown(cancel_futures=True)


def _use_threads(count: int) -> None:
    """For the calling thread alone. `torch.set_num_threads` would also set it for every thread that starts later."""
    torch.get_num_threads()  # torch sets a thread's count when that first asks for it
    _TORCH.omp_set_num_threads(count)
