"""The augmentations that imitate real scans, and the features that those must not change."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse.data import IGNORE, Blocks, Cloud, GeneratedRooms, features, scene_augment
from sparsefuse.data.augment import rotation

seeds = st.integers(0, 999)
ROOMS = GeneratedRooms(2, density=200).rooms("train")


def offices(rng):
    """Two whole rooms at any heading, with `id` 0 and 1."""
    samples = [Blocks(size=20, points=10**6).random_sample(room, rng) for room in ROOMS]
    for number, sample in enumerate(samples):
        sample["id"] = np.full(len(sample), number)
        sample.transform(rotation(rng.uniform(0, 7)))
    return samples


def corners(sample):
    """[2, 3] for each room."""
    return [np.percentile(sample.coord[sample.id == number], [0, 100], axis=0) for number in (0, 1)]


def field_with_a_house(rng):
    xy = rng.uniform(-12, 12, (10_000, 2))
    on_roof = abs(xy - [3, 0]).max(1) < 4
    return Cloud(coord=np.float32(np.c_[xy, 5.0 * on_roof])), on_roof


@given(seed=seeds)
def test_joined_rooms_share_a_floor_and_stand_a_wall_apart(seed):
    sample, other = offices(rng := np.random.default_rng(seed))
    scene_augment.JoinRooms(gap=0.3)(sample, other, rng)
    a, b = corners(sample)
    gaps = np.maximum(a[0] - b[1], b[0] - a[1])
    assert -1e-4 < gaps[:2].max() < 0.3001 and gaps[:2].min() < -3 and a[0, 2] == pytest.approx(b[0, 2], abs=1e-5)
    assert sorted(np.ptp(a, axis=0)) == pytest.approx(sorted(ROOMS[0].extent), abs=0.1)


@given(seed=seeds)
def test_stacked_rooms_lie_a_slab_apart_and_each_is_its_own_storey(seed):
    sample, other = offices(rng := np.random.default_rng(seed))
    alone = np.concatenate([features.storey_height(own) for own in (sample, other)])
    scene_augment.StackRooms(gap=3)(sample, other, rng)
    a, b = corners(sample)
    assert 0.299 < b[0, 2] - a[1, 2] < 3.001 and np.maximum(a[0] - b[1], b[0] - a[1])[:2].max() < -3
    np.testing.assert_allclose(features.storey_height(sample), alone, atol=0.15)


@given(seed=seeds, points=st.sampled_from([3000, 10**6]))
def test_an_aligned_sample_has_its_walls_along_the_axes_at_any_heading(seed, points):
    rng = np.random.default_rng(seed)
    room = sf.data.Room.from_arrays("turned", ROOMS[0].coord @ rotation(rng.uniform(0, 7)), None, 0)
    sample = Blocks(size=20, points=points, align=True).random_sample(room, rng)
    assert sorted(np.ptp(sample.coord, axis=0)) == pytest.approx(sorted(ROOMS[0].extent), abs=0.05)


@given(seed=seeds)
def test_a_window_is_cut_from_joined_rooms(seed):
    sample, other = offices(rng := np.random.default_rng(seed))
    scene_augment.StackRooms()(sample, other, rng)
    scene_augment.RandomWindow(size=3, height=4, points=900)(sample, rng)
    assert len(sample) == len(sample.label) == 900 and (abs(sample.coord).max(0) < [1.502, 1.502, 2.002]).all()


@given(seed=seeds)
def test_terrain_moves_points_straight_up_and_normals_with_them(seed):
    xy = np.random.default_rng(0).uniform(-20, 20, (50, 1, 2)) + np.array([[0, 0], [0.01, 0], [0, 0.01]])
    flat = np.c_[xy.reshape(-1, 2), np.zeros(150)]
    sample = Cloud(coord=flat.copy(), normal=np.tile([0, 0, 1], (150, 1)))
    scene_augment.RandomTerrain()(sample, np.random.default_rng(seed))
    a, b, c = sample.coord.reshape(50, 3, 3).swapaxes(0, 1)
    normal = np.cross(b - a, c - a)
    assert np.array_equal(sample.coord[:, :2], flat[:, :2]) and sample.coord[:, 2].any()
    np.testing.assert_allclose(sample.normal[::3], normal / np.linalg.norm(normal, axis=1)[:, None], atol=2e-3)


def test_thinning_spans_densities_fifty_times_apart():
    sizes = []
    for seed in range(200):
        scene_augment.RandomThinning()(sample := Cloud(coord=np.zeros((5000, 3))), np.random.default_rng(seed))
        sizes.append(len(sample))
    assert 70 < min(sizes) < 150 and 80 < sizes.count(5000) < 130


@given(seed=seeds)
def test_stray_points_are_added_unlabelled(seed):
    sample, _ = offices(rng := np.random.default_rng(seed))
    before = sample.take(np.arange(len(sample)))
    scene_augment.RandomStrayPoints(probability=1)(sample, rng)
    assert np.array_equal(sample.coord[: len(before)], before.coord) and 0 < len(sample) - len(before) <= 300
    assert np.array_equal(sample.label, [*before.label, *[IGNORE] * (len(sample) - len(before))])


@given(seed=seeds, grade=st.floats(0, 1), heading=st.floats(0, 7))
def test_ground_height_is_the_same_on_any_slope(seed, grade, heading):
    sample, on_roof = field_with_a_house(np.random.default_rng(seed))
    sample.coord[:, 2] += 40 + sample.coord[:, :2] @ [grade * np.cos(heading), grade * np.sin(heading)]
    heights = np.exp(2 * features.ground_height(sample)[:, :5]) - 0.05
    assert heights[~on_roof].max() < 0.15 and heights[on_roof, 3:] == pytest.approx(5, abs=0.3)


@given(seed=seeds)
def test_low_points_change_ground_height_only_in_their_own_cells(seed):
    sample, _ = field_with_a_house(rng := np.random.default_rng(seed))
    low = np.float32(rng.uniform([-6, -6, -20], [-3, 6, -2], (2, 3)))
    before, after = (features.ground_height(Cloud(coord=xyz)) for xyz in (sample.coord, np.r_[sample.coord, low]))
    is_far = abs(sample.coord[:, None, :2] - low[:, :2]).max(2).min(1) > 1
    assert (abs(after[:-2] - before)[is_far][:, [5, 6, 9]] < 0.1).mean() > 0.995


@pytest.mark.parametrize(
    "name",
    [
        "sparsefuse_s3dis", "sparsefuse_s3dis_small", "sparsefuse_scannet", "sparsefuse_airborne_small", "apcf_s3dis",
        "apcf_s3dis_small", "pointconv_s3dis_small", "pvc_sparse_s3dis_small", "pvc_sparse_demo", "minkunet_s3dis",
        "minkunet_s3dis_small",
    ],
)  # fmt: skip
def test_our_configs_read_nothing_from_a_scans_bounds(name):
    """A second scene far below, which moves every bound, changes no input of the first."""
    blocks, room = sf.build(sf.load_config(name).preprocess), ROOMS[0]
    blocks.size, blocks.points, blocks.spacing = 1.0, 10**6, 0

    def inputs(coord):
        scan = sf.data.Room.from_arrays("scan", coord, np.resize(room.color, coord.shape), 0)
        origin = coord.min(0)
        column = blocks._column(scan, centre := 2.0004 - origin[:2], np.arange(len(scan)), 0)
        (level,) = blocks._levels(scan, column.z)
        window = blocks._cut(scan, centre, level, column, 0)
        return blocks.to_points([blocks.sample(scan, window)]).feat[scan.index[window.rows].argsort()]

    alone, beside = inputs(room.coord), inputs(np.r_[room.coord, room.coord - np.float32([30, 40, 50])])
    assert alone.shape == beside.shape and ((alone - beside).abs() < 1e-2).float().mean() > 0.99
