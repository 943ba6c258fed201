import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse.data import IGNORE, Blocks, GeneratedRooms, Room, TrainingBlocks
from sparsefuse.data.sample import Sample

sides = st.sampled_from([0.0, 0.3, 2.0, 2.01, 5.0, 31.0])


def random_room(extent, count, seed=0):
    rng = np.random.default_rng(seed)
    coord = rng.random((count, 3)) ** 2 * extent
    return Room.from_arrays("room", coord, rng.integers(256, size=(count, 3)), rng.integers(5, size=count))


@given(x=sides, y=sides, count=st.integers(1, 3000), overlap=st.sampled_from([0.0, 0.5]))
def test_cores_cover_every_point(x, y, count, overlap):
    room, covered = random_room([x, y, 3], count), set()
    for block, core in Blocks(points=50).cover(room, overlap):
        reach = abs(room.points["coord"][:, :2] - block.centre).max(1)
        assert set(np.flatnonzero(reach < 0.999)) <= set(core) <= set(np.flatnonzero(reach < 1.001))
        assert (reach[block.rows] < 1.501).all()
        assert len(set(block.rows)) == len(block.rows) >= min(50, (reach < 1.499).sum())
        assert block.core.any() and block.core.tolist() == np.isin(block.rows, core).tolist()
        covered.update(core)
    assert len(covered) == count


def test_padding_is_input_but_carries_no_label():
    room, blocks = random_room([6, 6, 3], 20_000), Blocks(points=500, features=["color", "position"])
    block = blocks.random(room, np.random.default_rng(3))
    points, label = blocks.collate([blocks.sample(block)])
    padding = points.coord[:, :2].abs().amax(1).numpy() > 1.0001
    assert len(points) == 500 and 0 < padding.sum() < 500
    assert label.tolist() == np.where(padding, IGNORE, room.points["label"][block.rows]).tolist()
    np.testing.assert_allclose(points.feat[:, :3], room.points["color"][block.rows] / 127.5 - 1, atol=1e-6)
    np.testing.assert_allclose(points.feat[:, 3:], room.points["coord"][block.rows] - [*block.centre, 0], atol=1e-6)


def test_a_block_depends_on_its_seed_and_index_alone():
    def blocks(seed):
        return TrainingBlocks(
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
    sample = Sample(coord.copy(), coord.copy(), coord.copy(), np.zeros(20))
    sf.build({"type": name})(sample, np.random.default_rng(2))
    assert np.array_equal(sample.coord[:, 2], coord[:, 2]) and not np.allclose(sample.coord, coord)
    np.testing.assert_allclose(sample.coord @ sample.coord.T, coord @ coord.T, atol=1e-5)


@pytest.mark.parametrize("count", [1, 500])
def test_local_shape_of_a_wall(count):
    coord = np.random.default_rng(0).random((count, 3), np.float32) * np.float32([1, 0, 1])
    shape = sf.data.features.local_shape(Sample(coord, coord, coord, np.zeros(count)))
    assert (shape[:, 1] == -1).all()
    np.testing.assert_allclose(np.linalg.norm((shape + 1) / 2, axis=1), float(count > 1), atol=1e-5)


def test_generated_rooms_hold_every_class_and_share_none_between_splits():
    data = GeneratedRooms(3, 2, density=50)
    rooms = data.rooms("train") + data.rooms("val")
    assert all(set(room.points["label"]) == set(range(len(data.classes))) for room in rooms)
    assert len({tuple(room.extent) for room in rooms}) == 5


def test_a_forked_worker_can_search_for_neighbours():
    """It hangs if the k-d tree has threads of its own, which depends on what a fresh process imports first."""
    script = """
from sparsefuse.data import Blocks, GeneratedRooms, TrainingBlocks
from torch.utils.data import DataLoader
blocks = Blocks(points=500, features=["local_shape"])
data = TrainingBlocks(GeneratedRooms(1).rooms("train"), blocks, [], 0)
blocks.collate([data[0]])
(batch,) = DataLoader(data, sampler=[0], num_workers=1, collate_fn=blocks.collate, timeout=60)
print(len(batch.points))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "500\n"


def test_a_spacing_keeps_one_point_of_each_cube():
    room = random_room([3, 3, 1], 20_000)
    ((block, _),) = Blocks(size=5, points=10**6, spacing=0.25).cover(room, 0)
    cubes = ((room.points["coord"] + 1e-4) // 0.25).astype(int)
    assert sorted(map(tuple, cubes[block.rows])) == sorted(set(map(tuple, cubes)))


@pytest.mark.parametrize("spacing", [0, 0.1])
def test_a_block_is_the_same_in_any_tile_that_holds_it(spacing):
    room, blocks = random_room([9, 7, 3], 20_000), Blocks(points=300, spacing=spacing)
    part = room.points[room.points["coord"][:, 0] < 5][::-1]
    region = np.array([[0, 0], [1, 7]])
    covers = [blocks.cover(own, 0.3, 1, region) for own in (room, Room.from_points("tile", part, room.extent))]
    for (whole, _), (tile, _) in zip(*covers, strict=True):
        assert np.array_equal(whole.room.take(whole.rows), tile.room.take(tile.rows))


def tilted_plane():
    rng = np.random.default_rng(0)
    normal = np.float32([1, 2, 2]) / 3
    coord = np.cross(rng.random((200, 3), np.float32), normal)
    return Sample(coord, coord.copy(), coord.copy(), np.arange(200), np.tile(normal, (200, 1)), {"id": np.arange(200)})


@given(name=st.sampled_from(["RandomTurnAndFlip", "RandomRotate", "RandomScale"]), seed=st.integers(0, 99))
def test_normals_stay_perpendicular(name, seed):
    sample, options = tilted_plane(), {"low": 0.5, "high": 2, "per_axis": True} if name == "RandomScale" else {}
    sf.build({"type": name, **options})(sample, np.random.default_rng(seed))
    np.testing.assert_allclose((sample.coord * sample.normal).sum(1), 0, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(sample.normal, axis=1), 1, atol=1e-5)


@given(name=st.sampled_from(["RandomDropout", "RandomCrop"]), seed=st.integers(0, 99))
def test_what_is_kept_of_a_sample_stays_together(name, seed):
    whole, sample = tilted_plane(), tilted_plane()
    sf.build({"type": name})(sample, np.random.default_rng(seed))
    assert len(sample.label) >= (160 if name == "RandomDropout" else 48)
    assert np.array_equal(sample.fields["id"], sample.label) and np.array_equal(sample.coord, whole.coord[sample.label])


def test_height_is_above_the_ground_at_any_altitude():
    x, y = (axis.ravel() for axis in np.mgrid[-20:20:0.25, -20:20:0.25])
    on_roof = np.maximum(abs(x), abs(y)) < 1.5
    coord = np.float32(np.c_[x, y, 900 + 1.5 * on_roof])
    near = sf.data.features.height(Sample(coord, None, None, x))[:, 4:] + 1
    assert not near[~on_roof].any()
    assert near[(x == 0) & (y == 0)].tolist() == [[0, 0, 1.5, 1.5]]
