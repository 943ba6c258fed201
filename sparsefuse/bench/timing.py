"""Checking contenders, and timing them side by side."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.bench.machine import Machine


class Verdict(NamedTuple):
    """What an oracle expects of one batch, and the least that it costs."""

    wrong: Callable[[Any], float]  # the share of a result's rows that differ
    flops: float = 0
    bytes: float = 0
    dtype: torch.dtype = torch.float32  # whose peak applies


class Trial(NamedTuple):
    run: Callable[[Any], Any]  # on a batch
    oracle: Callable[[Any], Verdict] | None = None  # asked before `run`, which may change the weights
    stage: Callable[[Any], Any] = lambda batch: batch  # puts a batch in the contender's type, off the clock


class Contender(NamedTuple):
    name: str
    prepare: Callable[[], Trial]
    peer: bool = False
    threads: int | None = None  # if not the process's own count


class Case(NamedTuple):
    name: str
    batch: Callable[[int], Any]  # another for each number
    contenders: list[Contender]
    allowed: float = 0.0  # share of rows that may differ, where rounding picks other cells or neighbours
    repeats: int | None = None


class Measured(NamedTuple):
    """The result of a contender that measures itself, such as another process."""

    seconds: float
    peak_mib: float | None = None


def measure(case: Case, machine: Machine, repeats: int) -> list[dict[str, Any]]:
    """One row for each contender. They take each new batch in another order, so drift and cold caches hit all alike.

    Commands keep their order. A wrong result of ours is not timed. A peer's is, and is marked.
    """
    rows: list[dict[str, Any]] = [{"case": case.name, "name": c.name, "peer": c.peer} for c in case.contenders]
    ready, first, verdicts = [], case.batch(0), {}
    for row, contender in zip(rows, case.contenders, strict=True):
        try:
            with _threads(contender.threads):
                trial = contender.prepare()
                verdict = trial.oracle(first) if trial.oracle else None
                row |= _first_calls(trial, verdict, case, first, machine)
            if verdict:
                verdicts[row["name"]] = verdict
            if contender.peer or not row["is_wrong"]:
                ready.append((row, contender, trial))
        except Exception as error:
            if contender is case.contenders[0]:
                raise
            row["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
    turns, growth, peaks = [], [], {verdict.dtype: 0.0 for verdict in verdicts.values()}
    for number in range(1, 1 + min(repeats, case.repeats or repeats)):
        batch = case.batch(number)
        growth.append(len(batch[0]) / len(first[0]) if isinstance(batch, tuple) else 1)  # only `first` was counted
        order = np.arange(len(ready)) if case.repeats else np.random.default_rng(number).permutation(len(ready))
        taken = {n: _timed(ready[n][2], batch, machine, ready[n][1].threads) for n in order}
        turns.append([taken[n] for n in range(len(ready))])
        peaks = {dtype: max(peak, machine.flops(dtype)) for dtype, peak in peaks.items()}
    for (row, _, _), times in zip(ready, zip(*turns, strict=True), strict=True):
        row |= {"ms": 1e3 * median(time.seconds for time in times), "peak_mib": times[0].peak_mib or row["peak_mib"]}
    best = min((row["ms"] for row, contender, _ in ready if contender.peer), default=None)
    floors: dict[torch.dtype, float] = {}  # the least that any contender of a type has to do
    for own in verdicts.values():
        seconds = max(own.flops / peaks[own.dtype], own.bytes / machine.bandwidth)
        floors[own.dtype] = min(1e3 * seconds * median(growth), floors.get(own.dtype, inf))
    for row, _, _ in ready:
        floor = floors[verdicts[row["name"]].dtype] if row["name"] in verdicts else None
        row |= {"speedup": best and best / row["ms"], "floor_ms": floor, "over_floor": floor and row["ms"] / floor}
    return rows


def differing(expected: Tensor, actual: Tensor, is_rounded: bool = False) -> float:
    """The share of rows that are off by more than rounding explains. `is_rounded` says that halves came before."""
    tolerance = 2e-3 if actual.dtype in (torch.float32, torch.float64) and actual.is_cpu and not is_rounded else 3e-2
    expected, actual = expected.detach().cpu().flatten(0, -2), actual.detach().cpu().double().flatten(0, -2)
    return float((~((actual - expected).abs().amax(1) <= tolerance * expected.abs().max())).double().mean())


def _first_calls(trial: Trial, verdict: Verdict | None, case: Case, batch: Any, machine: Machine) -> dict[str, Any]:
    """The check, the peak memory, and the warm-up."""
    if case.repeats:  # a command, which has nothing to warm and checks its own exit status
        return {"peak_mib": None, "wrong_rows": None, "is_wrong": False}
    results: list[Any] = []
    peak = machine.peak_mib(lambda: results.append(trial.run(batch)))
    wrong = verdict.wrong(results.pop()) if verdict else None
    for number in range(1, 9 if machine.device.type == "cuda" else 1):  # kernels and graphs for the other sizes
        trial.run(case.batch(number))
    return {"peak_mib": peak, "wrong_rows": wrong, "is_wrong": (wrong or 0) > case.allowed}


def _timed(trial: Trial, batch: Any, machine: Machine, threads: int | None) -> Measured:
    results: list[Any] = []
    batch = trial.stage(batch)
    with _threads(threads):
        seconds = machine.seconds(lambda: results.append(trial.run(batch)))
    return results[0] if isinstance(results[0], Measured) else Measured(seconds)


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    own = torch.get_num_threads()
    torch.set_num_threads(count or own)
    try:
        yield
    finally:
        torch.set_num_threads(own)
