"""Measures time and memory on a device, and the device's peak bandwidth and arithmetic rate."""

import gc
import re
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch

from sparsefuse import ops
from sparsefuse.process import release_memory


class Machine:
    """The device under test. Its `bandwidth` and `flops` are the best of a few large copies and matmuls."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        source, target = (torch.ones(1 << 27, dtype=torch.uint8, device=device) for _ in range(2))
        self.bandwidth = 2 * source.nbytes / min(self.seconds(lambda: target.copy_(source)) for _ in range(5))

    def flops(self, dtype: torch.dtype) -> float:
        """Measures the peak FLOP/s anew, since it drifts on a shared machine. On a CPU the matrices fit in cache."""
        m, k, n = (8192, 8192, 8192) if self.device.type == "cuda" else (4096, 768, 256)
        x, weight = (torch.randn(size, k, device=self.device).to(dtype) for size in (m, n))
        return 2 * m * k * n / min(self.seconds(lambda: ops.linear(x, weight)) for _ in range(7))

    def seconds(self, call: Callable[[], object]) -> float:
        self._synchronize()
        start = perf_counter()
        call()
        self._synchronize()
        return perf_counter() - start

    def peak_mib(self, call: Callable[[], object]) -> float | None:
        """Returns the peak memory that `call` adds. On a CPU that is resident memory, which needs Linux and glibc."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            call()
            return (torch.cuda.max_memory_allocated(self.device) - before) / 2**20
        try:
            release_memory()
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        except OSError:
            call()
            return None
        before = high_water_kib()
        call()
        return (high_water_kib() - before) / 2**10

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def high_water_kib(process: int | str = "self") -> int:
    """Returns the peak resident memory of a process, in KiB."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])
