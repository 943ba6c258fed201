"""The device's own limits, its clock and its memory."""

import gc
import re
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch

from sparsefuse import ops
from sparsefuse.process import release_memory


class Machine:
    """Its `bandwidth` and its `flops` are the best of a few large copies and products."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        source, target = (torch.ones(1 << 27, dtype=torch.uint8, device=device) for _ in range(2))
        self.bandwidth = 2 * source.nbytes / min(self.seconds(lambda: target.copy_(source)) for _ in range(5))

    def flops(self, dtype: torch.dtype) -> float:
        """Measured anew on each call, since a shared machine's peak drifts. On a CPU the factors stay in cache."""
        rows, inner, columns = (8192, 8192, 8192) if self.device.type == "cuda" else (4096, 768, 256)
        x, weight = (torch.randn(size, inner, device=self.device).to(dtype) for size in (rows, columns))
        return 2 * rows * inner * columns / min(self.seconds(lambda: ops.linear(x, weight)) for _ in range(7))

    def seconds(self, call: Callable[[], object]) -> float:
        self._wait()
        start = perf_counter()
        call()
        self._wait()
        return perf_counter() - start

    def peak_mib(self, call: Callable[[], object]) -> float | None:
        """The most memory that `call` adds. On a CPU that is resident memory, which only Linux with glibc tells."""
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

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def high_water_kib(process: int | str = "self") -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])
