"""A plugin adds a per-point attribute, a task and a data set, and the package knows none of their names."""

import numpy as np
import pytest

import sparsefuse as sf
from sparsefuse.cli import main
from sparsefuse.inference.tasks import SemanticSegmentation
from sparsefuse.training import run


def survey(seed):
    """A flat field whose classes only the two-column attribute `waveform` tells apart."""
    rng = np.random.default_rng(seed)
    label = rng.integers(2, size=1500)
    return rng.random((1500, 3)) * [9, 9, 0.1], label, np.c_[5 + label, 6 - label] + rng.normal(0, 0.05, (1500, 2))


@sf.register("feature")
@sf.data.feature(width=1, inputs=["waveform"])
def waveform_slope(sample):
    return sample.waveform[:, :1] - sample.waveform[:, 1:]


@sf.register("feature")
def undeclared_tint(sample):
    return sample.color[:, :2]


@sf.register("feature")
@sf.data.feature(width=2)
def too_narrow(sample):
    return sample.coord[:, :1]


def read_survey(file):
    with np.load(file) as arrays:
        for rows in (slice(900), slice(900, None)):
            fields = {"waveform": arrays["waveform"][rows]}
            yield sf.data.make_cloud(str(file), arrays["coord"][rows], label=arrays["kind"][rows], fields=fields)


@sf.register("dataset")
class Surveys(sf.data.RoomDataset):
    classes = ("dry", "wet")

    def __init__(self, root):
        self.root = root

    def rooms(self, split):
        return sf.data.cached_rooms([sf.data.RoomSource(split, [f"{self.root}/{split}.npz"], read_survey)])


@sf.register("task")
class CountingTask(SemanticSegmentation):
    predicted = 0

    def result(self, device="cpu"):
        return super().result(device) | {"errors": int(np.flipud(self.totals["confusion"]).trace())}

    def predict(self, *args):
        CountingTask.predicted += 1
        return super().predict(*args)


TINY = {
    "model.channels": [8, 8],
    "model.depths": [0, 0],
    "preprocess.points": 1500,
    "preprocess.spacing": 0.0,
    "preprocess.features": ["waveform_slope"],
}
TINY |= {"trainer.max_steps": 40, "trainer.enable_progress_bar": False, "optimizer.lr": 0.05, "loader.batch_size": 1}
TINY |= {"augment": [{"type": "RandomDropout"}, {"type": "RandomRotate"}, {"type": "Mix3D"}]}


@pytest.fixture
def root(tmp_path):
    for seed, split in enumerate(("train", "val")):
        coord, kind, waveform = survey(seed)
        np.savez(tmp_path / f"{split}.npz", coord=coord, kind=kind, waveform=waveform)
    return tmp_path


@pytest.mark.parametrize("reader", ["its own", "LabelledScans"])
def test_the_attribute_reaches_its_feature_in_training_scoring_and_prediction(root, reader):
    data = {"type": "Surveys", "root": str(root)}
    if reader == "LabelledScans":
        for split in ("train", "val"):
            sf.io.write(root / split / "a.npy", sf.io.read(root / f"{split}.npz"))
        data |= {"type": "LabelledScans", "label": "kind", "classes": {"dry": 0, "wet": 1}}
    metrics = run.train(
        "sparsefuse_airborne_small", root / "run", overrides={**TINY, "data": data, "task.type": "CountingTask"}
    )
    assert metrics["oa"] > 0.99 and metrics["errors"] == round(1500 * (1 - metrics["oa"]))
    assert run.test(root / "run/last.ckpt")["errors"] == metrics["errors"]

    coord, kind, waveform = survey(7)
    sf.io.write(root / "new.pcd", sf.io.Scan(coord, fields={"Waveform": waveform}))
    before = CountingTask.predicted
    main(["predict", str(root / "run/last.ckpt"), str(root / "new.pcd"), "-o", str(root / "out.npy")])
    assert (sf.io.read(root / "out.npy").fields["prediction"] == kind).mean() > 0.99
    assert CountingTask.predicted == before + 1
    with pytest.raises(sf.InputError, match="needs the field 'waveform', which the scan does not have"):
        sf.predict(root / "run/last.ckpt", coord)


def test_data_without_the_attribute_is_refused_before_training(tmp_path):
    with pytest.raises(sf.InputError, match="field 'waveform', which room generated_3 does not have"):
        run.train(
            "pvc_sparse_demo", tmp_path, overrides={"preprocess.features": ["waveform_slope"], "model.in_channels": 1}
        )


def test_an_input_that_no_feature_declares_is_missed_before_training(root):
    overrides = {**TINY, "data": {"type": "Surveys", "root": str(root)}, "preprocess.features": ["undeclared_tint"]}
    with pytest.raises(sf.InputError, match="the points have no 'color'"):
        run.train("sparsefuse_airborne_small", root / "run", overrides=overrides)
    assert not (root / "run").exists()


def test_a_feature_that_declares_nothing_is_measured_and_one_that_declares_is_held_to_it():
    blocks = sf.data.Blocks(features=["undeclared_tint", "height"])
    assert blocks.channels == 10 and blocks.inputs == ((), ("color", "normal"))
    sample = sf.data.Cloud(coord=np.zeros((4, 3), np.float32))
    with pytest.raises(sf.InputError, match="the points have no 'color'"):
        blocks.to_points([sample])
    with pytest.raises(sf.InputError, match=r"'too_narrow' must have the shape \[4, 2\], not \[4, 1\]"):
        sf.data.Blocks(features=["too_narrow"]).to_points([sample])
