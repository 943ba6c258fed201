"""Whole folders through `predict`: scenes, class codes, and what may go wrong on the way."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple

import laspy
import numpy as np
import pyproj
import pytest

import sparsefuse as sf
from sparsefuse.data import Blocks
from sparsefuse.data.features import Inputs
from sparsefuse.inference.outputs import Job
from sparsefuse.inference.scenes import Surveyor, find_scenes
from sparsefuse.io import Scan
from sparsefuse.io.scratch import scratch_folder, sweep
from tests import downloads
from tests.inference.conftest import predict

WHOLE = downloads.terrain(side=70, count=30_000, origin=(7e5, 6.6e6, 40))


def cut(folder, across=2, suffix=".laz"):
    """Writes the tile as squares, and returns each one's rows."""
    squares, rows = (np.c_[WHOLE.X, WHOLE.Y] * across // 7001) @ [across, 1], {}
    for square in range(across**2):
        rows[name := f"{square}{suffix}"] = np.flatnonzero(squares == square)
        laspy.LasData(WHOLE.header.copy(), WHOLE.points[rows[name]]).write(downloads.made(folder / f"{square}.laz"))
        if suffix != ".laz":
            sf.io.write(folder / name, sf.io.read(folder / f"{square}.laz"))
            (folder / f"{square}.laz").unlink()
    return rows


@pytest.fixture(scope="module")
def uncut(labeller):
    return labeller(WHOLE.xyz, intensity=WHOLE.intensity).confidence


def share_as_uncut(out, rows, uncut):
    found = np.concatenate([sf.io.read(out / name).values("confidence") for name in rows])
    return np.mean(abs(found - uncut[np.concatenate([*rows.values()])]) < 1e-4)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".csv"])
def test_adjoining_tiles_get_the_labels_of_their_merged_file(checkpoint, uncut, tmp_path, suffix):
    rows = cut(tmp_path / "in", suffix=suffix)
    predict(checkpoint, tmp_path / "in", "-o", tmp_path / "joined")
    predict(checkpoint, tmp_path / "in", "-o", tmp_path / "apart", "--separate")
    assert (
        share_as_uncut(tmp_path / "joined", rows, uncut) > 0.999 > 0.9 > share_as_uncut(tmp_path / "apart", rows, uncut)
    )
    assert [path.name for path in (tmp_path / "joined").glob("*.png")] == [f"0{suffix}.scene.png"]


def test_so_do_those_that_are_shared_out_or_done_later(checkpoint, uncut, tmp_path, monkeypatch, capsys):
    rows = cut(tmp_path / "in", 3)
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "201":
        monkeypatch.setenv("RANK", rank)
        predict(checkpoint, tmp_path / "in", "-o", tmp_path / "out", "--memory", 0.003)
        assert 0 < capsys.readouterr().err.count("Wrote") < 6
    assert share_as_uncut(tmp_path / "out", rows, uncut) > 0.999
    monkeypatch.delenv("WORLD_SIZE"), monkeypatch.delenv("RANK")
    (tmp_path / "out/4.laz").unlink()
    predict(checkpoint, tmp_path / "in", "-o", tmp_path / "out")
    assert capsys.readouterr().err.count("Wrote") == 1 and share_as_uncut(tmp_path / "out", rows, uncut) > 0.999


def test_the_unit_is_judged_once_by_the_largest_tile(checkpoint, tmp_path, capsys):
    cut(tmp_path / "in")
    sf.io.write(tmp_path / "in/0.laz", sf.io.read(tmp_path / "in/0.laz").take(slice(6)))
    predict(checkpoint, tmp_path / "in", "-o", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.laz"))) == 4
    assert (err := capsys.readouterr().err).count("metres are assumed") == 1 and "poorer labels" not in err


def test_a_tile_is_labelled_again_when_its_neighbour_arrives(checkpoint, uncut, tmp_path, capsys):
    rows = cut(tmp_path / "in", 3)
    (tmp_path / "in/0.laz").rename(tmp_path / "0.laz")
    predict(checkpoint, tmp_path / "in", "-o", tmp_path / "out")
    (tmp_path / "0.laz").rename(tmp_path / "in/0.laz")
    capsys.readouterr()
    predict(checkpoint, tmp_path / "in", "-o", tmp_path / "out")
    assert capsys.readouterr().err.count("Wrote") == 4 and share_as_uncut(tmp_path / "out", rows, uncut) > 0.99


def scenes_of(folder, boxes, inputs=Inputs(), **changes):  # noqa: B008
    for name, (x, y, width, depth) in boxes.items():
        xyz = np.array([[x, y, 0], [x + width, y + depth, 3]])
        options = {"fields": {"intensity": [100, 200]}, **changes.get(name, {})}
        sf.io.write(folder / f"{name}.las", Scan(xyz, **options))
    surveyor = Surveyor(inputs, None)
    scenes = find_scenes([surveyor.outline(path) for path, _ in sf.io.find([folder])], 10)
    return sorted(" ".join(outline.path.stem for outline in scene.files) for scene in scenes)


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ({"a": (0, 0, 50, 50), "b": (50, 0, 50, 50), "c": (100, 50, 50, 50), "d": (300, 0, 9, 9)}, ["a b c", "d"]),
        ({"a": (95, 95, 60, 60), "b": (145, 95, 60, 60)}, ["a b"]),
        ({"corridor": (0, 0, 20, 2), "office": (0, 0, 3, 8), "hall": (0, 0, 9, 9)}, ["corridor", "hall", "office"]),
        ({"east": (-2, -9, 32, 18), "west": (-30, -9, 33, 18)}, ["east", "west"]),
        (
            {"y19_a": (0, 0, 50, 50), "y19_b": (50, 0, 50, 50), "y24_a": (0, 0, 50, 50), "y24_b": (50, 0, 50, 50)},
            ["y19_a y19_b", "y24_a y24_b"],
        ),
    ],
    ids=["tiles", "tiles with buffers", "rooms at one origin", "scanner positions", "two surveys"],
)
def test_which_files_form_a_scene(tmp_path, boxes, expected):
    assert scenes_of(tmp_path, boxes) == expected


def test_files_of_other_systems_or_intensity_scales_stay_apart(tmp_path):
    boxes = {name: (5e5 + 50 * number, 5e6, 50, 50) for number, name in enumerate("abcd")}
    systems = {name: {"crs": f"EPSG:{code}"} for name, code in zip("abcd", (32633, 32633, 32634, 32634), strict=True)}
    assert scenes_of(tmp_path, boxes, **systems) == ["a b", "c d"]
    wide = {"fields": {"intensity": [25_600, 51_200]}}
    assert scenes_of(tmp_path, boxes, Inputs(("intensity",)), d=wide) == ["a b c", "d"]


def test_tiles_in_degrees_share_one_frame_and_stale_bounds_are_not_trusted(tmp_path):
    boxes = {name: (10.499 + 0.001 * number, 50, 0.001, 0.001) for number, name in enumerate("abc")}
    assert scenes_of(tmp_path / "globe", boxes, **dict.fromkeys("abc", {"crs": pyproj.CRS(4326).to_wkt()})) == ["a b c"]  # noqa: RUF024
    cut(tmp_path / "stale")
    data = bytearray((tmp_path / "stale/1.laz").read_bytes())
    data[179:227] = bytes(48)
    (tmp_path / "stale/1.laz").write_bytes(data)
    assert scenes_of(tmp_path / "stale", {}) == ["0 1 2 3"]


def test_a_model_that_reads_a_rooms_bounds_is_known_by_its_features():
    assert Blocks(features=["room_bounds"], height=5).reads_bounds and Blocks(features=["position"]).reads_bounds
    assert not Blocks(features=["position", "color"], height=5).reads_bounds


def test_withheld_points_and_noise_are_not_input(labeller):
    tile = downloads.terrain()
    low = tile.xyz[:300] - [0, 0, 1.5]
    fields = {"intensity": np.r_[tile.intensity, tile.intensity[:300]], "withheld": np.arange(3300) >= 3200}
    labels = labeller(np.r_[tile.xyz, low], classification=np.repeat([1, 7, 18, 2], [3000, 100, 100, 100]), **fields)
    expected = labeller(tile.xyz, intensity=tile.intensity).confidence
    assert np.array_equal(labels.confidence, np.r_[expected, np.zeros(300)])


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--classify"], {7, 9, 12, 14, 17}),
        (["--class-map", "ground=2", "tree=5", "building=6"], {7, 9, 12, 14, 17}),
        (["--classify", "--keep", "2", "--replace", "12", "7"], {2, 9, 14, 17}),
    ],
)
@pytest.mark.parametrize("suffix", [".laz", ".ply"])
def test_codes_that_the_model_does_not_know_stay(checkpoint, tmp_path, options, kept, suffix):
    tile = downloads.terrain()
    tile.classification = before = np.resize([0, 1, 2, 4, 5, 6, 7, 9, 12, 14, 17], 3000)
    tile.withheld = is_withheld = np.arange(3000) < 22
    tile.write(tmp_path / "a.laz")
    predict(checkpoint, tmp_path / "a.laz", "-o", tmp_path / f"b{suffix}", *options)
    after = sf.io.read(tmp_path / f"b{suffix}").fields
    expected = np.where(np.isin(before, [*kept]) | is_withheld, before, after["prediction"])
    assert np.array_equal(after["classification"], expected) and np.array_equal(
        after["original_classification"], before
    )
    assert set(expected[~is_withheld]) == kept | {2, 5, 6}


def test_without_extra_fields_only_the_codes_change(checkpoint, labeller, tile, tmp_path):
    predict(checkpoint, tile, "-o", tmp_path / "b.laz", "--classify", "--no-extra-fields")
    expected = laspy.read(tile)
    expected.classification = labeller(tile).prediction
    assert np.array_equal(laspy.read(tmp_path / "b.laz").points.array, expected.points.array)


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        ("tile.laz", ["b.laz", "--class-map", "building=39"], r"b\.laz'.*from 0 to 31, and not 39"),
        ("tile.laz", ["b.laz", "--class-map", "building=256"], "'building' would get the code 256"),
        ("tile.laz", ["b.laz", "--no-extra-fields"], "need --classify or --class-map"),
        ("tile.laz", ["b.laz", "--classify", "--keep", "9", "--replace", "9"], "9 is in both"),
        ("tile.laz", ["b.copc.laz"], "no COPC index"),
        ("tile.laz", ["b.laz", "--unit", "m,deg"], "unknown unit 'deg'"),
        ("trees.csv", ["b.laz"], r"b\.laz': LAS cannot hold the text in the field 'species'"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_work(checkpoint, tile, monkeypatch, source, words, message):
    monkeypatch.chdir(tile.parent)
    monkeypatch.setattr("sparsefuse.inference.predictor.Predictor.probabilities", None)
    sf.io.write("trees.csv", sf.io.read(tile).with_fields({"species": np.full(3000, "oak")}))
    with pytest.raises(SystemExit, match=message):
        predict(checkpoint, source, "-o", *words)
    assert sorted(os.listdir()) == ["tile.laz", "trees.csv"]


def test_a_full_disk_is_named(checkpoint, tile, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: namedtuple("usage", "free")(1000))
        with pytest.raises(SystemExit, match=r"out' has 1e-06 GB free, and the work needs"):
            predict(checkpoint, tile, "-o", tmp_path / "out")
    monkeypatch.setattr("sparsefuse.data.room.write_sorted", fail)
    with pytest.raises(SystemExit, match=r"No space left on device: '.*out"):
        predict(checkpoint, tile, "-o", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == []


def test_every_scan_in_a_folder_is_labelled_and_the_rest_is_named(checkpoint, tile, tmp_path, capsys, monkeypatch):
    # pytest-xdist cannot send a captured log that holds a name which is not UTF-8.
    monkeypatch.setattr(logging.getLogger("sparsefuse"), "propagate", False)
    folder, names = tile.parent, ["licence_area_12.laz", "n" * 251 + ".laz", os.fsdecode(b"relev\xe9.laz")]
    for name in (*names, "b.copc.laz", ".hidden.laz", "../elsewhere/linked.laz"):
        shutil.copy(tile, downloads.made(folder / name))
    (folder / "link").symlink_to(tmp_path / "elsewhere"), (folder / "loop").symlink_to(folder)
    downloads.terrain(count=0).write(folder / "empty.laz")
    sf.io.write(folder / "leica.pts", sf.io.read(tile))
    (folder / "metadata.txt").write_text("Flown on 3 May 2024\nScanner: VQ-1560\n")
    (folder / "index.csv").write_text("xmin,ymin,xmax,ymax,tile\n0,0,50,50,a.laz\n")
    (folder / "area.prj").write_text("PROJCS")
    predict(checkpoint, folder, "-o", tmp_path / "out")
    assert ": .hidden.laz, area.prj, index.csv, metadata.txt\n" in capsys.readouterr().err
    found = {str(short): len(sf.io.read(file)) for file, short in sf.io.find([tmp_path / "out"])}
    assert found == {"empty.laz": 0} | dict.fromkeys(
        [*names, "b.laz", "tile.laz", "link/linked.laz", "leica.xyz"], 3000
    )
    assert "skipped" not in capsys.readouterr().err


def test_a_damaged_tile_does_not_stop_its_neighbours(checkpoint, tmp_path):
    cut(folder := tmp_path / "in")
    (folder / "gone.laz").symlink_to(tmp_path / "nowhere")
    (folder / "1.laz").write_bytes((folder / "1.laz").read_bytes()[:60_000])
    with pytest.raises(SystemExit, match=r"2 of 5 scans failed, the first because cannot read '.*1\.laz'"):
        predict(checkpoint, folder, "-o", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("*.laz")) == ["0.laz", "2.laz", "3.laz"]


def test_an_input_that_is_replaced_meanwhile_is_not_finished(checkpoint, tile, tmp_path, monkeypatch):
    write = sf.data.Room.write

    def replace_input(*args, **kwargs):
        write(*args, **kwargs)
        downloads.terrain(seed=4).write(tile)

    monkeypatch.setattr(sf.data.Room, "write", replace_input)
    with pytest.raises(SystemExit, match="changed while it was being labelled"):
        predict(checkpoint, tile, "-o", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == []


def test_a_redo_that_stops_before_its_rename_is_done_again(checkpoint, tile, tmp_path, monkeypatch, capsys):
    words, write_receipt = (checkpoint, tile, "-o", tmp_path / "b.las"), Job.write_receipt
    predict(*words)
    with monkeypatch.context() as patch:
        patch.setattr(Job, "write_receipt", lambda *args: write_receipt(*args) or sys.exit(143))
        with pytest.raises(SystemExit):
            predict(*words, "--votes", 2)
    capsys.readouterr()
    predict(*words, "--votes", 2), predict(*words, "--votes", 2)
    assert (err := capsys.readouterr().err).count("Wrote") == err.count("Skipped") == 1


def test_the_scratch_of_a_killed_run_is_removed_and_that_of_a_live_one_is_not(checkpoint, tile, tmp_path):
    script = """
import sys, time, pathlib
from sparsefuse.io.scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "points").write_text("many")
    print(flush=True)
    time.sleep(60)
"""
    out = tmp_path / "out"
    with subprocess.Popen([sys.executable, "-c", script, out], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        sweep(out)
        assert len(list(out.glob(".sparsefuse-*/points"))) == 1
        process.kill()
    with scratch_folder(tmp_path) as own:
        sweep(tmp_path)
        assert own.exists()
    predict(checkpoint, tile, "-o", out)
    assert not list(out.glob(".sparsefuse-*"))


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
def test_a_hang_up_leaves_no_scratch(checkpoint, tile, tmp_path, monkeypatch):
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGHUP, signal.SIGTERM)}
    monkeypatch.setattr(sf.data.Room, "open", lambda *_: (signal.raise_signal(signal.SIGHUP), time.sleep(9)))
    with pytest.raises(SystemExit, match="129"):
        predict(checkpoint, tile, "-o", tmp_path / "out")
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize("name", ["points.bin", "cells.bin", "about.json", "checksum"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_damaged_cache_entry_is_parsed_again(tmp_path, name, damage):
    data = sf.data.LabelledScans(downloads.lidar(tmp_path), {"ground": 2, "rest": [5, 6]}, ignore=[1])
    expected = data.rooms("val")[0].records.copy()
    (file,) = (tmp_path / "cache").glob(f"scans/*/{name}")
    file.write_bytes(damage(file.read_bytes()))
    assert np.array_equal(data.rooms("val")[0].records, expected)
