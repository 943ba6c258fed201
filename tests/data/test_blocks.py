import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse.data import IGNORE, Blocks, Cloud, GeneratedRooms, Room, TrainingSamples

sides = st.sampled_from([0.0, 0.3, 2.0, 2.01, 5.0, 31.0])


def random_room(extent, count, seed=0):
    rng = np.random.default_rng(seed)
    coord = rng.random((count, 3)) ** 2 * extent
    return Room.from_arrays("room", coord, rng.integers(256, size=(count, 3)), rng.integers(5, size=count))


@given(x=sides, y=sides, count=st.integers(1, 3000), overlap=st.sampled_from([0.0, 0.5]))
def test_cores_cover_every_point(x, y, count, overlap):
    room, covered = random_room([x, y, 3], count), set()
    for window in Blocks(points=50).sliding_windows(room, overlap):
        reach, is_core = abs(room.coord[:, :2] - window.centre).max(1), window.place_in_core >= 0
        reach[room.isolated] = np.inf
        assert set(np.flatnonzero(reach < 0.999)) <= set(window.core) <= set(np.flatnonzero(reach < 1.001))
        assert (reach[window.rows] < 1.501).all()
        assert len(set(window.rows)) == len(window.rows) >= min(50, (reach < 1.499).sum())
        assert is_core.any() and is_core.tolist() == np.isin(window.rows, window.core).tolist()
        assert np.array_equal(window.core[window.place_in_core[is_core]], window.rows[is_core])
        covered.update(window.core)
    assert len(covered) == count - len(room.isolated)


def test_padding_is_input_but_carries_no_label():
    room, blocks = random_room([6, 6, 3], 20_000), Blocks(points=500, features=["color", "position"])
    window = blocks.random_window(room, np.random.default_rng(3))
    points, label = blocks.collate([blocks.sample(room, window)])
    padding = points.coord[:, :2].abs().amax(1).numpy() > 1.0001
    assert len(points) == 500 and 0 < padding.sum() < 500
    assert label.tolist() == np.where(padding, IGNORE, room.label[window.rows]).tolist()
    np.testing.assert_allclose(points.feat[:, :3], room.color[window.rows] / 127.5 - 1, atol=1e-6)
    np.testing.assert_allclose(points.feat[:, 3:], room.coord[window.rows] - [*window.centre, 0], atol=1e-6)


def with_stray_point(count):
    """The same room of 10 m, alone and with one more point 100 km off."""
    coord = np.random.default_rng(0).random((count, 3)) * [10, 10, 0.01]
    return [Room.from_arrays("room", xyz, None, 0) for xyz in (coord, np.r_[coord, [[1e5, 1e5, 0]]])]


def test_a_far_part_adds_only_its_own_windows(monkeypatch):
    visited, column = [], Blocks._column
    monkeypatch.setattr(Blocks, "_column", lambda *args: visited.append(len(args[3])) or column(*args))
    coord = np.random.default_rng(0).random((50_000, 3)) * [10, 10, 0.01]
    room = Room.from_arrays("room", np.r_[coord, coord[:900] / 10 + [1e5, 1e5, 0]], None, 0)
    windows = list(Blocks(features=["position"]).sliding_windows(room, 0.0))
    assert sum(len(window.core) for window in windows) >= len(room)
    assert len(visited) <= 7 * 7 + 4 and sum(visited) < 5 * len(room)


@given(seed=st.integers(0, 99), overlap=st.sampled_from([0.0, 0.4]), tall=st.sampled_from([1, 3.001, 4, 40]))
def test_a_tall_scene_is_cut_vertically_and_only_where_it_has_points(seed, overlap, tall):
    coord = np.random.default_rng(seed).random((6000, 3)) * [4, 3, tall]
    coord[:1000, 2] += 900
    room, blocks, margins = Room.from_arrays("tower", coord, None, 0), Blocks(height=3, points=10**6), {}
    windows = list(blocks.sliding_windows(room, overlap))
    for window in windows:
        assert abs(blocks.sample(room, window).coord[:, 2]).max() <= 1.501
        for row, z in zip(window.core, room.coord[window.core, 2], strict=True):
            margins[row] = max(margins.get(row, 0), 1.5 - abs(z - window.level))
    assert len(windows) <= 6 * (2 * tall / 1.5 + 6) and len(margins) == len(room) - len(room.isolated)
    z = room.coord[list(margins), 2]
    assert (np.array(list(margins.values()))[(z > 1) & (z < tall - 1)] > 0.7).all()


def test_training_windows_reach_every_storey():
    coord = np.random.default_rng(0).random((9000, 3)) * [3, 3, 30]
    room, blocks = Room.from_arrays("tower", coord, None, 0), Blocks(height=4, points=10**6)
    windows = [blocks.random_window(room, np.random.default_rng(seed)) for seed in range(60)]
    assert all(3.8 < np.ptp(room.coord[window.rows, 2]) <= 4.001 for window in windows)
    assert min(window.level for window in windows) < 3 and max(window.level for window in windows) > 27


def test_a_spacing_gives_a_dense_scan_the_sample_of_a_moderate_one():
    blocks, rng = Blocks(size=4, padding=0, spacing=0.1, points=10**6), np.random.default_rng(0)
    for count in (12_000, 900_000):
        room = Room.from_arrays("floor", rng.random((count, 3)) * [4, 4, 0], None, 0)
        assert len(blocks.random_sample(room, rng)) == pytest.approx(1600, rel=0.03)


@pytest.mark.parametrize("spacing", [0, 0.05])
def test_a_stray_point_does_not_thin_the_training_windows(spacing):
    blocks = Blocks(size=2, padding=0, points=1000, spacing=spacing, features=["position"])
    for room in with_stray_point(600_000):
        sizes = [len(blocks.random_sample(room, np.random.default_rng(seed))) for seed in range(9)]
        assert np.median(sizes) == 1000


def test_a_block_depends_on_its_seed_and_index_alone():
    def blocks(seed):
        return TrainingSamples(
            GeneratedRooms(2, density=50).rooms("train"), Blocks(points=99), [sf.data.augment.RandomScale()], seed
        )

    first, second = blocks(0), blocks(0)
    second[3]
    assert np.array_equal(first[7].coord, second[7].coord)
    assert not np.array_equal(first[7].coord, first[8].coord)
    assert not np.array_equal(first[7].coord, blocks(1)[7].coord)


@pytest.mark.parametrize("name", ["RandomTurnAndFlip", "RandomRotate"])
def test_turns_keep_heights_and_distances(name):
    coord = np.random.default_rng(0).random((20, 3), np.float32)
    sample = Cloud(coord=coord.copy())
    sf.build({"type": name})(sample, np.random.default_rng(2))
    assert np.array_equal(sample.coord[:, 2], coord[:, 2]) and not np.allclose(sample.coord, coord)
    np.testing.assert_allclose(sample.coord @ sample.coord.T, coord @ coord.T, atol=1e-5)


@pytest.mark.parametrize("count", [1, 500])
def test_local_shape_of_a_wall(count):
    coord = np.random.default_rng(0).random((count, 3), np.float32) * np.float32([1, 0, 1])
    shape = sf.data.features.local_shape(Cloud(coord=coord))
    assert (shape[:, 1] == -1).all()
    np.testing.assert_allclose(np.linalg.norm((shape + 1) / 2, axis=1), float(count > 1), atol=1e-5)


def test_generated_rooms_hold_every_class_and_share_none_between_splits():
    data = GeneratedRooms(3, 2, density=50)
    rooms = [*data.rooms("train"), *data.rooms("val")]
    assert all(set(room.label) == set(range(len(data.classes))) for room in rooms)
    assert len({tuple(room.extent) for room in rooms}) == 5


def test_a_forked_worker_can_search_for_neighbours():
    """It hangs if the k-d tree has threads of its own, which depends on what a fresh process imports first."""
    script = """
from sparsefuse.data import Blocks, GeneratedRooms, TrainingSamples
from torch.utils.data import DataLoader
blocks = Blocks(points=500, features=["local_shape"])
data = TrainingSamples(GeneratedRooms(1).rooms("train"), blocks, [], 0)
blocks.collate([data[0]])
(batch,) = DataLoader(data, sampler=[0], num_workers=1, collate_fn=blocks.collate, timeout=60)
print(len(batch.points))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "500\n"


def test_a_spacing_keeps_one_point_of_each_cube():
    room = random_room([3, 3, 1], 20_000)
    (window,) = Blocks(size=5, points=10**6, spacing=0.25).sliding_windows(room, 0)
    cubes = ((room.coord + 1e-4) // 0.25).astype(int)
    assert sorted(map(tuple, cubes[window.rows])) == sorted(set(map(tuple, cubes)))


@pytest.mark.parametrize("spacing", [0, 0.1])
def test_a_block_is_the_same_in_any_tile_that_holds_it(spacing):
    room, blocks = random_room([9, 7, 3], 20_000), Blocks(points=300, spacing=spacing)
    tile = room.crop(np.flatnonzero(room.cells.cells_of()[:, 0] * room.cells.cell_size < 5))
    assert len(tile) < len(room)
    boxes = np.array([[[0, 0]], [[1, 7]]])
    for whole, part in zip(*(blocks.sliding_windows(own, 0.3, 1, boxes) for own in (room, tile)), strict=True):
        assert np.array_equal(room.records[whole.rows], tile.records[part.rows])


def tilted_plane():
    rng = np.random.default_rng(0)
    normal = np.float32([1, 2, 2]) / 3
    coord = np.cross(rng.random((200, 3), np.float32), normal)
    return Cloud(coord=coord, label=np.arange(200), normal=np.tile(normal, (200, 1)), id=np.arange(200))


@given(name=st.sampled_from(["RandomTurnAndFlip", "RandomRotate", "RandomScale"]), seed=st.integers(0, 99))
def test_normals_stay_perpendicular(name, seed):
    sample, options = tilted_plane(), {"low": 0.5, "high": 2, "per_axis": True} if name == "RandomScale" else {}
    sf.build({"type": name, **options})(sample, np.random.default_rng(seed))
    is_identity = name == "RandomTurnAndFlip" and np.array_equal(sample.coord, tilted_plane().coord)  # one in eight
    assert is_identity or not np.allclose(sample.normal, tilted_plane().normal, atol=1e-6)
    np.testing.assert_allclose((sample.coord * sample.normal).sum(1), 0, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(sample.normal, axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(("name", "least"), [("RandomDropout", 160), ("RandomCrop", 48)])
def test_what_is_kept_of_a_sample_stays_together(name, least):
    whole, sizes = tilted_plane(), []
    for seed in range(20):
        sf.build({"type": name})(sample := tilted_plane(), np.random.default_rng(seed))
        assert np.array_equal(sample.id, sample.label) and np.array_equal(sample.coord, whole.coord[sample.label])
        sizes.append(len(sample))
    assert least <= min(sizes) < (least + 200) / 2


def test_a_sphere_crop_keeps_the_nearest_points_of_one():
    whole = tilted_plane()
    sf.data.augment.SphereCrop(30)(sample := tilted_plane(), np.random.default_rng(0))
    nearest = np.linalg.norm(whole.coord[:, None] - whole.coord, axis=2).argsort(1)[:, :30]
    assert sample.id.tolist() in np.sort(nearest).tolist()


def test_mix3d_adds_a_second_sample_that_had_the_earlier_augmentations():
    rooms = [Room.from_arrays(str(label), np.random.default_rng(0).random((50, 3)), None, label) for label in range(9)]
    lift = lambda sample, rng: sample.transform(np.diag([1, 1, -1]))  # noqa: E731
    samples = TrainingSamples(rooms, Blocks(features=["position"]), [lift, sf.data.augment.Mix3D(0.5)], 0)
    drawn = [samples[index] for index in range(40)]
    assert {len(sample) for sample in drawn} == {50, 100} and max(len(set(s.label)) for s in drawn) == 2
    assert all((sample.coord[:, 2] <= 0).all() and len(sample.label) == len(sample) for sample in drawn)


def test_height_is_above_the_ground_at_any_altitude():
    x, y = (axis.ravel() for axis in np.mgrid[-20:20:0.25, -20:20:0.25])
    on_roof = np.maximum(abs(x), abs(y)) < 1.5
    coord = np.float32(np.c_[x, y, 900 + 1.5 * on_roof])
    near = sf.data.features.height(Cloud(coord=coord))[:, 4:] + 1
    assert not near[~on_roof].any()
    assert near[(x == 0) & (y == 0)].tolist() == [[0, 0, 1.5, 1.5]]
