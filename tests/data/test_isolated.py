"""Which points are set aside, and which thin real things are not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsefuse.data import GeneratedRooms, Room, make_cloud
from tests import downloads

seeds = st.integers(0, 999)
OFFICE = np.array(GeneratedRooms(1).rooms("train")[0].coord, float)
TILE = downloads.terrain(side=40, count=30_000).xyz


def isolated_rows(*parts):
    room = Room.from_arrays("scan", np.concatenate(parts), None, 0, limit=np.inf)
    return sorted(room.index[room.isolated])


def rows_after(scan, strays):
    return list(range(len(scan), len(scan) + len(strays)))


@given(seed=seeds, count=st.integers(1, 40), reach=st.sampled_from([5, 30, 1e4]))
def test_scattered_points_around_a_room_are_set_aside_and_leave_its_bounds(seed, count, reach):
    strays = OFFICE.mean(0) + np.random.default_rng(seed).uniform(-reach, reach, (count, 3))
    strays = strays[((strays < -1.2) | (strays > OFFICE.max(0) + 1.2)).any(1)]
    room = Room.from_arrays("scan", np.r_[OFFICE, strays], None, 0)
    assert sorted(room.index[room.isolated]) == rows_after(OFFICE, strays)
    np.testing.assert_allclose(room.extent, np.ptp(OFFICE, axis=0), atol=1e-4)


@given(seed=seeds, count=st.integers(2, 150))
def test_a_cluster_under_the_floor_is_set_aside(seed, count):
    cluster = np.random.default_rng(seed).normal([2, 2, -4], 0.1, (count, 3))
    assert isolated_rows(OFFICE, cluster) == rows_after(OFFICE, cluster)


@given(seed=seeds)
def test_low_points_are_set_aside(seed):
    low = np.random.default_rng(seed).uniform([0, 0, -20], [40, 40, -6], (20, 3))
    found = isolated_rows(TILE, low)
    assert set(found) <= set(rows_after(TILE, low)) and len(found) >= 18  # four may lie in line by chance


@given(seed=seeds, step=st.sampled_from([0.3, 1.5, 4]), heading=st.floats(0, 1.5))
def test_a_wire_is_kept(seed, step, heading):
    along = np.arange(-30, 30, step) + np.random.default_rng(seed).uniform(0, step / 2, len(np.arange(-30, 30, step)))
    wire = np.c_[20 + along * np.cos(heading), 20 + along * np.sin(heading), 25 + along**2 / 900]
    assert isolated_rows(TILE, wire) == []


@given(seed=seeds, thinning=st.sampled_from([1, 10, 100]))
def test_a_sparse_survey_beside_a_dense_one_is_kept(seed, thinning):
    sparse = np.random.default_rng(seed).uniform([40, 0, 0], [140, 100, 0.1], (190_000 // thinning, 3))
    assert len(isolated_rows(TILE, sparse)) <= (len(TILE) + len(sparse)) / 10_000


def test_the_far_rings_of_a_driving_scan_are_kept():
    angle, ring = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 2 * np.pi, 2000), np.linspace(1.2, 25, 56)))
    radius = 1.7 / np.tan(np.radians(ring))
    assert isolated_rows(np.c_[radius * np.cos(angle), radius * np.sin(angle), 0 * radius]) == []


@pytest.mark.parametrize("count", [1, 2, 99])
def test_a_scan_of_a_few_points_keeps_them_all(count):
    assert isolated_rows(np.random.default_rng(0).random((count, 3)) ** 9 * 100) == []


def test_chunks_and_tiles_find_the_same_points(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    low = rng.uniform([0, 0, -20], [400, 40, -8], (60, 3))
    coord = np.r_[rng.uniform(0, [400, 40, 0.1], (150_000, 3)), low, [[-900, 0, 0]]]
    monkeypatch.setattr("sparsefuse.data.room.CHUNK_POINTS", 60_000)
    order = coord[:, 1].argsort()
    Room.write(tmp_path, "scan", (make_cloud("scan", coord[rows]) for rows in np.array_split(order, 5)))
    room = Room.open("scan", tmp_path)
    assert sorted(order[room.index[room.isolated]]) == list(range(150_000, len(coord)))
    assert room.extent == pytest.approx([400, 40, 0.1], abs=0.05)
    assert sorted([*room.cells.near(np.zeros(2), 2000), *room.isolated]) == list(range(len(coord)))
