import json
import os
import subprocess
import sys

import pytest
import torch

import sparsefuse as sf
from sparsefuse.cli import main
from sparsefuse.training import run
from sparsefuse.training.folders import claim
from tests.conftest import require
from tests.oracles import close, random_points

TINY = {
    "model.width": 0.125,
    "model.grids": [8, 4],
    "model.dilations": [1, 2],
    "model.neighbors": 8,
    "data.train_rooms": 3,
    "data.val_rooms": 3,
    "data.density": 40,
    "preprocess.points": 256,
    "loader.steps_per_epoch": 3,
    "evaluation.overlap": 0.0,
    "trainer.max_epochs": 2,
    "trainer.accelerator": "cpu",
    "trainer.enable_progress_bar": False,
}


def train(folder, changes=(), **options):
    return run.train("pvc_sparse_demo", folder, overrides={**TINY, **dict(changes)}, **options)


def words(overrides):
    return ["--cfg-options", *(f"{key}={value}" for key, value in overrides.items())]


def weights(folder):
    return list(sf.load(folder / "last.ckpt").state_dict().values())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, {"loader.steps_per_epoch": 20, "trainer.max_epochs": 3, "optimizer.lr": 0.02})
    return folder


@pytest.fixture
def metrics(finished):
    return json.loads((finished / "metrics.json").read_text())


def test_a_run_learns_and_leaves_its_files(finished, metrics):
    assert {"last.ckpt", "best.ckpt", "config.py", "prediction.png"} <= set(os.listdir(finished))
    assert list(finished.glob("tensorboard/events.*"))
    assert metrics["oa"] > 0.75 and metrics["miou"] > 0.3
    assert (metrics["step"], metrics["resumed_from_step"], metrics["rooms"]) == (60, 0, 3)
    config = sf.load_config(finished / "config.py")
    assert metrics["points"] == sum(map(len, sf.build(config.data).rooms("val")))


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
def test_a_checkpoint_is_plain_data_and_complete(finished, name):
    own = torch.load(finished / name, weights_only=True)["sparsefuse"]
    model = sf.load(finished / name)
    assert own["format_version"] == 1
    assert (model.classes[0], model.preprocess["points"], model.training) == ("ceiling", 256, False)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_the_reported_score_is_the_last_checkpoints_at_any_batch_size(finished, metrics, tmp_path, batch_size):
    overrides = {"evaluation.batch_size": batch_size, "trainer.accelerator": "cpu"}
    main(["test", str(finished / "last.ckpt"), "--work-dir", str(tmp_path), *words(overrides)])
    assert json.loads((tmp_path / "metrics.json").read_text())["per_class"] == metrics["per_class"]


def test_two_ranks_count_each_room_once(finished, metrics, tmp_path):
    overrides = {"trainer.devices": 2, "trainer.accelerator": "cpu", "trainer.strategy": "ddp"}
    command = ["-m", "sparsefuse", "test", finished / "last.ckpt", "--work-dir", tmp_path, *words(overrides)]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    shared = json.loads((tmp_path / "metrics.json").read_text())
    assert (shared["points"], shared["rooms"]) == (metrics["points"], 3)
    assert shared["miou"] == pytest.approx(metrics["miou"], abs=1e-3)


def test_preprocessing_cannot_be_changed_under_a_checkpoint(finished, tmp_path):
    with pytest.raises(sf.InputError, match=r"preprocess\.size is fixed by the checkpoint at 2\.0, not 3"):
        run.test(finished / "last.ckpt", tmp_path, {"preprocess.size": 3})
    with pytest.raises(sf.InputError, match=r"model\.neighbors is fixed"):
        train(finished, {"model.neighbors": 4, "optimizer.lr": 0.02}, resume=True)


def test_class_order_cannot_be_changed_under_a_checkpoint(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(sf.data.GeneratedRooms, "classes", sf.data.GeneratedRooms.classes[::-1])
    with pytest.raises(sf.InputError, match="the checkpoint's classes are"):
        run.test(finished / "last.ckpt", tmp_path)


def test_a_new_run_never_overwrites_an_earlier_one(finished, tmp_path, monkeypatch):
    for start in (lambda: train(finished), lambda: run.test(finished / "best.ckpt", finished)):
        with pytest.raises(sf.InputError, match="already holds a run"):
            start()
    with claim(tmp_path / "busy", resume=False), pytest.raises(sf.InputError, match="in use by another run"):
        train(tmp_path / "busy")
    monkeypatch.chdir(tmp_path)
    quick = {"trainer.limit_val_batches": 0}
    for steps in (1, 2):
        train(None, {**quick, "trainer.max_steps": steps})
    assert sorted(os.listdir("work_dirs")) == ["pvc_sparse_demo", "pvc_sparse_demo-2"]
    assert train(None, {**quick, "trainer.max_steps": 3}, resume=True)["resumed_from_step"] == 2


STEADY = {
    "freeze_norms": 0,
    "schedule": {"type": "StepDecay", "epochs": 1},
    "trainer.limit_val_batches": 0,
    "trainer.max_epochs": 3,
}


@pytest.mark.parametrize("stop", [3, 4], ids=["between epochs", "inside an epoch"])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, stop):
    train(tmp_path / "whole", STEADY)
    train(tmp_path / "parts", {**STEADY, "trainer.max_steps": stop})
    metrics = train(tmp_path / "parts", STEADY, resume=True)
    assert (metrics["resumed_from_step"], metrics["step"]) == (stop, 9)
    assert all(map(torch.equal, weights(tmp_path / "whole"), weights(tmp_path / "parts")))


def test_resuming_a_finished_run_changes_nothing(tmp_path):
    first, before = train(tmp_path), weights(tmp_path)
    assert train(tmp_path, resume=True) == {**first, "resumed_from_step": 6}
    assert all(map(torch.equal, before, weights(tmp_path)))


@pytest.mark.parametrize("engine", ["spconv", "minkowski"], indirect=True)
def test_a_run_resumes_on_another_engine(tmp_path, engine):
    train(tmp_path / "whole", {**STEADY, "trainer.max_steps": 4})
    train(tmp_path / "parts", {**STEADY, "trainer.max_steps": 3})
    train(tmp_path / "parts", {**STEADY, "trainer.max_steps": 4, "model.engine": engine}, resume=True)
    assert {part.name for part in sf.engines.engines_of(sf.load(tmp_path / "parts/last.ckpt"))} == {engine}
    for whole, parts in zip(weights(tmp_path / "whole"), weights(tmp_path / "parts"), strict=True):
        torch.testing.assert_close(whole, parts, atol=1e-4, rtol=0)


def test_trained_on_minkowski_it_runs_on_the_others(tmp_path):
    require("MinkowskiEngine")
    require("spconv")
    train(tmp_path, {"model.engine": "minkowski", "trainer.limit_val_batches": 0})
    model = sf.load(tmp_path / "last.ckpt")
    points = random_points([900, 400], model.in_channels)
    assert {engine.name for engine in sf.engines.engines_of(model)} == {"minkowski"}
    for engine in ("native", "spconv"):
        close(sf.load(tmp_path / "last.ckpt", engine)(points).logits, model(points).logits, 1e-5)


def test_mixed_precision_with_loader_workers(tmp_path, device):
    changes = {"trainer.accelerator": device.type, "trainer.enable_progress_bar": True, "loader.workers": 1}
    main(["train", "pvc_sparse_demo", "--amp", "--work-dir", str(tmp_path), *words({**TINY, **changes})])
    is_mixed = sf.load_config(tmp_path / "config.py").trainer.precision.endswith("16-mixed")
    assert is_mixed == (device.type == "cuda" or sf.ops.dispatch.has_fast_bfloat16())
    assert all(value.isfinite().all() and value.dtype != torch.bfloat16 for value in weights(tmp_path))


def test_the_unet_trains_on_whole_rooms(tmp_path):
    network = {"encoder": [8, 8], "decoder": [8], "depths": [1], "voxel_size": 0.2, "num_classes": 9}
    overrides = {f"model.{key}": value for key, value in network.items()}
    overrides |= {"data": {"type": "GeneratedRooms", "train_rooms": 4, "density": 30}, "optimizer.lr": 0.03}
    assert run.train("minkunet_s3dis", tmp_path, overrides={**overrides, "trainer.max_steps": 25})["oa"] > 0.7


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda good, path: path.write_bytes(good.read_bytes()[:5000]), "is cut off"),
        (lambda good, path: path.write_text("hello"), "is not a checkpoint"),
        (lambda good, path: torch.save(Trap(), path), "holds more than plain data"),
        (lambda good, path: torch.save({"state_dict": {}}, path), "is not a sparsefuse checkpoint"),
        (lambda good, path: torch.save({"sparsefuse": {"format_version": 2}}, path), "upgrade sparsefuse"),
    ],
)
def test_unusable_checkpoints(finished, tmp_path, monkeypatch, make, message):
    monkeypatch.chdir(tmp_path)
    make(finished / "last.ckpt", tmp_path / "bad.ckpt")
    with pytest.raises(sf.InputError, match=message):
        sf.load("bad.ckpt")
    assert not (tmp_path / "sprung").exists()
