from collections import defaultdict

import numpy as np
import pytest
import torch

import sparsefuse as sf
from tests.oracles import close, exact, random_coords, random_points, same_gradients

XYZ, FEAT = torch.zeros(4, 3), torch.zeros(4, 2)


def with_value(tensor, value):
    return tensor.index_fill(0, torch.tensor(2), value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((with_value(XYZ, torch.nan), FEAT), "coord holds NaN or infinity, first in row 2"),
        ((XYZ, with_value(FEAT, torch.inf)), "feat holds NaN or infinity, first in row 2"),
        ((XYZ[:, :2], FEAT), r"coord must be \[N, 3\], not \[4, 2\]"),
        ((XYZ, FEAT[:3]), r"feat must be \[4, C\]"),
        ((XYZ, FEAT.byte()), "feat must be floating point"),
        ((XYZ, FEAT, [2, 2]), "cumulative ends, rising to 4"),
        ((XYZ, FEAT, [3, 1, 4]), "cumulative ends, rising to 4"),
        ((XYZ, FEAT, [4.0]), "offset must be integers"),
    ],
)
def test_bad_points(arguments, message):
    with pytest.raises(sf.InputError, match=message):
        sf.Points(*arguments)


def test_points_from_arrays_keep_their_precision():
    points = sf.Points(np.full((4, 3), 5_400_000.125), np.zeros((4, 1)), np.array([1, 1, 4], np.int32))
    assert points.coord[0, 0].item() == 5_400_000.125
    assert points.clouds.batch.tolist() == [0, 2, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FEAT, torch.zeros(4, 4)), "coords must be integers"),
        ((FEAT, torch.zeros(3, 4).int()), r"feat must be \[3, C\]"),
    ],
)
def test_bad_sparse_tensors(arguments, message):
    with pytest.raises(sf.InputError, match=message):
        sf.SparseTensor(*arguments)


@pytest.mark.parametrize(("reduce", "method"), [("mean", torch.mean), ("max", torch.amax)])
def test_points_to_voxels_and_back(path, reduce, method):
    """Whole millimetres put many points exactly on a cell's border, and UTM offsets round them."""
    millimetres, feat = torch.randint(0, 30, (500, 3)) * 10, torch.randn(500, 2, device=path, requires_grad=True)
    coord = millimetres.double() / 1000 + torch.tensor([5e5 + 0.3, 5.4e6, -12.0], dtype=torch.float64)
    x, rows = sf.SparseTensor.from_points(sf.Points(coord.to(path), feat, [300, 300, 500]), 0.05, reduce)

    cells = torch.cat([(cloud - cloud.amin(0)) // 50 for cloud in millimetres.split(300)])
    cells = torch.cat([torch.arange(500)[:, None] // 300 * 2, cells], 1)
    members = defaultdict(list)
    for row, cell in enumerate(cells.tolist()):
        members[tuple(cell)].append(row)
    (y,) = exact(feat)
    assert x.coords.tolist() == sorted(map(list, members))
    assert x.coords[rows].tolist() == cells.tolist()
    same_gradients(
        x.to_points(rows), [feat], torch.stack([method(y[members[tuple(c)]], 0) for c in cells.tolist()]), [y]
    )


def test_a_voxel_size_too_small_for_the_cloud():
    with pytest.raises(sf.InputError, match="within ±2"):
        sf.SparseTensor.from_points(random_points([10]), 1e-20)


def test_to_dense_and_back(device):
    coords, feat = random_coords(100, 6, low=-2).to(device), torch.randn(100, 3, device=device, requires_grad=True)
    dense = sf.SparseTensor(feat, coords).to_dense((3, 6, 7, 8), origin=(-2, -2, -2))
    assert dense.shape == (3, 3, 6, 7, 8)
    assert dense.count_nonzero() == 300
    assert all(
        torch.equal(dense[b, :, x + 2, y + 2, z + 2], row)
        for (b, x, y, z), row in zip(coords.tolist(), feat, strict=True)
    )
    back = sf.SparseTensor.from_dense(dense)
    assert torch.equal(back.to_dense((3, 6, 7, 8)), dense)
    assert back.to_dense().shape == (2, 3, 6, 6, 6)
    close(torch.autograd.grad(back.feat.square().sum(), feat)[0], 2 * feat)


@pytest.mark.parametrize(
    ("site", "shape", "message"),
    [
        ([0, -1, 0, 0], None, "outside origin"),
        ([0, 4, 0, 0], (1, 4, 4, 4), "outside origin"),
        ([0, *[10**6] * 3], None, "past 2"),
    ],
)
def test_to_dense_never_drops_or_wraps_a_site(site, shape, message):
    with pytest.raises(sf.InputError, match=message):
        sf.SparseTensor([[1.0]], [site]).to_dense(shape)
