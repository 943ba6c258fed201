"""Normalisation, voxelization and kNN against brute force."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse import ops
from sparsefuse.structures import Geometry
from tests.oracles import close, random_points


def check_voxels(points, size):
    geometry = Geometry(points)
    voxels = geometry.voxels(size)
    cells, rows = voxels.grid.sites.valid_coords.long().cpu(), voxels.rows.cpu()
    assert cells.tolist() == sorted(map(list, set(map(tuple, cells.tolist()))))
    assert rows.unique().tolist() == list(range(len(cells)))
    assert (voxels.grid.coords[len(cells) :] == -1).all()
    assert torch.equal(
        voxels.grid.sites.index.rows.cpu()[voxels.grid.sites.box.keys(cells)].long(), torch.arange(len(cells))
    )
    assert (voxels.grid.sites.index.rows >= 0).sum() == len(cells)
    batch = geometry.clouds.batch.cpu()
    assert torch.equal(cells[rows, 0], batch)
    for cloud in batch.unique():
        own = batch == cloud
        xyz = points.coord.double().cpu()[own]
        xyz = xyz - xyz.amin(0)
        xyz = xyz / xyz.max().clamp(min=1e-30)
        step, cell = xyz.amax(0) / size, cells[rows[own], 1:]
        close(geometry.unit.coord.cpu()[own], xyz, 1e-5)
        close(voxels.centres.cpu()[rows[own]], (cell + 0.5) * step, 1e-5)
        assert ((cell >= 0) & (cell < size) & (xyz >= cell * step - 1e-5) & (xyz <= (cell + 1) * step + 1e-5)).all()
        assert not cell[:, step == 0].any()


@given(sizes=st.lists(st.integers(0, 300), min_size=1, max_size=4), size=st.integers(1, 32))
def test_voxels(sizes, size):
    check_voxels(random_points(sizes), size)


@pytest.mark.parametrize("size", [1, 5, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_voxels_on_awkward_clouds(path, size, dtype):
    points = random_points([2100, 0, 1, 40, 0])
    points.coord[-40:, 2] = 7.0
    shift = 5.4e6 if dtype == torch.float64 else 0.0
    check_voxels(sf.Points(points.coord.to(dtype) + shift, points.feat, points.offset).to(path), size)


def check_neighbors(points, cloud, k, dilation):
    """Compares distances, so that ties may fall either way."""
    geometry = Geometry(points)
    queries = torch.rand(len(cloud), 3) * 1.2 - 0.1
    device = points.coord.device
    found = ops.NeighborSearch(geometry.unit.coord, geometry.clouds).query(
        queries.to(device), cloud.to(device), k, dilation
    )
    xyz, batch = geometry.unit.coord.double().cpu(), geometry.clouds.batch.cpu()
    assert found.shape == (len(cloud), k)
    for query, number, rows in zip(queries, cloud, found.long().cpu(), strict=True):
        distances = (xyz[batch == number] - query).norm(dim=1).sort().values
        expected = distances[:: max(1, min(dilation, len(distances) // k))][:k]
        rows, padding = rows[: len(expected)], rows[len(expected) :]
        assert (padding == -1).all()
        assert (batch[rows] == number).all()
        assert len(rows.unique()) == len(rows)
        close((xyz[rows] - query).norm(dim=1), expected, 1e-6)


@given(sizes=st.lists(st.integers(0, 400), min_size=1, max_size=4), k=st.integers(1, 32), dilation=st.integers(1, 8))
def test_neighbors(sizes, k, dilation):
    check_neighbors(random_points(sizes), torch.randint(-1, len(sizes), (20,)), k, dilation)


@pytest.mark.parametrize(("k", "dilation"), [(1, 1), (32, 1), (5, 7), (32, 2), (32, 8)])
def test_neighbors_in_clouds_of_every_size(path, k, dilation):
    check_neighbors(random_points([700, 0, 3, 100, 33], device=path), torch.arange(-1, 5), k, dilation)


def test_neighbors_among_more_tiles_than_one_pass_holds(path):
    check_neighbors(random_points([50, 9000], device=path), torch.ones(3, dtype=torch.int64), 16, 1)


def test_neighbors_among_repeated_points(path):
    coord = torch.rand(3, 3).repeat(50, 1)
    check_neighbors(sf.Points(coord, coord).to(path), torch.zeros(2, dtype=torch.int64), 32, 2)


def test_too_many_neighbors_are_refused():
    geometry = Geometry(random_points([10]))
    with pytest.raises(sf.InputError, match="from 1 to 1024, not 512 × 4"):
        geometry.neighbors(geometry.voxels(2), 512, 4)
