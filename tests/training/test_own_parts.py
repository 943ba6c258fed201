"""What a researcher adds to a run: modules of their own, callbacks, loggers and parameter groups."""

import csv
import logging
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
from lightning.pytorch.callbacks import Callback

import sparsefuse as sf
from sparsefuse import progress
from sparsefuse.cli import main
from sparsefuse.training import run
from tests.oracles import close
from tests.training.test_runs import STEADY, TINY, train, weights, words

PARTS = """
import torch, sparsefuse as sf

@sf.register("feature")
def redness(sample):
    return sample.color[:, :1]

@sf.register("model")
class Ramp(torch.nn.Module):
    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        self.rates = [rate.item() for rate in torch.linspace(1, 2, 2)]
        self.linear = torch.nn.Linear(in_channels, num_classes)

    def forward(self, points):
        return sf.models.Prediction.single(self.linear(points.feat) * self.rates[1])
"""
CONFIG = """
import torch, sparsefuse as sf
import my_parts

@sf.register("loss")
class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, prediction, label):
        return self.scale * torch.nn.functional.cross_entropy(prediction.logits, label, ignore_index=-1)

_base_ = "pvc_sparse_demo"
model = dict(_delete_=True, type="Ramp", in_channels="auto", num_classes="auto")
data = dict(train_rooms=1, val_rooms=1, density=20)
preprocess = dict(features=["redness"], points=256)
loss = dict(_delete_=True, type="Scaled")
trainer = dict(max_steps=2, limit_val_batches=0, accelerator="cpu")
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)


def test_a_module_beside_the_config_serves_every_command(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/my_parts.py").write_text(PARTS)
    (tmp_path / "mine/ramp.py").write_text(CONFIG)
    (tmp_path / "scan.xyz").write_text("0 0 0 90 80 70\n1 0 2 10 20 30\n0 1 1 200 99 99\n")
    result = python("-m", "sparsefuse", "train", "mine/ramp.py", "--work-dir", "run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    with pytest.raises(SystemExit, match=r"unknown model 'Ramp'.*--import"):
        main(["predict", str(tmp_path / "run/last.ckpt"), str(tmp_path / "scan.xyz"), "-o", str(tmp_path / "no.xyz")])
    commands = [
        ["predict", "run/last.ckpt", "scan.xyz", "-o", "out.xyz", "--import", "mine/my_parts.py"],
        ["test", "run/last.ckpt", "--import", "run/config.py"],
        ["train", "run/config.py", "--work-dir", "again"],
    ]
    result = python("-c", f"from sparsefuse.cli import main; [main(words) for words in {commands}]", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(sf.io.read(tmp_path / "out.xyz")) == 3 and (tmp_path / "run/test_last/metrics.json").exists()
    first, again = (torch.load(tmp_path / name / "last.ckpt")["state_dict"] for name in ("run", "again"))
    assert all(torch.equal(first[key], again[key]) for key in first) and "loss.scale" in first


def test_a_module_that_does_not_import_is_named():
    with pytest.raises(SystemExit, match="--import no_such_parts: ModuleNotFoundError"):
        main(["test", "airborne", "--import", "no_such_parts"])


@sf.register("callback")
class AfterEachStep(Callback):
    action = None

    def on_train_batch_end(self, trainer, module, *_):
        type(self).action(trainer, module)


def after_each_step(monkeypatch, action):
    monkeypatch.setattr(AfterEachStep, "action", action)
    return {"type": "AfterEachStep"}


def test_a_logger_by_name_replaces_tensorboard(tmp_path):
    metrics = train(tmp_path, {"trainer.logger": {"type": "CSVLogger"}, "trainer.log_every_n_steps": 1})
    (file,) = tmp_path.rglob("metrics.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert sum(bool(row["loss"]) for row in rows) == 6 and not (tmp_path / "tensorboard").exists()
    assert float([row["miou"] for row in rows if row["miou"]][-1]) == pytest.approx(metrics["miou"])
    with pytest.raises(sf.InputError, match="did you mean 'CSVLogger'"):
        train(tmp_path / "other", {"trainer.logger": {"type": "CsvLogger"}})


def test_averaged_weights_are_the_ones_that_are_scored_and_saved(tmp_path, monkeypatch):
    seen = []
    record = after_each_step(monkeypatch, lambda _, module: seen.append(next(module.parameters()).detach().clone()))
    changes = {"trainer.callbacks": [record, {"type": "WeightAveraging"}], "trainer.check_val_every_n_epoch": 2}
    metrics = train(tmp_path, {**changes, "optimizer.lr": 0.05})
    for name in ("last.ckpt", "best.ckpt"):
        close(next(sf.load(tmp_path / name).parameters()), torch.stack(seen).mean(0))
    assert run.test(tmp_path / "last.ckpt", overrides={"trainer.accelerator": "cpu"})["miou"] == metrics["miou"]


def test_early_stopping_waits_for_a_score_to_stop_rising(tmp_path, monkeypatch):
    scores = iter([0.1, 0.2, 0.3, 0.25, 0.9])
    monkeypatch.setattr(sf.inference.tasks.SemanticSegmentation, "num_steps", 1)
    result = sf.inference.tasks.SemanticSegmentation.result
    monkeypatch.setattr(
        sf.inference.tasks.SemanticSegmentation, "result", lambda *args: result(*args) | {"miou": next(scores)}
    )
    stopping = {"type": "EarlyStopping", "monitor": "miou", "patience": 1}
    changes = {"trainer.callbacks": [stopping], "trainer.max_epochs": 9, "trainer.check_val_every_n_epoch": 1}
    assert train(tmp_path, changes)["step"] == 12


def test_a_group_has_its_own_rate(tmp_path):
    train(tmp_path / "start", {**STEADY, "trainer.max_steps": 1})
    changes = {**STEADY, "init_from": tmp_path / "start/last.ckpt", "trainer.max_steps": 2}
    train(tmp_path / "tuned", {**changes, "optimizer.groups": [{"match": "backbone.*", "lr": 0.0}]})
    before, after = (dict(sf.load(tmp_path / name / "last.ckpt").named_parameters()) for name in ("start", "tuned"))
    assert {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"head"}
    for group, message in (({"match": "neck.*"}, "matches no parameter"), ({"match": "*", "rl": 1}, "groups.0.rl")):
        with pytest.raises(sf.InputError, match=message):
            train(tmp_path / "wrong", {**changes, "optimizer.groups": [group]})


def test_lightnings_sync_batchnorm_changes_nothing(tmp_path):
    changes = {**STEADY, "freeze_norms": 0.5, "trainer.max_steps": 4}
    train(tmp_path / "plain", changes)
    train(tmp_path / "synchronized", {**changes, "trainer.sync_batchnorm": True})
    assert all(map(torch.equal, weights(tmp_path / "plain"), weights(tmp_path / "synchronized")))


def test_a_log_hears_from_the_run_even_during_a_long_step(tmp_path, monkeypatch, caplog):
    def wait_for_two_lines(trainer, _):
        known, deadline = len(caplog.messages), time.monotonic() + 60
        while trainer.global_step == 5 and len(caplog.messages) < known + 2 and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(progress, "INTERVAL", 0.05)
    changes = {"trainer.callbacks": [after_each_step(monkeypatch, wait_for_two_lines)]}
    with caplog.at_level(logging.INFO, "sparsefuse"):
        train(tmp_path, {**STEADY, **changes, "trainer.enable_progress_bar": True})
    assert len(re.findall(r"Training: step 5 of 9, loss [\d.]+, [\d:]+ left", caplog.text)) >= 2


def test_one_command_survives_a_requeue_by_slurm(tmp_path, monkeypatch):
    train(tmp_path / "whole", STEADY)
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > "{tmp_path}/asked"\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"NTASKS": 1, "JOB_ID": 77, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    requeue = signal.SIGUSR1
    warn = after_each_step(monkeypatch, lambda trainer, _: trainer.global_step == 4 and signal.raise_signal(requeue))
    options = words({**TINY, **STEADY, "trainer.callbacks": [warn]})
    command = ["train", "pvc_sparse_demo", "--work-dir", str(tmp_path / "job"), "--auto-resume", *options]
    with pytest.raises(SystemExit) as stop:
        main(command)
    assert (stop.value.code, (tmp_path / "asked").read_text()) == (128 + signal.SIGUSR1, "requeue 77\n")
    main(command)
    assert all(map(torch.equal, weights(tmp_path / "whole"), weights(tmp_path / "job")))
    assert [file.name for file in (tmp_path / "job").glob("*.ckpt")] == ["last.ckpt"]
