"""Access to torch's OpenMP thread pool. Kernels run on it, and independent jobs can divide its threads among them."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice

import torch

_TORCH = ctypes.CDLL(torch._C.__file__)  # symbols looked up through it come from the OpenMP library that torch uses
GOMP_PARALLEL = ctypes.cast(getattr(_TORCH, "GOMP_parallel", 0), ctypes.c_void_p).value  # Windows has none

if hasattr(os, "register_at_fork"):  # OpenMP threads do not survive a fork, so a child would wait for them forever
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def parallel_map[Item, Result](
    job: Callable[[Item], Result], items: Iterable[Item], most: int
) -> Generator[Result, None, None]:
    """Like `map(job, items)`, but runs up to `most` jobs at once, each on an equal share of torch's threads.

    For jobs that consist of many short steps, this is faster than running them one after another on all threads.
    """
    threads = torch.get_num_threads()
    items = iter(items)
    first_items = list(islice(items, min(most, threads) if GOMP_PARALLEL else 1))
    if len(first_items) < 2:
        yield from map(job, chain(first_items, items))
        return
    running: deque[Future[Result]] = deque()
    threads_per_job = threads // len(first_items)
    with ThreadPoolExecutor(len(first_items), initializer=_use_threads, initargs=(threads_per_job,)) as pool:
        try:
            _use_threads(1)  # otherwise this thread's idle OpenMP team would spin on the cores that the jobs need
            for item in chain(first_items, items):
                running.append(pool.submit(job, item))
                if len(running) > len(first_items) + 1:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            _use_threads(threads)
            pool.shutdown(cancel_futures=True)


def _use_threads(count: int) -> None:
    """Sets the OpenMP thread count of the calling thread only.

    `torch.set_num_threads` would also set it for every thread that starts later.
    """
    torch.get_num_threads()  # torch initialises a thread's count on first use, which would overwrite ours later
    _TORCH.omp_set_num_threads(count)
