import numpy as np
import pytest

import sparsefuse as sf
from sparsefuse.data import ScanNet
from sparsefuse.training import run
from tests import downloads

BENCHMARK_IDS = [*range(1, 13), 14, 16, 24, 28, 33, 34, 36, 39]
TINY = {"model.width": 0.125, "model.filters": 2, "model.samples": [16, 8, 4, 2], "model.neighbors": [4] * 4}
TINY |= {"trainer.max_steps": 1, "evaluation.votes": 2, "trainer.enable_progress_bar": False}


def in_order(room):
    return room.records[room.index.argsort()]


def test_raw_scans(tmp_path):
    data, (xyz, rgb, ids) = ScanNet(downloads.scannet(tmp_path)), downloads.scannet_scene()
    (train,), (val,) = data.rooms("train"), data.rooms("val")
    assert (train.name, val.name, data.label_values) == ("scene0000_00", "scene0011_01", BENCHMARK_IDS)
    points = in_order(val)
    assert points["label"].tolist() == [BENCHMARK_IDS.index(id) if id in BENCHMARK_IDS else -1 for id in ids]
    assert np.array_equal(points["color"], rgb)
    np.testing.assert_allclose(points["coord"], xyz - xyz.min(0), atol=1e-6)  # without axisAlignment
    assert "1 of the 312 official" in data.coverage(1)


def test_pointcepts_layout_gives_the_same_rooms(tmp_path):
    raw, (xyz, rgb, _) = (
        in_order(ScanNet(downloads.scannet(tmp_path / "raw")).rooms("val")[0]),
        downloads.scannet_scene(),
    )
    arrays = {"coord": xyz, "color": np.uint8(rgb), "segment20": raw["label"], "normal": xyz * 0 + [0, 0, 1]}
    for name, array in arrays.items():
        np.save(downloads.made(tmp_path / "pointcept" / "val" / "scene0001_00" / f"{name}.npy"), array)
    points = in_order(ScanNet(tmp_path / "pointcept").rooms("val")[0])
    assert all(np.array_equal(points[name], raw[name]) for name in ("coord", "color", "label"))
    assert (points["normal"] == [0, 0, 1]).all()


def test_a_split_file_goes_before_the_official_split(tmp_path):
    (downloads.scannet(tmp_path) / "scannetv2_val.txt").write_text("scene0000_00\r\n\r\n")
    assert [room.name for room in ScanNet(tmp_path).rooms("val")] == ["scene0000_00", "scene0011_01"]


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(sf.InputError, match="ScanNet not found"):
        ScanNet(tmp_path)
    labels = downloads.scannet(tmp_path) / "scans/scene0011_01/scene0011_01_vh_clean_2.labels.ply"
    labels.write_bytes(labels.read_bytes()[:-500])
    with pytest.raises(sf.InputError, match=r"labels\.ply': it is cut off"):
        ScanNet(tmp_path).rooms("val")
    labels.unlink()
    with pytest.raises(sf.InputError, match=r"has no scene0011_01_vh_clean_2\.labels\.ply"):
        ScanNet(tmp_path).rooms("val")


def test_files_for_the_benchmark_server(tmp_path):
    root = downloads.scannet(tmp_path / "data")
    metrics = run.train("apcf_scannet", tmp_path / "run", overrides={**TINY, "data.root": root})
    assert metrics["points"] == 80 and len(metrics["absent_classes"]) == 16
    assert "miou" not in run.test(tmp_path / "run/last.ckpt", tmp_path / "out", {"data.split": "test"})
    lines = (tmp_path / "out/submission/scene0707_00.txt").read_text().splitlines()
    labels = sf.predict(tmp_path / "run/last.ckpt", root / "scans_test/scene0707_00/scene0707_00_vh_clean_2.ply")
    assert list(map(int, lines)) == labels.prediction.tolist() and set(labels.prediction) <= set(BENCHMARK_IDS)


def test_an_export_is_in_the_meshes_order(tmp_path):
    data = ScanNet(downloads.scannet(tmp_path))
    data.export(data.rooms("val")[0], np.array([19, 0, 12]), tmp_path)
    assert (tmp_path / "submission/scene0011_01.txt").read_text() == "39\n1\n14\n"
