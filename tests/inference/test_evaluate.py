import csv
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional import classification as oracle

import sparsefuse as sf
from sparsefuse.cli import main
from sparsefuse.inference.evaluation import evaluate
from sparsefuse.io import Scan
from tests.inference.conftest import predict


def write(path, truth, prediction, **fields):
    fields = {"classification": np.uint8(truth), "prediction": np.uint8(prediction), **fields}
    sf.io.write(path, Scan(np.zeros((len(truth), 3)), fields=fields))


@given(seed=st.integers(0, 999))
def test_pooled_scores_are_those_of_torchmetrics(tmp_path_factory, seed):
    folder, (truth, prediction) = tmp_path_factory.mktemp("scans"), np.random.default_rng(seed).integers(2, 7, (2, 400))
    write(folder / "a.laz", truth[:300], prediction[:300]), write(folder / "b.ply", truth[300:], prediction[300:])
    scores, tensors = evaluate([folder]), (torch.tensor(prediction - 2), torch.tensor(truth - 2), 5)
    for key, name in {"iou": "jaccard_index", "precision": "precision", "recall": "recall", "f1": "f1_score"}.items():
        expected = getattr(oracle, f"multiclass_{name}")(*tensors, average="none")
        assert [row[key] for row in scores["per_class"].values()] == pytest.approx(expected.tolist(), abs=1e-6)
    assert scores["confusion"]["counts"] == oracle.multiclass_confusion_matrix(*tensors).tolist()
    assert [own["oa"] for own in scores["files"].values()] == [
        (truth == prediction)[rows].mean() for rows in np.split(np.arange(400), [300])
    ]


def test_merged_ignored_withheld_and_unlabelled_points(tmp_path):
    truth, prediction = [2, 2, 3, 4, 9, 1, 7, 2, 6], [2, 1, 5, 5, 2, 2, 1, 1, 6]
    write(
        tmp_path / "a.las",
        truth,
        prediction,
        confidence=np.float32([1, 0, 1, 1, 1, 1, 0, 0, 1]),
        withheld=np.arange(9) == 7,
    )
    scores = evaluate([tmp_path], merge={5: [3, 4]})
    assert {code: row["iou"] for code, row in scores["per_class"].items()} == {"2": 1 / 3, "5": 1, "6": 1, "9": 0}
    assert (scores["points"], scores["unlabelled_points"], scores["ignored"]) == (6, 1, [0, 1, 7, 18])
    assert evaluate([tmp_path], merge={5: [3, 4]}, ignore=[1, 7, 9])["miou"] == pytest.approx(2.5 / 3)


def test_classes_that_are_numbered_from_zero_are_all_scored(tmp_path):
    write(tmp_path / "a.las", [0, 1, 2, 7], [0, 1, 7, 7])
    scores = evaluate([tmp_path])
    assert scores["points"] == 4 and not scores["per_class"]["2"]["name"]


def test_the_command_writes_json_and_csv(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write("=[b]a.laz", [2, 3, 6], [2, 5, 2]), write("b.csv", [6], [6])
    main(["evaluate", "=[b]a.laz", "b.csv", "--merge", "5=3,4", "--json", "s.json", "--csv", "s.csv"])
    out = capsys.readouterr().out
    assert "mIoU 66.7, overall accuracy 75.0, on 4 points" in out and "=[b]a.laz" in out and "6 building" in out
    assert json.loads((tmp_path / "s.json").read_text())["files"]["b.csv"]["miou"] == 1
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    assert [row["file"] for row in rows] == [""] * 3 + ["./=[b]a.laz"] * 3 + ["b.csv"] and rows[0]["precision"] == "0.5"
    with pytest.raises(SystemExit, match="is an input"):
        main(["evaluate", "b.csv", "--csv", "b.csv"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--truth", "Prediction"], "cannot be scored against itself"),
        (["--truth", "clasification"], "unknown field 'clasification'; did you mean 'classification'"),
        (["--truth", "gps_time"], "must hold whole numbers"),
        (["--merge", "5=3", "4=3"], "3 is in two of"),
        (["--merge", "vegetation"], "takes groups such as"),
        (["--ignore", "2"], "nothing to score"),
    ],
)
def test_what_cannot_be_scored(tmp_path, words, message):
    write(tmp_path / "a.las", [2], [2], gps_time=[0.5])
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", str(tmp_path), *words])


def test_our_own_classification_is_no_truth(checkpoint, tile, tmp_path):
    predict(checkpoint, tile, "-o", tmp_path / "plain.laz")
    predict(checkpoint, tile, "-o", tmp_path / "classified.laz", "--classify")
    moved = (tmp_path / "classified.laz").rename(tmp_path / "moved.laz")
    with pytest.raises(sf.InputError, match=r"written by predict.*--truth original_classification"):
        evaluate([moved])
    honest = evaluate([moved], "original_classification")["miou"]
    assert (
        0.8 < honest == evaluate([tmp_path / "plain.laz"])["miou"] <= evaluate([moved], is_corrected=True)["miou"] == 1
    )

    scan = sf.io.read(tile)
    sf.io.write(tmp_path / "bare.csv", Scan(scan.xyz, fields={"intensity": scan.fields["intensity"]}))
    predict(checkpoint, tmp_path / "bare.csv", "-o", tmp_path / "new.csv", "--classify")
    with pytest.raises(sf.InputError, match="written by predict"):
        evaluate([tmp_path / "new.csv"])
