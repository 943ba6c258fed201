import hashlib
import os
import pickle

import numpy as np
import pytest

import sparsefuse as sf
from sparsefuse.data import S3DIS

LABELS = {"wall_1": 2, "wall_2": 2, "chair_10": 8, "stairs_1": 12}


@pytest.fixture
def table():
    """A room, [80, 7], with 20 rows for each of LABELS."""
    rng = np.random.default_rng(0)
    xyz = rng.integers(-3000, 3000, (80, 3)) / 1000
    return np.c_[xyz, rng.integers(256, size=(80, 3)), np.repeat(list(LABELS.values()), 20)]


def write_raw(root, table, room="Area_5/office_1"):
    folder = root / room / "Annotations"
    folder.mkdir(parents=True)
    for name, rows in zip(LABELS, np.split(table, 4), strict=True):
        np.savetxt(folder / f"{name}.txt", rows[:, :6], fmt="%.3f %.3f %.3f %d %d %d")
    return folder


def write_pointcept(root, table):
    folder = root / "Area_5/office_1"
    folder.mkdir(parents=True)
    np.save(folder / "coord.npy", table[:, :3].astype(np.float32))
    np.save(folder / "color.npy", table[:, 3:6].astype(np.uint8))
    np.save(folder / "segment.npy", table[:, 6:].astype(np.int16))


def assert_holds(root, table):
    (room,) = S3DIS(root).rooms("val")
    found = np.c_[room.coord * 1000, room.color, room.label].round()
    expected = np.c_[(table[:, :3] - table[:, :3].min(0)) * 1000, table[:, 3:]].round()
    assert room.name == "Area_5_office_1"
    assert sorted(found.tolist()) == sorted(expected.tolist())


@pytest.fixture
def root(tmp_path):
    (tmp_path / "s3dis").mkdir()
    return tmp_path / "s3dis"


@pytest.mark.parametrize("layout", ["raw", "unzipped", "npy", "npy in UTM", "unit colours", "pointcept", "both"])
def test_every_layout_gives_the_same_room(root, table, layout):
    if layout in ("raw", "unzipped", "both"):
        write_raw(root / "Stanford3dDataset_v1.2_Aligned_Version" if layout == "unzipped" else root, table)
    if layout == "pointcept":
        write_pointcept(root, table)
    elif layout not in ("raw", "unzipped"):
        shift = [5e5, 5.4e6, 0, 0, 0, 0, 0] if layout == "npy in UTM" else 0
        scale = [1, 1, 1, 255, 255, 255, 1] if layout == "unit colours" else 1
        np.save(root / "Area_5_office_1.npy", table / scale + shift)
    assert_holds(root, table)


def test_the_downloads_stray_files(root, table):
    folder = write_raw(root, table)
    whole = b"".join(file.read_bytes() for file in folder.iterdir())
    for place in (root, folder.parents[1], folder.parent, folder):
        (place / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
        (place / "Icon\r").touch()
    (folder / "._wall_1.txt").write_bytes(b"\0\5\26\7")
    (folder.parents[1] / "Area_5_alignmentAngle.txt").write_text("## Global alignment angle\n")
    for file in (folder.parent / "office_1.txt", folder / "copy_Room_1.txt"):
        file.write_bytes(whole)
    (folder / "wall_1 (1).txt").write_bytes((folder / "wall_1.txt").read_bytes())
    (folder / "wall_2.txt").rename(folder / "wall_2 (1).txt")
    (folder / "chair_10.txt").rename(folder / "Chair_10.TXT")
    assert_holds(root, table)


def test_copies_that_differ_lose_no_point(root, table):
    file = write_raw(root, table) / "wall_1.txt"
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:12]))
    file.with_name("wall_1 (1).txt").write_text("".join(lines[5:]))
    assert_holds(root, table)


SAVED_AGAIN = {
    "blank lines": lambda text: "\n" + text + "\n \n",
    "float colours": lambda text: text.replace("\n", ".000000\n"),
    "CRLF and BOM": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "padded": lambda text: text.replace(" ", "  ").replace("\n", " \n"),
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "decimal commas": lambda text: text.replace(" ", ";").replace(".", ","),
    "title": lambda text: "//X Y Z R G B\n20\n" + text,
}


@pytest.mark.parametrize("change", SAVED_AGAIN)
def test_text_as_people_save_it(root, table, change):
    file = write_raw(root, table) / "wall_1.txt"
    file.write_bytes(SAVED_AGAIN[change](file.read_text()).encode())
    assert_holds(root, table)


@pytest.mark.parametrize(
    "place", [lambda line: line.index(b" "), lambda line: line.index(b".") + 2], ids=["space", "digit"]
)
def test_a_control_byte_drops_its_row_alone(root, table, place, caplog):
    file = write_raw(root, table) / "wall_2.txt"
    lines = file.read_bytes().splitlines(keepends=True)
    at = place(lines[6])
    lines[6] = lines[6][:at] + b"\x10" + lines[6][at + 1 :]
    file.write_bytes(b"".join(lines))

    def contents():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in root.rglob("*") if path.is_file()}

    before = contents()
    assert_holds(root, np.delete(table, 26, axis=0))
    assert f"line 7 of {file}" in caplog.text
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("lamp_1.txt", "0 0 0 1 1 1\n", r"lamp_1\.txt' names the class 'lamp'"),
        ("wall_9.txt", "0 0 0 1 1 1\n0 nan 0 1 1 1\n", r"wall_9\.txt' has a NaN or infinite coordinate at point 2"),
        ("wall_9.txt", "0 0 0 1 300 1\n", "a colour outside 0-255"),
        ("wall_9.txt", "0 0 0\n1 1 1\n", r"wall_9\.txt' is not rows of `x y z r g b`"),
        ("wall_9.txt", "", r"wall_9\.txt' is empty"),
        ("wall_9.txt", "5000 0 0 1 1 1\n" * 9, "is it not in metres"),
    ],
)
def test_bad_text_is_named(root, table, name, text, message):
    (write_raw(root, table) / name).write_text(text)
    with pytest.raises(sf.InputError, match=message):
        S3DIS(root).rooms("val")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table + np.eye(80, 7, 6) * 11, r"office_1\.npy' has the label 13, outside 0-12"),
        (lambda table: table[:, :6], r"office_1\.npy' must hold numbers, \[N, 7\]"),
        (lambda table: table[:0], "has no points"),
        (lambda table: table.astype(object), "not a NumPy array of numbers"),
    ],
)
def test_bad_arrays_are_named(root, table, change, message):
    np.save(root / "Area_5_office_1.npy", change(table))
    with pytest.raises(sf.InputError, match=message):
        S3DIS(root).rooms("val")


def test_a_cut_off_array(root, table):
    np.save(root / "Area_5_office_1.npy", table)
    os.truncate(root / "Area_5_office_1.npy", 1000)
    with pytest.raises(sf.InputError, match="cut off"):
        S3DIS(root).rooms("val")


def test_the_split_and_its_report(root, table):
    for room in ("Area_1/a_1", "Area_5/a_1", "Area_5/b_1"):
        write_raw(root, table, room)
    data = S3DIS(root)
    assert [room.name for room in data.rooms("train")] == ["Area_1_a_1"]
    assert [room.name for room in data.rooms("val")] == ["Area_5_a_1", "Area_5_b_1"]
    assert "2 of the 68 official rooms" in data.coverage(2)
    assert "not comparable" in data.coverage(2) and "not comparable" not in data.coverage(68)
    with pytest.raises(sf.InputError, match="has no val rooms"):
        S3DIS(root, val_areas=[2]).rooms("val")


def test_the_cache_is_used_until_a_file_changes(root, table, monkeypatch):
    folder = write_raw(root, table)
    assert_holds(root, table)
    with monkeypatch.context() as patch:
        patch.setattr("sparsefuse.data.datasets.s3dis_files._read_text", None)
        assert_holds(root, table)
    (folder / "stairs_1.txt").unlink()
    assert_holds(root, table[:60])


def test_a_worker_maps_a_room_again(root, table):
    write_raw(root, table)
    copy = pickle.loads(pickle.dumps(S3DIS(root).rooms("val")[0]))
    assert copy.folder.is_dir() and len(copy) == 80


@pytest.mark.skipif("SPARSEFUSE_S3DIS" not in os.environ, reason="set SPARSEFUSE_S3DIS to a folder of real rooms")
def test_real_rooms():
    rooms = S3DIS(os.environ["SPARSEFUSE_S3DIS"]).rooms("val")
    floors = [np.median(room.coord[room.label == 1, 2]) for room in rooms]
    assert np.median(floors) < 0.2
