"""The compiled loops of features, windows and votes, against brute force."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse.data import Blocks, Cloud, Room, features
from sparsefuse.ops.cpu.components import connected_components
from sparsefuse.ops.cpu.features import heights_above_lowest
from sparsefuse.ops.cpu.neighbors import nearest_neighbors
from sparsefuse.ops.cpu.windows import add_votes, normalize_rows

seeds = st.integers(0, 1000)


def distances(a, b):
    return np.linalg.norm(a[:, None].astype(float) - b, axis=2)


@given(seed=seeds, size=st.sampled_from([1, 12, 33, 700, 40_000]), k=st.integers(1, 12), is_lattice=st.booleans())
def test_nearest_neighbors(seed, size, k, is_lattice):
    rng, k = np.random.default_rng(seed), min(k, size)
    points, queries = (rng.random((count, 3), np.float32) * np.float32([9, 9, 2]) for count in (size, 60))
    points, queries = (points.round(), queries.round()) if is_lattice else (points, queries * 2 - 3)
    found, expected = nearest_neighbors(points, queries, k), distances(queries, points)
    assert all(len(set(rows)) == k for rows in found.tolist())
    np.testing.assert_allclose(np.take_along_axis(expected, found, 1), np.sort(expected)[:, :k], atol=1e-5)


@given(seed=seeds, size=st.integers(1, 300))
def test_local_shape(seed, size):
    coord = np.random.default_rng(seed).random((size, 3), np.float32) * np.float32([3, 2, 0.1])
    spread = coord[distances(coord, coord).argsort(1)[:, :12]].astype(float).std(1)
    expected = 2 * spread / np.maximum(np.linalg.norm(spread, axis=1, keepdims=True), 1e-6) - 1
    np.testing.assert_allclose(features.local_shape(Cloud(coord=coord)), expected, atol=1e-4)


@given(seed=seeds, size=st.integers(1, 400), side=st.sampled_from([1, 7, 40]))
def test_height(seed, size, side):
    rng = np.random.default_rng(seed)
    cells = rng.integers(-side, side, (size, 2))
    coord = np.c_[(cells + rng.uniform(0.1, 0.9, cells.shape)) / 2, rng.normal(50, 3, size)].astype(np.float32)
    apart, z = abs(cells[:, None] - cells).max(2), coord[:, 2]
    above = np.stack([z - np.where(apart <= reach, z, np.inf).min(1) for reach in (0, 1, 4, 13)], 1)
    expected = np.c_[np.log(above + 0.05) / 2, above.clip(max=2) - 1]
    np.testing.assert_allclose(features.height(Cloud(coord=coord)), expected, atol=1e-5)


@pytest.mark.parametrize("spacing", [0.0, 0.25])
def test_a_block_is_a_fair_draw_from_its_window(spacing):
    room = Room.from_arrays("box", np.random.default_rng(0).random((30_000, 3)) * [9, 9, 1], None, 0)
    blocks, coord = (
        Blocks(size=3, padding=0.5, points=500, features=["position"], spacing=spacing),
        room.coord,
    )
    for block in blocks.sliding_windows(room, 0.0):
        reach = abs(coord[:, :2] - block.centre).max(1) - 1e-4
        assert np.array_equal(np.sort(block.core), np.flatnonzero(reach <= 1.5))
        assert len(set(block.rows)) == 500 and (reach[block.rows] <= 2).all()
        assert np.array_equal(block.place_in_core >= 0, reach[block.rows] <= 1.5)
        assert coord[block.rows].mean(0) == pytest.approx(coord[reach <= 2].mean(0), abs=0.2)
        corner = np.float32([0, 0, coord[reach <= 2, 2].min()])
        assert not spacing or len(np.unique((coord[block.rows] - corner + 1e-4) // spacing, axis=0)) == 500
        sample = blocks.sample(room, block)
        np.testing.assert_allclose(sample.coord, coord[block.rows] - [*block.centre, 0], atol=1e-6)
        np.testing.assert_allclose(sample.to_bounds[:, 2], room.extent[2] - coord[block.rows, 2], atol=1e-6)


@given(seed=seeds, size=st.integers(1, 400), side=st.sampled_from([1, 7, 40]))
def test_opening(seed, size, side):
    rng = np.random.default_rng(seed)
    cells = rng.integers(-side, side, (size, 2))
    coord = np.c_[(cells + rng.uniform(0.1, 0.9, cells.shape)) / 2, rng.normal(50, 3, size)].astype(np.float32)
    apart, z = abs(cells[:, None] - cells).max(2), coord[:, 2]
    for found, reach in zip(heights_above_lowest(coord, 0.5, 999, (0, 1, 3), True).T, (0, 1, 4), strict=True):
        eroded = np.where(apart <= reach, z, np.inf).min(1)
        np.testing.assert_allclose(found, z - np.where(apart <= reach, eroded, -np.inf).max(1), atol=1e-5)


@given(seed=seeds, size=st.integers(1, 300))
def test_connected_components(seed, size):
    cells = np.unique(np.random.default_rng(seed).integers(10, size=(size, 3)), axis=0)
    grid = sf.SparseTensor(np.zeros((len(cells), 1)), np.insert(cells, 0, 0, axis=1)).grid
    reaches = abs(cells[:, None] - cells).max(2) <= 1
    for _ in range(9):
        reaches = (reaches.astype(np.float32) @ reaches.astype(np.float32)) > 0
    assert np.array_equal(connected_components(grid.link(grid, sf.ops.Window.of(3)).down().rows), reaches.argmax(1))


def test_votes_fade_towards_the_edge():
    coord, votes = np.array([[5, 5, 0], [6.5, 5, 0], [6.5, 3.5, 0], [7, 5, 0], [9, 9, 0]], float), np.ones((5, 2), "f4")
    probabilities, sources = np.float32([[1, 0], [0, 1]]), np.int32([0, 1, 1, 0])
    add_votes(votes, coord, np.arange(4), probabilities, sources, np.array([[5.0, 5, 0], [2, 2, 0], [1, 1, 0]]))
    np.testing.assert_allclose(votes - 1, [[1, 0], [0, 0.5], [0, 0.25], [1e-3, 0], [0, 0]], atol=1e-6)
    np.testing.assert_allclose(normalize_rows(votes)[:2], [[2 / 3, 1 / 3], [0.4, 0.6]], atol=1e-6)
