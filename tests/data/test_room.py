"""The record, the room with its index, and the cache."""

import os
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse.data import Blocks, Cloud, Room, RoomSource, cached_rooms, make_cloud
from sparsefuse.data.statistics import measure
from tests import downloads

COORD = np.random.default_rng(0).random((50, 3))


def stored(folder, coord, chunks, **fields):
    parts = np.array_split(np.arange(len(coord)), chunks)
    Room.write(folder, "scan", (make_cloud("scan", coord, label=0, fields=fields).take(rows) for rows in parts))
    return Room.open("scan", folder)


@given(seed=st.integers(0, 99), count=st.integers(1, 3000), side=st.sampled_from([0, 3, 500, 9e5]))
def test_the_index_finds_every_point_near_a_spot(tmp_path_factory, monkeypatch, seed, count, side):
    monkeypatch.setattr("sparsefuse.data.room.CHUNK_POINTS", 700)
    rng = np.random.default_rng(seed)
    coord = rng.random((count, 3)) ** 4 * side + [5e5, 5.4e6, -9]
    room = stored(tmp_path_factory.mktemp("room"), coord, 3, wave=rng.random((count, 2)))
    np.testing.assert_allclose(room.coord, (coord - coord.min(0))[room.index], atol=1e-4)
    assert sorted(room.index) == list(range(count)) and room.wave.shape == (count, 2)
    centre, radius = room.coord[rng.integers(count), :2] + 0.1, side / 9 + 0.2
    found = room.cells.near(centre, radius)
    distance = abs(room.coord[:, :2] - centre).max(1)
    distance[room.isolated] = np.inf
    assert len(set(found)) == len(found) and set(np.flatnonzero(distance <= radius)) <= set(found)
    assert (distance[found] <= radius + room.cells.cell_size + 0.01).all()
    runs = np.flatnonzero(rng.random(len(room.cells.counts)) < 0.5)
    if len(runs):
        part = room.crop(runs)
        for (_, start, size), (_, new_start, _) in zip(room.cells.runs.T[runs], part.cells.runs.T, strict=True):
            assert np.array_equal(room.records[start : start + size], part.records[new_start : new_start + size])


def test_empty_space_costs_the_index_nothing():
    coord = np.random.default_rng(0).random((20_000, 3)) * 9
    alone, spread = (Room.from_arrays("room", xyz, None, 0) for xyz in (coord, np.r_[coord, [[9e5, 9e5, 0]]]))
    assert spread.cells.cell_size == pytest.approx(alone.cells.cell_size, rel=0.2)
    assert len(spread.cells.counts) < len(coord) / 50


@pytest.mark.parametrize(
    ("color", "expected"),
    [
        ([1, 0.2, 0], [255, 51, 0]),
        ([1.0, 0.0, 1.0], [255, 0, 255]),
        ([254.9, 1, 0], [255, 1, 0]),
        ([1, 0, 1], [1, 0, 1]),
    ],
)
def test_colours_may_run_to_one_or_to_255(color, expected):
    room = Room.from_arrays("room", COORD, np.tile(color, (50, 1)), 0)
    assert (room.color == expected).all()
    np.testing.assert_allclose(room.take(slice(1)).as_sample().color[0], np.array(expected) / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"color": COORD * 65535}, "room a has a colour outside 0-255 at point 1"),
        ({"color": COORD - 0.5}, "a colour outside 0-255"),
        ({"color": COORD[:, :2]}, r"the color of room a must hold numbers, \[50, 3\], not float64 \[50, 2\]"),
        ({"label": np.full(50, 65536)}, "room a has the label 65536"),
        ({"label": np.full(50, -2)}, "the label -2"),
        ({"label": np.full(50, 0.5)}, "the label 0.5"),
        ({"label": np.zeros(49)}, r"the label of room a must hold numbers, \[50\]"),
        ({"fields": {"name": np.full(50, "x")}}, "the name of room a must hold numbers"),
        ({"coord": COORD * np.nan}, "a NaN or infinite coordinate"),
        ({"coord": COORD * 5000}, "is it not in metres"),
        ({"coord": COORD[:0]}, "room a has no points"),
    ],
)
def test_arrays_that_make_no_room_are_refused(changes, message):
    with pytest.raises(sf.InputError, match=message):
        Room.from_arrays(**{"name": "a", "coord": COORD, "color": None, "label": 0, **changes})


def test_a_label_past_the_classes_is_refused_with_its_room():
    rooms = [Room.from_arrays(name, COORD, None, label) for name, label in (("good", 2), ("bad", 3))]
    with pytest.raises(sf.InputError, match="room bad has the label 3, outside 0-2"):
        measure(rooms, Blocks(features=["position"]), 3, lambda number: f"room {rooms[number].name}")


def test_a_fields_scale_is_measured_over_all_rooms_and_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsefuse.data.room.CHUNK_POINTS", 7)
    time = np.float32(1e7 + np.arange(100))
    time[3] = np.nan
    rooms = [
        stored(tmp_path, COORD, 1, time=time[:50]),
        Room.from_arrays("b", COORD, None, 1, fields={"time": time[50:]}),
    ]
    found = measure(rooms, Blocks(features=[], fields=["time"]), 3, str)
    assert found.scales["time"] == pytest.approx([np.nanmean(time, dtype=float), np.nanstd(time, dtype=float)], 1e-7)
    assert (found.sizes.tolist(), found.class_counts.tolist()) == ([50, 50], [50, 50, 0])


def test_a_field_may_have_a_name_that_a_cloud_uses_itself():
    room = Room.from_arrays("a", COORD, None, 1, fields={"label": np.full(50, 5), "index": np.full(50, 7)})
    blocks = Blocks(features=[], fields=["label", "index"])
    points, label = blocks.collate([blocks.random_sample(room, np.random.default_rng(0))])
    assert points.feat.unique(dim=0).tolist() == [[5, 7]] and label.unique().tolist() == [1]


def test_a_cloud_names_what_it_lacks_and_can_be_pickled():
    cloud = pickle.loads(pickle.dumps(Cloud(coord=COORD, echo=COORD[:, 0])))
    assert np.array_equal(cloud.echo, COORD[:, 0]) and not hasattr(cloud, "color")
    with pytest.raises(sf.InputError, match="the points have no 'color', only: coord, echo"):
        cloud.color  # noqa: B018


def read_rows(file):
    return make_cloud(str(file), np.loadtxt(file), label=0)


def test_many_cached_rooms_hold_few_points_and_few_open_files(tmp_path):
    np.savetxt(file := tmp_path / "a.txt", np.random.default_rng(0).random((500, 3)))
    sources = [RoomSource(f"room {number}", [file], read_rows) for number in range(200)]
    cached_rooms(sources, tmp_path / "cache")
    is_linux = os.path.isdir("/proc/self/fd")
    files_before = len(os.listdir("/proc/self/fd")) if is_linux else 0
    tracemalloc.start()
    rooms = cached_rooms([source._replace(read=None) for source in sources], tmp_path / "cache")
    assert sum(len(room) for room in rooms) == 200 * 500 and rooms[-1].name == "room 199"
    held = len(pickle.dumps(rooms)), tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held[0] < 200 * 100 and held[1] < 200 * 3000  # a room's points take 9,000 bytes
    assert not is_linux or len(os.listdir("/proc/self/fd")) <= files_before + 64


@pytest.mark.parametrize("suffix", [".laz", ".csv", ".ply", ".npy"])
def test_a_training_scan_is_cached_in_chunks(tmp_path, monkeypatch, suffix):
    tile = downloads.terrain(count=60_000)
    fields = {"classification": np.array(tile.classification), "intensity": np.array(tile.intensity)}
    sf.io.write(tmp_path / f"val/a{suffix}", sf.io.Scan(tile.xyz, fields=fields))
    data = sf.data.LabelledScans(tmp_path, {"ground": 2, "rest": [5, 6]}, ignore=[1])
    data.select_inputs(Blocks(features=[], fields=["intensity"]).inputs)
    monkeypatch.setattr("sparsefuse.data.room.CHUNK_POINTS", 2000)
    monkeypatch.setattr("sparsefuse.data.datasets.labelled_scans.CHUNK_POINTS", 2000)
    Room.from_arrays("so that its kernels are loaded", COORD, None, 0)
    tracemalloc.start()
    (room,) = data.rooms("val")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tile.xyz.nbytes + (1 << 21) * (suffix == ".csv")  # text's dialect is read from its first MiB
    np.testing.assert_allclose(room.coord, (tile.xyz - tile.xyz.min(0))[room.index], atol=1e-4)
    assert np.array_equal(room.intensity, fields["intensity"][room.index])
    assert np.array_equal(room.label == 0, fields["classification"][room.index] == 2)
