import os
import re
import shutil
import subprocess
import sys

import laspy
import numpy as np
import pyproj
import pytest
import torch
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import sparsefuse as sf
from sparsefuse.cli import main
from sparsefuse.inference.picture import palette, palette_for, save_confusion, save_picture
from sparsefuse.io import Scan
from sparsefuse.training import run
from tests import downloads
from tests.conftest import require
from tests.inference.conftest import predict, train


def test_predict_agrees_with_the_score_in_the_users_own_values(trained, labeller):
    root, metrics = trained
    scan = sf.io.read(root / "val/tile2.laz")
    labels, truth = labeller(scan), scan.fields["classification"]
    assert set(labels.prediction) == {2, 5, 6} and 1 / 3 <= labels.confidence.min() <= labels.confidence.max() <= 1
    assert metrics["oa"] > 0.95 and (labels.prediction == truth)[truth != 1].mean() == pytest.approx(
        metrics["oa"], abs=2e-3
    )
    assert {"prediction.png", "confusion.png"} <= set(os.listdir(root / "run"))


@pytest.mark.parametrize(("point_format", "version"), [(1, "1.2"), (8, "1.4")])
def test_a_labelled_laz_differs_only_by_the_new_fields(checkpoint, labeller, tmp_path, point_format, version):
    tile = downloads.terrain(origin=(7e5, 6.2e6, 40), point_format=point_format, version=version)
    tile.header.add_crs(pyproj.CRS(2154))
    tile.header.vlrs.append(laspy.VLR("survey", 7, record_data=b"kept"))
    tile.write(tmp_path / "a.laz")
    predict(checkpoint, tmp_path / "a.laz", "-o", tmp_path / "b.laz", "--memory", 0.0008)
    before, after = laspy.read(tmp_path / "a.laz"), laspy.read(tmp_path / "b.laz")
    assert after.points.array.dtype.names == (*before.points.array.dtype.names, "prediction", "confidence")
    assert all(
        np.array_equal(after.points.array[name], before.points.array[name]) for name in before.points.array.dtype.names
    )
    assert all(
        np.array_equal(getattr(after.header, key), getattr(before.header, key))
        for key in ("scales", "offsets", "mins", "version")
    )
    assert (
        after.header.parse_crs().to_epsg() == 2154 and after.header.vlrs.get_by_id("survey")[0].record_data == b"kept"
    )
    assert np.array_equal(after.prediction, labeller(tmp_path / "a.laz").prediction)
    assert sorted(os.listdir(tmp_path)) == [".b.laz.json", "a.laz", "b.laz", "b.laz.png"]


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".csv", ".npy", ".las"])
def test_every_format_gives_the_same_labels(checkpoint, labeller, tile, tmp_path, suffix):
    scan = sf.io.read(tile)
    scan.fields["confidence"] = np.arange(len(scan), dtype=np.int32)
    sf.io.write(tmp_path / f"a{suffix}", scan)
    predict(checkpoint, tmp_path / f"a{suffix}", "-o", tmp_path / "out")
    after, expected = sf.io.read(tmp_path / f"out/a{suffix}"), labeller(tile)
    assert np.array_equal(after.xyz, scan.xyz) and np.array_equal(after.fields["prediction"], expected.prediction)
    np.testing.assert_allclose(after.fields["confidence"], expected.confidence, atol=1e-5)
    assert np.array_equal(after.fields["original_confidence"], scan.fields["confidence"])


def test_neither_the_place_nor_the_budget_changes_a_label(checkpoint, labeller):
    tile = downloads.terrain(side=60, count=18_000)
    near = labeller(tile.xyz, intensity=tile.intensity)
    far = sf.predict(
        checkpoint, tile.xyz + np.array([5e5, 5.4e6, 300]), fields={"intensity": tile.intensity}, device="cpu"
    )
    small = sf.Labeller(checkpoint, "cpu", memory=0.0015)
    assert small.task.max_points(small.memory) < len(tile.xyz) / 2
    for other in (far, small(tile.xyz, intensity=tile.intensity)):
        assert np.array_equal(other.prediction, near.prediction)
        np.testing.assert_allclose(other.confidence, near.confidence, atol=1e-3)


def test_a_stray_point_at_the_origin_changes_no_label_and_one_past_the_limit_is_refused(labeller):
    tile = downloads.terrain(origin=(5e5, 9.4e6, 0))
    xyz, intensity = np.r_[tile.xyz, [[0, 0, 0]]], np.r_[tile.intensity, 0]
    labels = labeller(xyz, intensity=intensity)
    assert np.array_equal(labels.prediction, [*labeller(tile.xyz, intensity=tile.intensity).prediction, 1])
    assert labels.confidence[-1] == 0
    xyz[0] = 1e30
    with pytest.raises(sf.InputError, match="it has a stray point"):
        labeller(xyz, intensity=intensity)


def test_rows_without_coordinates_keep_their_place_and_get_the_ignore_label(labeller):
    tile = downloads.terrain()
    xyz = tile.xyz.copy()
    xyz[::7, 1] = np.nan
    labels = labeller(torch.from_numpy(xyz), intensity=tile.intensity)
    assert set(labels.prediction[::7]) == {1} and not labels.confidence[::7].any()
    assert (labels.prediction == tile.classification)[np.isfinite(xyz[:, 1])].mean() > 0.9


def test_units(checkpoint, labeller, tmp_path):
    tile = downloads.terrain()
    expected, fields = labeller(tile.xyz, intensity=tile.intensity).prediction, {"intensity": tile.intensity}
    for factor in (1000, 100, 0.001):
        with pytest.raises(sf.InputError, match="give its unit with --unit"):
            labeller(tile.xyz * factor, **fields)
    assert np.array_equal(
        sf.predict(checkpoint, tile.xyz * 1000, fields=fields, unit="mm", device="cpu").prediction, expected
    )
    sf.io.write(tmp_path / "feet.las", Scan(tile.xyz / 0.3048, fields=fields, crs=pyproj.CRS(2992).to_wkt()))
    assert (labeller(tmp_path / "feet.las").prediction == expected).mean() > 0.999


def test_what_a_scan_lacks_is_named(labeller, tmp_path):
    with pytest.raises(sf.InputError, match="needs the field 'intensity', which the scan does not have"):
        labeller(np.zeros((5, 3)))
    sf.io.write(tmp_path / "none.pcd", Scan(np.empty((0, 3))))
    with pytest.raises(sf.InputError, match=r"none\.pcd' has no points"):
        labeller(tmp_path / "none.pcd")


@pytest.mark.parametrize(
    "config", ["pvc_sparse_s3dis_small", "minkunet_s3dis", "apcf_s3dis_small", "pointconv_s3dis_small"]
)
def test_every_model_predicts_and_asks_for_its_colour(config, tmp_path):
    narrow = (
        {"model.encoder": [4, 4], "model.decoder": [4], "model.depths": [0]}
        if "unet" in config
        else {"model.width": 0.06}
    )
    changes = {"data.root": downloads.s3dis(tmp_path), "trainer.max_steps": 1, "trainer.limit_val_batches": 0}
    run.train(config, tmp_path / "run", overrides=changes | narrow)
    labeller = sf.Labeller(tmp_path / "run/last.ckpt")
    assert labeller(tmp_path / "Area_5_office_1.npy").prediction.shape == (150,)
    with pytest.raises(sf.InputError, match=r"needs colour \(red, green and blue\), which the scan does not have"):
        labeller(np.random.default_rng(0).random((9, 3)), np.zeros((9, 3)))


def test_the_classification_changes_only_through_a_class_map(checkpoint, tile, tmp_path):
    predict(checkpoint, tile, "-o", tmp_path / "b.las", "--class-map", "building=17", "5=3")
    before, after = laspy.read(tile), laspy.read(tmp_path / "b.las")
    expected = np.select([after.prediction == 6, after.prediction == 5], [17, 3], np.int64(before.classification))
    assert np.array_equal(after.classification, expected) and np.array_equal(after.withheld, before.withheld)
    with pytest.raises(SystemExit, match="'classification' holds whole numbers from 0 to 31"):
        predict(checkpoint, tile, "-o", tmp_path / "c.las", "--class-map", "building=39")
    assert not (tmp_path / "c.las").exists()


def test_an_input_is_never_written_over(checkpoint, tile, tmp_path):
    before = tile.read_bytes()
    (tmp_path / "link.laz").symlink_to(tile)
    for out in (tile, tile.parent, tmp_path / "link.laz"):
        with pytest.raises(SystemExit, match="is an input, and is never written over"):
            predict(checkpoint, tile, "-o", out, "--overwrite")
    shutil.copytree(tile.parent, tmp_path / "other")
    with pytest.raises(SystemExit, match="would both become"):
        predict(checkpoint, tile.parent, tmp_path / "other", "-o", tmp_path / "out")
    with pytest.raises(SystemExit, match="is not an untouched result"):
        predict(checkpoint, tmp_path / "other", "-o", tile)
    assert tile.read_bytes() == before


def test_a_rerun_skips_what_is_finished_and_only_that(checkpoint, tile, capsys):
    folder, out = tile.parent, tile.parent / "labelled"
    shutil.copy(tile, downloads.made(folder / "north/tile.laz"))
    (folder / "cut.laz").write_bytes(tile.read_bytes()[:2000])
    with pytest.raises(SystemExit, match=r"1 of 3 scans failed.*cut\.laz"):
        predict(checkpoint, folder, "-o", out)
    shutil.copy(tile, folder / "cut.laz")
    downloads.terrain(count=2900).write(tile)
    capsys.readouterr()
    predict(checkpoint, folder, "-o", out)
    assert re.findall("Wrote|Skipped", capsys.readouterr().err) == ["Wrote", "Skipped", "Wrote"]
    predict(checkpoint, folder, "-o", out, "--votes", 2)
    assert "Skipped" not in capsys.readouterr().err and len(laspy.read(out / "tile.laz")) == 2900


def test_torchrun_shares_out_the_files(checkpoint, tile, tmp_path):
    for name in "ab":
        shutil.copy(tile, tile.with_stem(name))
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = ["-m", "sparsefuse", "predict", checkpoint, tile.parent, "-o", tmp_path / "out", "--format", "ply"]
    result = subprocess.run([*launch, *command], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Wrote") == len(list((tmp_path / "out").glob("*.ply"))) == 3


def test_open3d_clouds_and_the_viewer(checkpoint, tmp_path):
    require("open3d")
    import open3d

    from sparsefuse.inference.viewer import colored_cloud
    from sparsefuse.io.objects import as_scan

    tile = downloads.terrain()
    legacy = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(tile.xyz)).paint_uniform_color([1, 0.2, 0])
    cloud = open3d.t.geometry.PointCloud.from_legacy(legacy, open3d.core.float64)
    cloud.point["intensity"] = np.float32(tile.intensity)[:, None]
    assert as_scan(legacy).rgb[0].tolist() == as_scan(cloud).rgb[0].tolist() == [255, 51, 0]
    labels = sf.predict(checkpoint, cloud).prediction
    assert np.array_equal(labels, sf.predict(checkpoint, legacy, fields={"intensity": tile.intensity}).prediction)
    sf.io.write(tmp_path / "a.ply", Scan(tile.xyz, fields={"prediction": labels}))
    assert np.allclose(
        np.asarray(colored_cloud(tmp_path / "a.ply", "prediction").colors)[labels == 6], palette_for([2, 5, 6])[2]
    )


def test_labels_are_checked_and_counted_before_training(tmp_path, capsys):
    root = downloads.lidar(tmp_path)
    odd = downloads.terrain()
    odd.classification[:3] = [9, 17, 7]
    odd.write(root / "val/odd.laz")
    with pytest.raises(sf.InputError, match=r"in neither.*: 1 \(\d+ points, first in 'tile0.laz'\), 9 \(1 .*, 17 \("):
        train(root, data__ignore=[0])
    (root / "val/odd.laz").unlink()
    with pytest.raises(sf.InputError, match="has no field 'label'"):
        train(root, data__label="label")
    with pytest.raises(sf.InputError, match="the value 2 is in two places"):
        train(root, data__ignore=[2])
    with pytest.raises(sf.InputError, match="is the label"):
        train(root, preprocess__fields=["Classification"])
    train(root, trainer__max_steps=1, loss__weights="balanced")
    ground = sum((np.array(laspy.read(file).classification) == 2).sum() for file in root.glob("train/*"))
    assert f"ground {ground}" in " ".join(capsys.readouterr().err.replace("│", "").split())


def test_a_config_of_its_own_replaces_the_classes(tmp_path):
    (tmp_path / "c.py").write_text(
        "_base_ = 'sparsefuse_airborne_small'\ndata = dict(classes=dict(soil=2, rest=[5, 6]))"
    )
    config = sf.load_config(tmp_path / "c.py")
    assert (list(config.data.classes), config.model.num_classes) == (["soil", "rest"], 2)


def test_fine_tuning_onto_other_classes(trained, checkpoint, tmp_path):
    changes = {"data__classes": {"open": 2, "covered": [6, 5]}, "init_from": checkpoint, "optimizer__lr": 1e-9}
    train(downloads.lidar(tmp_path), trainer__max_steps=1, **changes)
    old, new = (dict(sf.load(path).named_parameters()) for path in (checkpoint, tmp_path / "run/last.ckpt"))
    differing = [
        name
        for name in old
        if old[name].shape != new[name].shape or not torch.allclose(old[name], new[name], atol=1e-6)
    ]
    assert differing == ["classifier.linear.weight", "classifier.linear.bias"]
    assert set(sf.predict(tmp_path / "run/last.ckpt", trained[0] / "val/tile2.laz").prediction) <= {2, 6}
    with pytest.raises(sf.InputError, match="under half of the model fits"):
        train(tmp_path, "wide", model__channels=[32, 32], **changes)


def test_pictures(tmp_path):
    tile, classes = downloads.terrain(count=20_000), [r"$\not math$", "flat\nroof"]
    truth = np.where(np.array(tile.classification) == 6, 1, 0)
    save_picture(tmp_path / "a.png", "caf\udce9\n$tile", tile.xyz, None, 0 * truth, classes, truth)
    (_, true), (predicted, errors) = (
        np.split(half, 2, axis=1) for half in np.split(imread(tmp_path / "a.png")[:1080, :, :3], 2)
    )

    def share(panel, color):
        return (abs(panel - color).max(2) < 0.01).mean()

    assert share(true, palette(2)[1]) > 0.01 > 10 * share(predicted, palette(2)[1])
    assert share(errors, (0.85, 0.1, 0.1)) == pytest.approx(share(true, palette(2)[1]), rel=0.1)
    save_confusion(tmp_path / "b.png", np.array([[9, 0], [9, 0]]), classes)
    dark = imread(tmp_path / "b.png")[..., :3].sum(2) < 0.8
    assert dark.sum(0).max() > 1.8 * dark.sum(1)[len(dark) // 4]  # one column, two cells high


def test_a_prediction_is_also_drawn_from_above_in_the_usual_colours(checkpoint, tile, tmp_path):
    predict(checkpoint, tile, "-o", tmp_path / "b.laz")
    plan = imread(tmp_path / "b.laz.png")[580:1080, 700:, :3]
    is_building, is_ground = ((abs(plan - to_rgb(color)).max(2) < 0.01) for color in ("#ff5555", "#aa5500"))
    assert is_building.sum() > 0.1 * is_ground.sum() > 1000
    assert (
        is_building[410:490, 110:190].sum() > 5 * is_building[10:90, 510:590].sum()
    )  # the roof in the south-west corner


def test_info_on_a_checkpoint(checkpoint, capsys):
    main(["info", str(checkpoint)])
    out = capsys.readouterr().out
    assert "Classes: 2 ground, 5 tree, 6 building" in out and "coordinates, ground_height, the field intensity" in out


def test_a_scan_too_dense_for_the_budget_is_thinned_and_every_point_labelled(checkpoint, labeller, monkeypatch):
    tile, sizes, label = downloads.terrain(count=300_000), [], sf.inference.tiling.room_probabilities
    expected = labeller(tile.xyz, intensity=tile.intensity).prediction
    monkeypatch.setattr(sf.inference.tiling, "room_probabilities", lambda *a: sizes.append(len(a[1])) or label(*a))
    labels = sf.Labeller(checkpoint, "cpu", memory=0.01)(tile.xyz, intensity=tile.intensity)
    assert 0 < max(sizes) < 110_000 and labels.confidence.all() and (labels.prediction == expected).mean() > 0.93


def test_a_large_room_scores_the_same_in_tiles(checkpoint, tmp_path, monkeypatch):
    downloads.terrain(side=90, count=40_000).write(downloads.made(tmp_path / "val/large.laz"))
    options, crops, crop = {"data.root": tmp_path, "trainer.enable_progress_bar": False}, [], sf.data.Room.crop
    whole = run.test(checkpoint, tmp_path / "whole", options)
    monkeypatch.setattr("sparsefuse.inference.tasks.segmentation._SCORING_MEMORY", 4e-3)
    monkeypatch.setattr(sf.data.Room, "crop", lambda *args: crops.append(args) or crop(*args))
    tiled = run.test(checkpoint, tmp_path / "tiled", options)
    assert len(crops) > 4 and tiled["points"] == whole["points"]
    assert tiled["miou"] == pytest.approx(whole["miou"], abs=1e-4)
