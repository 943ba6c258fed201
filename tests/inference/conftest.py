"""A tiny airborne model, trained once."""

import pytest

import sparsefuse as sf
from sparsefuse.cli import main
from sparsefuse.training import run
from tests import downloads

TINY = {"model.channels": [8, 8], "model.depths": [0, 0], "model.voxel_size": 1.0, "preprocess.size": 10.0}
TINY |= {"preprocess.padding": 1.0, "preprocess.points": 500, "preprocess.fields": ["intensity"], "optimizer.lr": 0.03}
TINY |= {"data.classes": {"ground": 2, "tree": [5, 4], "building": 6}, "data.ignore": [1, 0]}
TINY |= {"trainer.max_steps": 60, "trainer.enable_progress_bar": False, "trainer.accelerator": "cpu"}


def train(root, name="run", **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return run.train("sparsefuse_airborne_small", root / name, overrides={**TINY, "data.root": root, **changes})


def predict(*words):
    main(["predict", *map(str, words), "--device", "cpu"])


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    root = downloads.lidar(tmp_path_factory.mktemp("lidar"), 3000)
    return root, train(root, data__cache=root / ".cache")


@pytest.fixture(scope="session")
def checkpoint(trained):
    return trained[0] / "run/last.ckpt"


@pytest.fixture(scope="session")
def labeller(checkpoint):
    return sf.Labeller(checkpoint, "cpu")


@pytest.fixture
def tile(tmp_path):
    downloads.terrain(seed=9).write(downloads.made(tmp_path / "in/tile.laz"))
    return tmp_path / "in/tile.laz"
