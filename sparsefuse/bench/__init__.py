"""`sparsefuse bench`: our models and layers beside every peer that is installed, on the same inputs in one run."""

import json
import platform
from pathlib import Path

import torch
from rich.console import Console

from sparsefuse.bench.layers import layer_cases, scatter_cases
from sparsefuse.bench.networks import apcf_cases, pvc_cases, room_cases, unet_cases
from sparsefuse.bench.timing import measure, table
from sparsefuse.bench.workload import Workload
from sparsefuse.errors import InputError, require_positive

_CASES = pvc_cases, unet_cases, apcf_cases, room_cases, layer_cases, scatter_cases


def bench(
    data: str | None,
    baselines: str | None,
    device: str | None,
    only: str,
    points: int,
    repeats: int | None,
    json_file: str | None,
) -> None:
    work = Workload(data, baselines, device, points)
    repeats = (50 if work.on_gpu else 5) if repeats is None else repeats
    require_positive(repeats=repeats)
    cases = [case for cases in _CASES for case in cases(work)]
    chosen = [case for case in cases if only.lower() in case.name.lower()]
    if not chosen:
        raise InputError(f"no case has '{only}' in its name; there are: {'; '.join(case.name for case in cases)}")
    hardware = torch.cuda.get_device_name(work.device) if work.on_gpu else f"{platform.machine()} CPU"
    setting = f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, {work.dtype}, {work.source}"
    console = Console(markup=False, highlight=False)
    console.print(setting, soft_wrap=True)
    rows = []
    for case in chosen:
        measured = measure(case, work.device, repeats)
        console.print(table(case.name, measured))
        rows += measured
        if json_file:
            Path(json_file).write_text(
                json.dumps({"setting": setting, "rows": rows}, indent=2) + "\n", encoding="utf-8"
            )
