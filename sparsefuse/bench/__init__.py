"""`sparsefuse bench`: our ops, models and commands beside every installed peer, on the same inputs in one run."""

import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console

from sparsefuse.bench.commands import command_cases
from sparsefuse.bench.layers import layer_cases, scatter_cases
from sparsefuse.bench.machine import Machine
from sparsefuse.bench.networks import network_cases
from sparsefuse.bench.points import point_cases
from sparsefuse.bench.report import save_json, save_plot, table
from sparsefuse.bench.timing import Case, measure
from sparsefuse.bench.workload import Workload
from sparsefuse.errors import InputError
from sparsefuse.validation import PositiveInt, validated

_CASES = network_cases, layer_cases, point_cases, scatter_cases, command_cases


@validated
def bench(
    data: str | None,
    baselines: str | None,
    against: str | None,
    to_label: Sequence[str] | None,
    device: str | None,
    only: str,
    points: int,
    repeats: PositiveInt | None,
    json_file: str | None,
    plot_file: str | None,
    list_only: bool = False,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = Workload(data, baselines, against, to_label, device, points, Path(scratch))
        repeats = (50 if work.on_gpu else 5) if repeats is None else repeats
        cases = [case for group in _CASES for case in group(work)]
        chosen = [case for case in cases if any(text in case.name.lower() for text in only.lower().split("|"))]
        if not chosen:
            raise InputError(f"no case has '{only}' in its name: see --list")
        if list_only:
            print(*(case.name for case in chosen), sep="\n")
        else:
            _run(chosen, work, repeats, json_file, plot_file)


def _run(cases: list[Case], work: Workload, repeats: int, json_file: str | None, plot_file: str | None) -> None:
    machine, console, rows = Machine(work.device), Console(markup=False, highlight=False), []
    hardware = torch.cuda.get_device_name(work.device) if work.on_gpu else f"{platform.machine()} CPU"
    setting = (
        f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, {work.dtype}, "
        f"{machine.flops(work.dtype) / 1e9:,.0f} GFLOP/s, {machine.bandwidth / 1e9:,.0f} GB/s, {work.source}"
    )
    console.print(setting, soft_wrap=True)
    for case in cases:
        rows += (measured := measure(case, machine, repeats))
        console.print(table(case.name, measured))
        if json_file:
            save_json(Path(json_file), setting, rows)
    if plot_file:
        save_plot(Path(plot_file), setting, rows)
    if wrong := [f"{row['name']} in '{row['case']}'" for row in rows if row.get("is_wrong") and not row["peer"]]:
        raise InputError(f"these differ from their oracle, and were not timed: {'; '.join(wrong)}")
