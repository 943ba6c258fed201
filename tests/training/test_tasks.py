import json

import numpy as np
import pytest
import torch

import sparsefuse as sf
from sparsefuse.cli import main
from sparsefuse.config import as_dict
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.tasks import PartSegmentation
from sparsefuse.models import Prediction
from sparsefuse.training import run
from tests import downloads

TINY = {"data.points": 128, "preprocess.points": 64, "loader.batch_size": 4, "trainer.enable_progress_bar": False}
TINY |= {"model.width": 0.0625, "model.samples": [16, 4, 1], "model.neighbors": [4, 4, 4], "trainer.accelerator": "cpu"}


def train(root, name, steps, **options):
    overrides = {**TINY, "data.root": root, "trainer.max_steps": steps, "schedule": {"type": "StepDecay"}}
    return run.train("apcf_modelnet10_small", root / name, overrides=overrides, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = downloads.modelnet(tmp_path_factory.mktemp("shapes"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARSEFUSE_CACHE", str(root / ".cache"))
        return root, train(root, "run", 60)


def test_a_classifier_learns_and_prints_its_classes(trained, capsys):
    root, metrics = trained
    assert (metrics["oa"], metrics["macc"], metrics["shapes"]) == (1, 1, 6)
    main(["predict", str(root / "run/best.ckpt"), str(root / "ModelNet/chair/test"), str(root / "ModelNet/bed/test")])
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == ["chair"] * 3 + ["bed"] * 3


def test_a_stray_point_does_not_shrink_a_shape(trained):
    labeller = sf.Labeller(trained[0] / "run/best.ckpt")
    shape = np.random.default_rng(0).normal(size=(2000, 3))
    shape /= np.linalg.norm(shape, axis=1, keepdims=True)
    assert labeller(np.r_[shape, [[40, 0, 9]]]) == labeller(shape)


def test_noise_lowers_the_score_the_same_at_any_batch_size(trained, tmp_path):
    for size in (1, 4):
        options = ["--work-dir", str(tmp_path / str(size)), "--cfg-options", f"evaluation.batch_size={size}"]
        main(["test", str(trained[0] / "run/last.ckpt"), "--noise", "3", *options])
    one, four = (json.loads((tmp_path / size / "metrics.json").read_text()) for size in "14")
    assert one == four and one["noise"] == 3 and one["oa"] < 1


def test_dropout_resumes_exactly(tmp_path):
    root = downloads.modelnet(tmp_path)
    train(root, "whole", 4), train(root, "parts", 2), train(root, "parts", 4, resume=True)
    whole, parts = (sf.load(root / name / "last.ckpt").state_dict().values() for name in ("whole", "parts"))
    assert all(map(torch.equal, whole, parts))


def test_part_scores(tmp_path):
    """The model likes an aeroplane's part best of all, and then each category's first."""
    config = as_dict(sf.load_config("pvc_shapenetpart", {"data.root": downloads.shapenetpart(tmp_path)}))
    task = PartSegmentation(config, sf.data.ShapeNetPart.classes)
    task.load(sf.build(config["data"]), ["val"])
    task.reset()
    task.score(
        Predictor(lambda points: Prediction.single(-torch.arange(50.0).expand(len(points), 50) / 9), task.preprocess), 0
    )
    result = task.result()
    skateboard, tables = (1 / 3 + 0 + 0) / 3, [(31 / 61 + 0 + 1) / 3, 1]
    assert result["instance_miou"] == pytest.approx((skateboard + sum(tables)) / 3)
    assert result["class_miou"] == pytest.approx((skateboard + sum(tables) / 2) / 2)
    assert (result["shapes"], result["points"], list(result["per_category"])) == (3, 183, ["skateboard", "table"])


def test_part_segmentation_from_training_to_prediction(tmp_path):
    changes = {"data.root": downloads.shapenetpart(tmp_path), "model.width": 0.0625, "trainer.max_steps": 2}
    metrics = run.train("pvc_shapenetpart", tmp_path / "run", overrides=changes)
    assert torch.load(tmp_path / "run/best.ckpt")["sparsefuse"]["score"] == metrics["instance_miou"]
    labels = sf.predict(tmp_path / "run/last.ckpt", tmp_path / "04379243/test1.txt").prediction
    assert len(labels) == 61 and any(set(labels) <= set(parts) for parts in sf.data.ShapeNetPart.parts.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.type": "APCFSegmenter"}, "ModelNet40 labels each shape, and APCFSegmenter does not"),
        ({"preprocess.type": "Blocks"}, "ModelNet40 needs preprocess.type='Shapes'"),
    ],
)
def test_parts_that_do_not_go_together(tmp_path, changes, message):
    with pytest.raises(sf.InputError, match=message):
        run.train(
            "apcf_modelnet40",
            tmp_path,
            overrides={"data.root": downloads.modelnet(tmp_path), "model.width": 0.05, **changes},
        )
