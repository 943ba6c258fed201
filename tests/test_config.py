import runpy
from pathlib import Path

import pytest
import torch

import sparsefuse as sf
from sparsefuse.config import as_dict, as_source, parse_options
from sparsefuse.inference.tasks import build_task
from tests import downloads
from tests.conftest import require
from tests.oracles import random_points, same_gradients, unsettle

CONFIGS = sorted((Path(__file__).parents[1] / "configs").glob("[!_]*.py"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_shipped_config_takes_a_step(path, tmp_path):
    """On small files in its data set's own layout, through its own preprocessing and augmentations."""
    config = as_dict(sf.load_config(path))
    if config["model"].get("engine") == "spconv":
        require("spconv")
    assert config == as_dict(sf.load_config(path.stem))
    if "root" in config["data"]:
        config["data"]["root"] = str(downloads.WRITERS[config["data"]["type"]](tmp_path))
    for survey in config["data"].get("surveys") or ():
        (tmp_path / "train" / survey).mkdir()
    data = sf.build(config["data"])
    model = sf.build({**config["model"], **({"grids": [6, 4, 3, 2]} if "PVC" in config["model"]["type"] else {})})
    task = build_task(config, data.classes, model)
    task.check(data, model)
    task.load(data, ["train"])
    samples = task.training_samples(0)
    points, label = task.preprocess.collate([samples[0], samples[1]])
    loss = sf.build({**config["loss"], "weights": None})(model(points), label)
    loss.backward()
    sf.build(config["optimizer"], model.parameters()).step()
    assert loss > 0 and all(p.grad is not None and p.isfinite().all() for p in model.parameters())


def test_the_spconv_config_equals_native():
    require("spconv")
    require("torch_scatter")
    native, other = (sf.build(sf.load_config(name).model).eval() for name in ("pvc_sparse_s3dis", "pvc_spconv_s3dis"))
    assert {engine.name for engine in sf.engines.engines_of(other)} == {"spconv"}
    other.load_state_dict(unsettle(native).state_dict())
    points = random_points([500, 200])
    same_gradients(
        other(points).logits, list(other.parameters()), native(points).logits, list(native.parameters()), 2e-3
    )


def test_the_papers_recipe():
    config = sf.load_config("pvc_sparse_s3dis")
    assert as_dict(config.preprocess) == {
        "type": "Blocks",
        "size": 2,
        "padding": 0.5,
        "points": 8192,
        "features": ["color"],
    }
    assert (config.optimizer, config.loader.batch_size, config.data.val_areas) == (
        {"type": "Adam", "lr": 1e-3},
        16,
        [5],
    )
    schedule = sf.build(config.schedule)
    assert [schedule(epoch * 7, 7, 840) for epoch in (0, 19, 20, 119)] == [1, 1, 0.5, 0.5**5]


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_bases_merge_in_order(tmp_path):
    write(tmp_path / "parts/a.py", "_base_ = 'pvc_sparse_s3dis.py'\nmodel = dict(width=0.5, grids=(4, 2))")
    write(tmp_path / "parts/b.py", "model = dict(width=0.75)")
    child = """
import math
_base_ = ["parts/a.py", "parts/b.py"]
_rate = math.sqrt(0.25)
optimizer = dict(lr=_rate)
schedule = dict(_delete_=True, type="WarmupCosine")
"""
    config = sf.load_config(write(tmp_path / "child.py", child), {"model.fsm": False, "trainer.max_steps": 3})
    assert (config.model.width, list(config.model.grids), config.model.fsm) == (0.75, [4, 2], False)
    assert (config.optimizer, config.schedule) == ({"type": "Adam", "lr": 0.5}, {"type": "WarmupCosine"})
    assert config.trainer.max_steps == 3


def test_a_saved_config_keeps_text_as_text(tmp_path):
    root = 'it\'s "ü"\n#; import os'
    config = sf.load_config("pvc_sparse_s3dis", {"data.root": root})
    saved = tmp_path / "config.py"
    saved.write_text(as_source(config), encoding="utf-8")
    assert runpy.run_path(saved)["data"]["root"] == root
    assert sf.load_config(saved) == config


def test_option_values():
    words = [
        "a=1e-3",
        "b=false",
        "c=None",
        "d=[color,position]",
        "e=(1,2)",
        "f=/x y/a=b#c",
        "g=00:00:05:00",
        "h=16-mixed",
    ]
    values = [1e-3, False, None, ["color", "position"], (1, 2), "/x y/a=b#c", "00:00:05:00", "16-mixed"]
    assert list(parse_options(words).values()) == values


@pytest.mark.parametrize("name", ["2024_01_15", "1.10", "1e3", "0x10", "7"])
def test_a_folder_whose_name_looks_like_a_number(name):
    config = sf.load_config("sparsefuse_s3dis", parse_options([f"data.root={name}", "trainer.max_steps=10_000"]))
    assert (config.data.root, config.trainer.max_steps) == (name, 10_000)
    assert parse_options(["path=11", "loss.weights.path=2"]) == {"path": 11, "loss.weights.path": 2}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.engnie": "native"}, "unknown config key 'model.engnie'; did you mean 'model.engine'"),
        ({"modle.engine": "native"}, "unknown config key 'modle'; did you mean 'model'"),
        ({"loader.batchsize": 1}, "did you mean 'loader.batch_size'"),
        ({"augment.1.brightnes": 1}, "did you mean 'augment.1.brightness'"),
        ({"optimizer.learning_rate": 1}, "unknown config key 'optimizer.learning_rate'"),
        ({"model.type": "PVCSegmentor"}, "unknown model 'PVCSegmentor'; did you mean 'PVCSegmenter'"),
        ({"model.type": "Adam"}, "unknown model 'Adam'"),
        ({"model.width": "wide"}, "model.width should be a valid number, not 'wide'"),
        ({"model.sparse": "maybe"}, "model.sparse should be a valid boolean"),
        ({"data.val_areas": 5}, r"data.val_areas should be a list, such as \[5\]"),
        ({"loader.batch_size": 0}, "loader.batch_size should be greater than 0, not 0"),
        ({"preprocess.features": "color"}, r"preprocess.features should be a list, such as \['color'\]"),
        ({"model.grids": [8, 4.5]}, "model.grids should be a valid integer.*not 4.5"),
        ({"freeze_norms": 2}, "freeze_norms should be less than or equal to 1, not 2"),
        ({"evaluation.noise": float("nan")}, "evaluation.noise should be greater than or equal to 0"),
        ({"model": 3}, "model must be a dict with a 'type'"),
    ],
)
def test_mistakes_get_one_line(overrides, message):
    with pytest.raises(sf.InputError, match=message) as caught:
        sf.load_config("pvc_sparse_s3dis", overrides)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_base_ = 'c.py'", "is its own _base_"),
        ("_base_ = '../none.py'", "none.py' does not exist"),
        ("model = dict(", "does not run: SyntaxError"),
        ("optimiser = dict()", "did you mean 'optimizer'"),
    ],
)
def test_broken_files(tmp_path, text, message):
    with pytest.raises(sf.InputError, match=message):
        sf.load_config(write(tmp_path / "c.py", text))


def test_a_parts_values_are_converted_to_its_annotations_where_those_can_be_read():
    @sf.register("loss")
    def annotated(pair: tuple[int, float], table: torch.Tensor, note: "any text", sizes: list[int] = None):  # noqa: F722, RUF013
        return pair, table, note, sizes

    spec = {"type": "annotated", "pair": [2.0, 3], "table": [1], "note": 4, "sizes": None}
    assert repr(sf.build(spec)) == "((2, 3.0), [1], 4, None)"


def test_a_missing_argument_is_named():
    with pytest.raises(sf.InputError, match=r"PVCSegmenter: missing .* 'num_classes'"):
        sf.build({"type": "PVCSegmenter", "in_channels": 3})
