"""Checks the results of competing implementations, and times them side by side."""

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
    """What an oracle, a reference implementation, says of one batch: how to check a result, and its least cost."""

    wrong: Callable[[Any], float]  # the share of a result's rows that differ
    flops: float = 0
    bytes: float = 0
    dtype: torch.dtype = torch.float32  # the dtype whose peak FLOP/s bounds the time


class Trial(NamedTuple):
    """An implementation that is built and ready to be timed."""

    run: Callable[[Any], Any]  # takes a batch
    oracle: Callable[[Any], Verdict] | None = None  # called before `run`, which may change the weights
    stage: Callable[[Any], Any] = lambda batch: batch  # casts a batch to the contender's dtype, and is not timed


class Contender(NamedTuple):
    """One implementation in a case. A `peer` is a baseline that sparsefuse is compared with."""

    name: str
    prepare: Callable[[], Trial]
    peer: bool = False
    threads: int | None = None  # None keeps the process's thread count


class Case(NamedTuple):
    """One benchmark: a source of batches, and the contenders that are timed on them."""

    name: str
    batch: Callable[[int], Any]  # returns a different batch for each number
    contenders: list[Contender]
    allowed: float = 0.0  # the share of rows that may differ, where rounding picks other voxels or neighbours
    repeats: int | None = None  # set for a command, which runs at most this often and without a warm-up


class Measured(NamedTuple):
    """The result of a contender that measures itself, such as another process."""

    seconds: float
    peak_mib: float | None = None


class _Entry(NamedTuple):
    """A contender that is going to be timed, with its row of the report."""

    row: dict[str, Any]
    contender: Contender
    trial: Trial


def measure(case: Case, machine: Machine, repeats: int) -> list[dict[str, Any]]:
    """Checks and times the contenders of a case, and returns one row of the report for each.

    They run on each batch in a new random order, so that drift and cold caches affect all alike; commands keep their
    order. A sparsefuse contender with a wrong result is not timed. A peer with one is timed, and is marked.
    """
    rows: list[dict[str, Any]] = [{"case": case.name, "name": c.name, "peer": c.peer} for c in case.contenders]
    first_batch = case.batch(0)
    entries, verdicts = [], {}
    for row, contender in zip(rows, case.contenders, strict=True):
        try:
            with _threads(contender.threads):
                trial = contender.prepare()
                verdict = trial.oracle(first_batch) if trial.oracle else None
                row |= _check_and_warm_up(trial, verdict, case, first_batch, machine)
            if verdict:
                verdicts[row["name"]] = verdict
            if contender.peer or not row["is_wrong"]:
                entries.append(_Entry(row, contender, trial))
        except Exception as error:
            if contender is case.contenders[0]:
                raise
            row["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"

    timings: list[list[Measured]] = [[] for _ in entries]
    size_ratios = []  # each batch's size over that of the first, the only one whose cost the oracle counted
    peak_flops = {verdict.dtype: 0.0 for verdict in verdicts.values()}
    for number in range(1, 1 + min(repeats, case.repeats or repeats)):
        batch = case.batch(number)
        size_ratios.append(len(batch[0]) / len(first_batch[0]) if isinstance(batch, tuple) else 1)
        order = np.arange(len(entries)) if case.repeats else np.random.default_rng(number).permutation(len(entries))
        for i in order:
            timings[i].append(_timed(entries[i].trial, batch, machine, entries[i].contender.threads))
        peak_flops = {dtype: max(peak, machine.flops(dtype)) for dtype, peak in peak_flops.items()}
    for (row, _, _), times in zip(entries, timings, strict=True):
        row |= {"ms": 1e3 * median(time.seconds for time in times), "peak_mib": times[0].peak_mib or row["peak_mib"]}

    best_peer_ms = min((entry.row["ms"] for entry in entries if entry.contender.peer), default=None)
    floors: dict[torch.dtype, float] = {}  # the roofline bound in ms, for the cheapest contender of each dtype
    for cost in verdicts.values():
        seconds = max(cost.flops / peak_flops[cost.dtype], cost.bytes / machine.bandwidth)
        floors[cost.dtype] = min(1e3 * seconds * median(size_ratios), floors.get(cost.dtype, inf))
    for row, _, _ in entries:
        floor = floors[verdicts[row["name"]].dtype] if row["name"] in verdicts else None
        row["speedup"] = best_peer_ms and best_peer_ms / row["ms"]
        row["floor_ms"] = floor
        row["over_floor"] = floor and row["ms"] / floor
    return rows


def differing(expected: Tensor, actual: Tensor, is_rounded: bool = False) -> float:
    """Returns the share of rows that differ by more than rounding explains.

    `is_rounded` says that `actual` was computed in half precision, whatever its dtype is now.
    """
    tolerance = 2e-3 if actual.dtype in (torch.float32, torch.float64) and actual.is_cpu and not is_rounded else 3e-2
    expected, actual = expected.detach().cpu().flatten(0, -2), actual.detach().cpu().double().flatten(0, -2)
    is_close = (actual - expected).abs().amax(1) <= tolerance * expected.abs().max()  # false for NaN
    return float((~is_close).double().mean())


def _check_and_warm_up(
    trial: Trial, verdict: Verdict | None, case: Case, batch: Any, machine: Machine
) -> dict[str, Any]:
    """Runs a trial once to check its result and measure its peak memory, and then warms it up on a GPU."""
    if case.repeats:  # a command, which has nothing to warm and checks its own exit status
        return {"peak_mib": None, "wrong_rows": None, "is_wrong": False}
    results: list[Any] = []
    peak = machine.peak_mib(lambda: results.append(trial.run(batch)))
    wrong = verdict.wrong(results.pop()) if verdict else None
    if machine.device.type == "cuda":
        for number in range(1, 9):  # compiles the kernels and captures the graphs for other batch sizes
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
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
