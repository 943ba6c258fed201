"""Whole commands, as a user waits for them. Most are timed once, on files made from the workload's rooms."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from subprocess import PIPE
from time import perf_counter, sleep
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sparsefuse import io
from sparsefuse.bench.machine import high_water_kib
from sparsefuse.bench.timing import Case, Contender, Measured, Trial
from sparsefuse.bench.workload import Workload
from sparsefuse.config import as_dict, load_config
from sparsefuse.data import S3DIS
from sparsefuse.inference.tasks import SemanticSegmentation
from sparsefuse.registry import build

_CONFIGS = "sparsefuse_s3dis_small", "pvc_sparse_s3dis_small"
_FULL_CONFIGS = {"sparsefuse_s3dis": 10, "pvc_sparse_s3dis": 2}  # and their steps of warming up
_WARM_UP, _STEPS = 10, 40
_CACHES = "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"
_FIRST_CALL = """
import sys, torch, sparsefuse as sf
model = sf.optimize(sf.build(sf.load_config(sys.argv[1]).model).to(sys.argv[2]))
model(sf.Points(torch.rand(9000, 3), torch.rand(9000, model.model.in_channels)).to(sys.argv[2])).logits.cpu()
"""


def command_cases(work: Workload) -> Iterator[Case]:
    rooms, device = cache(partial(_write_rooms, work)), work.device.type
    python = partial(_python, work.scratch)

    @cache
    def trained(config: str) -> Path:
        options = (
            f"data.root={rooms()}",
            f"trainer.max_steps={_STEPS}",
            "freeze_norms=0",
            f"trainer.accelerator={device}",
        )
        python(
            "-m",
            "sparsefuse",
            "train",
            config,
            "--work-dir",
            config,
            "--cfg-options",
            *options,
            "trainer.limit_val_batches=0",
        )
        return work.scratch / config

    def logged_step(config: str) -> Measured:
        losses = EventAccumulator(str(trained(config) / "tensorboard")).Reload().Scalars("loss")
        return Measured((losses[-1].wall_time - losses[0].wall_time) / (losses[-1].step - losses[0].step))

    def bare_step(config: str) -> Measured:
        with closing(steps(config)) as seconds:
            return Measured(fmean(itertools.islice(seconds, _WARM_UP, _STEPS)))

    def steps(config: str, *options: str, checkout: Path | None = None) -> Generator[float, None, None]:
        path = checkout / "configs" / f"{config}.py" if checkout else config
        return _steps(work.scratch, checkout, _batches(config, rooms(), work.scratch), path, device, *options)

    def stepping(config: str, *options: str, checkout: Path | None = None) -> Trial:
        seconds = steps(config, *options, checkout=checkout)
        sum(itertools.islice(seconds, _FULL_CONFIGS[config]))
        return Trial(lambda _: Measured(next(seconds)))

    def predict(size: int) -> Measured:
        xyz = work.floor_plan(size, 0)[:size]
        io.write(work.scratch / "scan.laz", io.Scan(xyz.round(3), np.full(xyz.shape, 99, np.uint8), unit=(1, 1)))
        words = trained(_CONFIGS[0]) / "last.ckpt", "scan.laz", "-o", "labelled.laz", "--overwrite", "--votes", 1
        return python("-m", "sparsefuse", "predict", *words, "--unit", "m", "--device", device)

    def first_call(config: str, kernels: str) -> Measured:
        return python("-c", _FIRST_CALL, config, device, **dict.fromkeys(_CACHES, str(work.scratch / kernels)))

    yield _case("Command --help", {"sparsefuse": lambda: python("-m", "sparsefuse", "--help")})
    count = sum(map(len, work.rooms))
    yield _case(
        f"Caching S3DIS text, {count:,} points",
        {
            "sparsefuse": lambda: _cache(rooms(), work.scratch),
            "numpy.loadtxt, parsing alone": lambda: _loadtxt(rooms()),
        },
    )
    for config in _CONFIGS:
        yield _case(
            f"Command train, a step of {config}",
            {"with its loader": partial(logged_step, config), "bare": partial(bare_step, config)},
        )
    for config in _FULL_CONFIGS:
        contenders = [Contender("sparsefuse", partial(stepping, config))]
        if work.has_bfloat16 or work.on_gpu:
            contenders.append(Contender("sparsefuse, --amp", partial(stepping, config, "--amp")))
        if work.against:
            contenders.append(Contender(work.against.name, partial(stepping, config, checkout=work.against), peer=True))
        yield Case(f"Bare step of {config}", lambda number: None, contenders, repeats=50)
    yield _case(
        "Command test", {"sparsefuse": lambda: python("-m", "sparsefuse", "test", trained(_CONFIGS[0]) / "last.ckpt")}
    )
    for size in (50 * work.points, 500 * work.points):
        yield _case(f"Command predict, {size:,} points of LAZ", {"sparsefuse": partial(predict, size)})
    if work.to_label:
        checkpoint, scan = work.to_label
        words = "-m", "sparsefuse", "predict", checkpoint, scan, "-o", "own.laz", "--overwrite", "--device", device
        calls: dict[str, Callable[[], Measured]] = {"sparsefuse": partial(python, *words)}
        if pdal := shutil.which("pdal"):
            calls["PDAL's SMRF, ground alone"] = partial(
                _command, work.scratch, pdal, "translate", scan, "smrf.laz", "smrf"
            )
        yield _case(f"Command predict, {scan.name}", calls)._replace(repeats=5)
    for config in ("pvc_sparse_s3dis", "sparsefuse_s3dis", "apcf_s3dis"):
        calls = {name: partial(first_call, config, config) for name in ("cold kernel cache", "warm")}
        yield _case(f"First call of {config} in a new process", calls, peers=False)


def _case(name: str, calls: Mapping[str, Callable[[], Measured]], peers: bool = True) -> Case:
    contenders = [
        Contender(label, partial(Trial, lambda _, call=call: call()), peers and number > 0)  # type: ignore[misc]
        for number, (label, call) in enumerate(calls.items())
    ]
    return Case(name, lambda number: None, contenders, repeats=1)


def _environment(folder: Path, **changes: str) -> dict[str, str]:
    return {**os.environ, "SPARSEFUSE_CACHE": str(folder / "cache"), **changes}


def _batches(name: str, root: Path, folder: Path) -> Iterator[Path]:
    """A file that holds the config's next training batch."""
    config = as_dict(load_config(name, {"data.root": root, "data.cache": folder / "cache"}))
    data, size = build(config["data"]), config["loader"]["batch_size"]
    task = SemanticSegmentation(config, data.classes)
    task.load(data, ["train"])
    samples = task.training_samples(config["seed"])
    for first in itertools.count(step=size):
        points, label = task.preprocess.collate([samples[first + n] for n in range(size)])
        torch.save((points.coord, points.feat, points.offset, label), folder / "batch.pt")
        yield folder / "batch.pt"


def _steps(folder: Path, checkout: Path | None, batches: Iterator[Path], *words: Any) -> Generator[float, None, None]:
    """The seconds of each step that `bare.py` takes, on the package in `checkout` or else on this one."""
    command = [sys.executable, str(Path(__file__).with_name("bare.py")), *map(str, words)]
    environment = _environment(folder, **({"PYTHONPATH": str(checkout)} if checkout else {}))
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, text=True, stdin=PIPE, stdout=PIPE, stderr=log
        ) as process,
    ):
        assert process.stdout is not None
        for batch in batches:
            print(batch, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(log.read()[-2000:])
            yield float(line)


def _python(folder: Path, *words: Any, **environment: str) -> Measured:
    return _command(folder, sys.executable, *words, **environment)


def _command(folder: Path, *words: Any, **environment: str) -> Measured:
    with (folder / "log").open("w") as log:
        start = perf_counter()
        process = subprocess.Popen(
            [*map(str, words)], cwd=folder, env=_environment(folder, **environment), stdout=log, stderr=log
        )
        peak = 0
        while process.poll() is None:  # a child's own rusage would start from this process's peak
            with suppress(OSError, IndexError):
                peak = high_water_kib(process.pid)
            sleep(0.01)
    if process.returncode:
        raise RuntimeError((folder / "log").read_text()[-2000:])
    return Measured(perf_counter() - start, peak / 2**10 or None)


def _write_rooms(work: Workload) -> Path:
    """In the layout of the S3DIS download, with every fifth room held out and heights for labels."""
    for number, room in enumerate(work.rooms):
        folder = work.scratch / "rooms" / f"Area_{1 if number % 5 else 5}" / f"room_{number}" / "Annotations"
        folder.mkdir(parents=True)
        xyz = room.coord.astype(np.float64).round(3)
        for name, part in zip(S3DIS.classes, np.array_split(xyz[xyz[:, 2].argsort()], len(S3DIS.classes)), strict=True):
            table = pyarrow.table(
                [*part.T.copy(), *(part.T * 997 % 256).astype(np.uint8, order="C")], names=list("xyzrgb")
            )
            pyarrow.csv.write_csv(
                table, folder / f"{name}_1.txt", pyarrow.csv.WriteOptions(include_header=False, delimiter=" ")
            )
    return work.scratch / "rooms"


def _cache(root: Path, scratch: Path) -> Measured:
    data, start = S3DIS(root, cache=tempfile.mkdtemp(dir=scratch)), perf_counter()
    data.rooms("train")
    data.rooms("val")
    return Measured(perf_counter() - start)


def _loadtxt(root: Path) -> Measured:
    start = perf_counter()
    for file in root.rglob("*.txt"):
        np.loadtxt(file)
    return Measured(perf_counter() - start)
