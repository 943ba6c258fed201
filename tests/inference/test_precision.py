"""When `predict` and `--amp` take bfloat16 on a CPU."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import sparsefuse as sf
from sparsefuse.data import Blocks, Room
from sparsefuse.inference.precision import labels_agree
from sparsefuse.inference.predictor import Predictor
from sparsefuse.models import Prediction
from sparsefuse.training import run

CHECKPOINT = Path(__file__).parents[1] / "fixtures/format_1.ckpt"
BLOCKS = Blocks(size=4, padding=0, points=4000, features=["position"])
COORD = np.random.default_rng(0).random((100_000, 3)) * [20, 20, 1]


def split_at(height):
    return Predictor(lambda points: Prediction.single(torch.eye(2)[(points.coord[:, 2] > height).long()]), BLOCKS)


@pytest.mark.parametrize(("shift", "agree"), [(0, True), (0.0002, True), (0.0012, False), (0.1, False)])
def test_the_probes_allow_one_label_in_a_thousand(shift, agree):
    assert labels_agree(split_at(0.5), split_at(0.5 + shift), Room.from_arrays("scan", COORD, None, 0)) == agree


@pytest.mark.parametrize(
    ("dtype", "is_large", "is_fast", "agree", "expected"),
    [
        ("auto", True, True, True, "bfloat16"),
        ("auto", True, True, False, "float32"),
        ("auto", True, False, True, "float32"),
        ("auto", False, True, True, "float32"),
        ("float32", True, True, True, "float32"),
    ],
)
def test_the_type_that_labels_a_scan(dtype, is_large, is_fast, agree, expected, monkeypatch):
    scan, rgb = COORD[:3000] / [5, 5, 1], np.random.default_rng(0).integers(256, size=(3000, 3), dtype=np.uint8)
    results = {
        own: sf.predict(CHECKPOINT, scan, rgb, device="cpu", unit="m", dtype=own) for own in ("float32", "bfloat16")
    }
    assert not np.array_equal(results["float32"].confidence, results["bfloat16"].confidence)
    np.testing.assert_allclose(results["float32"].confidence, results["bfloat16"].confidence, atol=0.05)
    monkeypatch.setattr("sparsefuse.inference.precision._MIN_WINDOWS", 0 if is_large else 10**6)
    monkeypatch.setattr("sparsefuse.inference.precision._MIN_POINTS", 0)
    monkeypatch.setattr("sparsefuse.inference.precision.has_fast_bfloat16", lambda: is_fast)
    monkeypatch.setattr("sparsefuse.inference.precision._ALLOWED", 9 if agree else -1)
    labels = sf.predict(CHECKPOINT, scan, rgb, device="cpu", unit="m", dtype=dtype)
    assert np.array_equal(labels.confidence, results[expected].confidence)


def test_an_unknown_type_is_refused():
    with pytest.raises(sf.InputError, match="did you mean 'bfloat16'"):
        sf.Labeller(CHECKPOINT, dtype="bfloat")


def test_batches_side_by_side_change_no_bit(two_threads):
    labeller, scan = sf.Labeller(CHECKPOINT, "cpu", unit="m"), COORD[:20_000] / [2, 2, 1]
    labeller.predictor = replace(labeller.predictor, settings=replace(labeller.predictor.settings, batch_size=2))
    assert labeller.predictor.max_threads > 1
    together = labeller(scan, rgb := (COORD[:20_000] * 12).astype(np.uint8))
    torch.set_num_threads(1)
    assert np.array_equal(labeller(scan, rgb).confidence, together.confidence)


@pytest.mark.parametrize(("is_fast", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_amp_is_bfloat16_only_where_that_is_faster(is_fast, precision, monkeypatch, tmp_path):
    monkeypatch.setattr(run, "has_fast_bfloat16", lambda: is_fast)
    short = {"trainer.max_steps": 2, "trainer.limit_val_batches": 0, "trainer.accelerator": "cpu"}
    run.train("pvc_sparse_demo", tmp_path / "run", amp=True, overrides=short)
    assert sf.load_config(tmp_path / "run/config.py").trainer.precision == precision
