import errno
import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import sparsefuse as sf
from sparsefuse.cli import main
from sparsefuse.training import run
from sparsefuse.training.losses import CrossEntropy
from tests import downloads
from tests.models.test_point_networks import small
from tests.oracles import random_points
from tests.training.test_runs import TINY, train, weights, words

LONG = {"trainer.max_epochs": 12, "trainer.check_val_every_n_epoch": 4, "data.val_rooms": 1}


def start(folder, *flags, launcher=()):
    command = [*launcher, "-m", "sparsefuse", "train", "pvc_sparse_demo", "--work-dir", folder, *flags]
    return subprocess.Popen(
        [sys.executable, *command, *words(TINY | LONG)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_until(happened, process):
    deadline = time.monotonic() + 200
    while not happened():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[1]
        time.sleep(0.002)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, number):
    process = start(tmp_path / "parts")
    wait_until((tmp_path / "parts" / ("last.ckpt" if number == signal.SIGKILL else "config.py")).exists, process)
    process.send_signal(number)
    log = process.communicate(timeout=100)[1]
    assert process.returncode == (-number if number == signal.SIGKILL else 143), log
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        train(tmp_path / "whole", LONG)
        resumed = train(tmp_path / "parts", LONG, resume=True)["resumed_from_step"]
    finally:
        torch.set_num_threads(threads)
    assert 0 < resumed < 36 and (number == signal.SIGKILL or f"after step {resumed}," in log)
    assert all(map(torch.equal, weights(tmp_path / "whole"), weights(tmp_path / "parts")))
    assert not list(tmp_path.glob("parts/.*.partial"))


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    quiet = {"trainer.limit_val_batches": 0}
    train(tmp_path, {**quiet, "trainer.max_steps": 3})
    before, write = (tmp_path / "last.ckpt").read_bytes(), Path.write_bytes

    def fill_up(path, data):
        write(path, data[:1000])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(SystemExit, match=r"No space left on device: '.*/last\.ckpt'"):
        main(["train", "pvc_sparse_demo", "--resume", "--work-dir", str(tmp_path), *words(TINY | quiet)])
    assert (tmp_path / "last.ckpt").read_bytes() == before and not list(tmp_path.glob(".*.partial"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss: loss * torch.nan, r"the loss is nan at step 6, on training samples 20 to 23 \(room generated_\d"),
        (lambda loss: loss + (0 * loss).sqrt(), "the weights are not finite after step 6"),
    ],
    ids=["loss", "gradient"],
)
def test_a_run_that_diverges_stops_before_it_saves(tmp_path, monkeypatch, spoil, message):
    calls, forward = iter(range(1, 99)), CrossEntropy.forward
    monkeypatch.setattr(CrossEntropy, "forward", lambda *args: (spoil if next(calls) == 6 else abs)(forward(*args)))
    with pytest.raises(sf.InputError, match=message):
        train(tmp_path, {"trainer.limit_val_batches": 0})
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 3


def test_runs_that_share_a_cache_get_whole_rooms_and_never_stale_ones(tmp_path):
    def labels(**changes):
        options = {"classes": {"ground": 2, "rest": [5, 6]}, "ignore": [1], **changes}
        return np.array(sf.data.LabelledScans(tmp_path, **options).rooms("val")[0].label)

    downloads.lidar(tmp_path, 20_000)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: labels(), range(4))
    assert all(np.array_equal(first, other) for other in others) and len(os.listdir(tmp_path / "cache/scans")) == 1
    assert np.array_equal(labels(classes={"rest": [5, 6], "ground": 2}) == 0, first == 1)
    downloads.lidar(tmp_path, 500)
    assert len(labels()) == 500


def test_torchrun_trains_as_one_process_would_on_the_joined_batch(tmp_path):
    changes = {"optimizer": {"type": "SGD", "lr": 0.05}, "trainer.max_steps": 2, "trainer.max_epochs": 1}
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = ["-m", "sparsefuse", "train", "pvc_sparse_demo", "--work-dir", tmp_path / "two"]
    options = words(TINY | changes | {"loader.batch_size": 2})
    result = subprocess.run(
        [sys.executable, *launcher, *command, *options], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    train(tmp_path / "one", changes)
    for one, two in zip(weights(tmp_path / "one"), weights(tmp_path / "two"), strict=True):
        torch.testing.assert_close(one, two, atol=2e-4, rtol=1e-3)


def test_two_ranks_and_an_empty_batch(tmp_path):
    command = [sys.executable, "-m", "tests.training.two_ranks", tmp_path / "meeting"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=Path(__file__).parents[2])
    assert result.returncode == 0 and result.stdout.count("agrees") == 2, result.stderr


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, (4, 2)),
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "2"}, (2, 3)),
        ({"SLURM_NTASKS": "8"}, (None, None)),
    ],
)
def test_the_launcher_sets_the_devices_and_nodes(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS_PER_NODE": "4", **environment})
    assert (run._launcher_options().get("devices"), run._launcher_options().get("num_nodes")) == expected


@pytest.mark.parametrize("name", ["SparseFuseNet", "APCFSegmenter", "PVCClassifier"])
def test_a_step_frees_its_batch_without_the_garbage_collector(name):
    """A table that outlived its batch, or sat in a cycle, would grow a long run's memory."""

    def live():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    model, counts = small(name).train(), []
    gc.collect()
    gc.disable()
    try:
        for step in range(12):
            model(random_points([40 + 7 * step, 90])).logits.sum().backward()
            counts += [live()] if step in (1, 11) else []
    finally:
        gc.enable()
    assert counts[0] == counts[1]
