"""Checking contenders, and timing them side by side."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefuse.bench.machine import Machine


class Verdict(NamedTuple):
    """What an oracle expects of one batch, and the least that it costs."""

    wrong: Callable[[Any], float]  # the share of a result's rows that differ
    flops: float = 0
    bytes: float = 0


class Trial(NamedTuple):
    run: Callable[[Any], Any]  # on a batch
    oracle: Callable[[Any], Verdict] | None = None  # asked before `run`, which may change the weights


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
    """One row for each contender. They take turns on each new batch, so a drift in speed falls on all alike.

    A wrong result of ours is not timed. A peer's is, and is marked.
    """
    rows: list[dict[str, Any]] = [{"case": case.name, "name": c.name, "peer": c.peer} for c in case.contenders]
    ready, first = [], case.batch(0)
    for row, contender in zip(rows, case.contenders, strict=True):
        try:
            with _threads(contender.threads):
                trial = contender.prepare()
                row |= _first_calls(trial, case, first, machine)
            if contender.peer or not row["is_wrong"]:
                ready.append((row, contender, trial))
        except Exception as error:
            if contender is case.contenders[0]:
                raise
            row["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
    turns = []
    for number in range(1, 1 + min(repeats, case.repeats or repeats)):
        batch = case.batch(number)
        turns.append([_timed(trial, batch, machine, contender.threads) for _, contender, trial in ready])
    for (row, _, _), times in zip(ready, zip(*turns, strict=True), strict=True):
        row |= {"ms": 1e3 * median(time.seconds for time in times), "peak_mib": times[0].peak_mib or row["peak_mib"]}
    best = min((row["ms"] for row, contender, _ in ready if contender.peer), default=None)
    floor = min((row["floor_ms"] for row, _, _ in ready if row["floor_ms"]), default=None)
    for row, _, _ in ready:
        row |= {"speedup": best and best / row["ms"], "floor_ms": floor, "over_floor": floor and row["ms"] / floor}
    return rows


def differing(expected: Tensor, actual: Tensor) -> float:
    """The share of rows that are off by more than their type's rounding explains."""
    tolerance = 2e-3 if actual.dtype in (torch.float32, torch.float64) and actual.is_cpu else 3e-2
    expected, actual = expected.detach().cpu().flatten(0, -2), actual.detach().cpu().double().flatten(0, -2)
    return float((~((actual - expected).abs().amax(1) <= tolerance * expected.abs().max())).double().mean())


def _first_calls(trial: Trial, case: Case, batch: Any, machine: Machine) -> dict[str, Any]:
    """The check, the peak memory, and the warm-up."""
    if case.repeats:  # a command, which has nothing to warm and checks its own exit status
        return {"peak_mib": None, "wrong_rows": None, "is_wrong": False, "floor_ms": None}
    verdict, results = trial.oracle(batch) if trial.oracle else None, []
    peak = machine.peak_mib(lambda: results.append(trial.run(batch)))
    wrong = verdict.wrong(results.pop()) if verdict else None
    for number in range(1, 9 if machine.device.type == "cuda" else 1):  # kernels and graphs for the other sizes
        trial.run(case.batch(number))
    floor = verdict and 1e3 * max(verdict.flops / machine.flops, verdict.bytes / machine.bandwidth)
    return {"peak_mib": peak, "wrong_rows": wrong, "is_wrong": (wrong or 0) > case.allowed, "floor_ms": floor}


def _timed(trial: Trial, batch: Any, machine: Machine, threads: int | None) -> Measured:
    results: list[Any] = []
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
