import pytest
import torch
import torch.nn.functional as F

import sparsefuse as sf
from tests.layer_oracles import feature_selection, same_as_oracle
from tests.oracles import Lattice, close, exact, output_sites, random_coords, random_points, same_gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kernel", "padding", "rule"), [(2, 0, "floor"), (3, 1, "floor"), (3, 1, "touched")])
@pytest.mark.parametrize("kind", ["max", "mean"])
def test_pooling_counts_voxels_only(kind, kernel, padding, rule, dtype, device):
    fine = random_coords(2000, 14, low=-5)
    coarse = output_sites(fine, kernel, 2, padding, 1, rule)
    feat = (-1 - torch.rand(2000, 3)).to(device, dtype).requires_grad_()
    layer = (sf.nn.SparseMaxPool3d if kind == "max" else sf.nn.SparseAvgPool3d)(kernel, 2, sites=rule)
    out = layer(sf.SparseTensor(feat, fine.to(device)))

    lattice, (x,) = Lattice(fine, coarse, 2), exact(feat)
    if kind == "max":
        expected = lattice.read("coarse", F.max_pool3d(lattice.fill("fine", x, -torch.inf), kernel, 2, padding))
    else:
        sums = [F.avg_pool3d(lattice.fill("fine", values), kernel, 2, padding) for values in (x, torch.ones_like(x))]
        expected = lattice.read("coarse", sums[0]) / lattice.read("coarse", sums[1])
    assert out.coords.tolist() == coarse.tolist()
    same_gradients(out.feat, [feat], expected, [x])


def test_an_empty_window_pools_to_zero():
    x = sf.SparseTensor(torch.tensor([[-3.0]]), torch.tensor([[0, 1, 1, 1]]))
    assert sf.nn.SparseMaxPool3d(1, 2)(x).feat.tolist() == sf.nn.SparseAvgPool3d(1, 2)(x).feat.tolist() == [[0]]


@pytest.mark.parametrize(("layer", "method"), [(sf.nn.GlobalMaxPool, torch.amax), (sf.nn.GlobalAvgPool, torch.mean)])
def test_global_pooling(path, layer, method):
    coords = random_coords(200, 6) * torch.tensor([2, 1, 1, 1])
    feat = (-1 - torch.rand(200, 3)).to(path).requires_grad_()
    (x,) = exact(feat)
    zeros = x.new_zeros(3)
    expected = torch.stack([method(x[coords[:, 0] == 0], 0), zeros, method(x[coords[:, 0] == 2], 0), zeros])
    voxels = sf.SparseTensor(feat, coords.to(path))
    same_gradients(layer()(voxels, batch_size=4), [feat], expected, [x])
    assert layer()(voxels).shape == (3, 3)
    with pytest.raises(sf.InputError, match="batch_size is 2, but the voxels belong to 3 clouds"):
        layer()(voxels, batch_size=2)


@pytest.mark.parametrize(
    "layer", [sf.nn.SparseMaxPool3d, sf.nn.SparseAvgPool3d, sf.nn.GlobalMaxPool, sf.nn.GlobalAvgPool]
)
def test_pooling_no_voxels(layer):
    out = layer()(sf.SparseTensor(torch.zeros(0, 3), torch.zeros(0, 4, dtype=torch.int32)))
    assert getattr(out, "feat", out).shape == (0, 3)


def test_channel_attention_alone():
    layer, points = sf.nn.ChannelAttention(), random_points([50, 20], channels=6)
    torch.nn.init.constant_(layer.gamma, 0.7)
    expected = [x + 0.7 * x @ (x.T @ x / len(x)).softmax(1).T for x in points.feat.double().split([50, 20])]
    close(layer(points.feat, points.clouds), torch.cat(expected))


@pytest.mark.parametrize("devoxelized", [True, False])
def test_fsm_alone(devoxelized):
    layer, clouds, batch = sf.nn.FSM(16), random_points([50, 20]).clouds, torch.tensor([0] * 50 + [1] * 20)
    point, voxel = (torch.randn(count, 16, requires_grad=True) for count in (70, 4))
    rows = batch * 2 + torch.randint(2, (70,))
    same_as_oracle(
        layer,
        lambda: layer(point, voxel[rows], clouds) if devoxelized else layer(point, voxel, clouds, rows),
        lambda w, point, voxel: feature_selection(w, point, voxel[rows], batch),
        1e-4,
        [point, voxel],
    )


def test_fsm_needs_each_points_voxel():
    points = random_points([50, 20], channels=8)
    with pytest.raises(sf.InputError, match="4 rows of features for 70 points"):
        sf.nn.FSM(8)(points.feat, torch.randn(4, 8), points.clouds)


def test_weights_have_torchs_shapes_on_every_engine(engine):
    assert sf.nn.SubmanifoldConv3d(2, 4, (1, 3, 5), engine=engine).weight.shape == (4, 2, 1, 3, 5)
    assert sf.nn.SparseConv3d(2, 4, engine=engine).weight.shape == (4, 2, 2, 2, 2)
    assert sf.nn.SparseConvTranspose3d(2, 4, engine=engine).weight.shape == (2, 4, 2, 2, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sf.nn.SubmanifoldConv3d(1, 1, 2), "kernel_size must be odd"),
        (lambda: sf.nn.SubmanifoldConv3d(1, 1, (3, 3)), "kernel_size must be one integer or three"),
        (lambda: sf.nn.SparseConv3d(1, 1, stride=0), "stride must be one integer or three, each 1 or more"),
        (lambda: sf.nn.SparseConv3d(1, 1, sites="flor"), "did you mean 'floor'"),
        (lambda: sf.nn.SparseConv3d(1, 1, engine="spcnov"), "unknown engine 'spcnov'; did you mean 'spconv'"),
        (lambda: sf.nn.SparseConv3d(2, 1)(sf.SparseTensor([[1.0]], [[0, 0, 0, 0]])), r"in_channels=2.*\[1, 1\]"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(sf.InputError, match=message):
        build()
