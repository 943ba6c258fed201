"""Inputs on which sparse-convolution packages are known to go wrong."""

import gc
import weakref
from importlib import import_module

import pytest
import torch

import sparsefuse as sf
from sparsefuse.engines import Engine, NativeEngine
from tests.conftest import require
from tests.oracles import close, dense_conv, exact, output_sites, random_coords, same_gradients


def summing(layer):
    """With every weight 1, a layer adds up the features that it sees."""
    torch.nn.init.ones_(layer.weight)
    return layer


def tensor(coords, values, device="cpu"):
    return sf.SparseTensor(
        torch.tensor(values, dtype=torch.float32, device=device)[:, None], torch.tensor(coords, device=device)
    )


FAR = [[0, -2, 0, 0], [0, -1, 0, 0], [0, 10**6, 10**6, 10**6], [63, 10**6, 10**6, 10**6], [63, 10**6 + 1, 10**6, 10**6]]


@pytest.mark.parametrize("farthest", [-(10**6), -(2**40)])
def test_neighbours_are_neighbours_and_nothing_else_is(engine, farthest):
    x = tensor([*FAR, [0, farthest, farthest, farthest]], [1, 2, 4, 8, 16, 32])
    assert summing(sf.nn.SubmanifoldConv3d(1, 1, engine=engine))(x).feat.flatten().tolist() == [3, 3, 4, 24, 24, 32]
    coarse = summing(sf.nn.SparseConv3d(1, 1, engine=engine))(x)
    assert coarse.coords.tolist() == output_sites(x.coords, 2, 2, 0, 1, "floor").tolist()
    assert coarse.feat.flatten().tolist() == [32, 3, 4, 24]
    back = summing(sf.nn.SparseConvTranspose3d(1, 1, engine=engine))(coarse, x)
    assert back.feat.flatten().tolist() == [3, 3, 4, 24, 24, 32]


@pytest.mark.parametrize(("kernel", "dilation"), [(3, 1), (3, 2)])
def test_sites_too_spread_for_a_dense_table(path, kernel, dilation):
    near = random_coords(60, 4, low=-2)
    feat, layer = torch.randn(120, 3), sf.nn.SubmanifoldConv3d(3, 2, kernel, dilation).to(path)
    x = sf.SparseTensor(feat.to(path), torch.cat([near, near + torch.tensor([0, 9000, -7000, 50])]).to(path))
    assert x.grid.sites.index.sorted_keys is not None
    expected = [
        dense_conv(half, near, near, *exact(layer.weight), None, 1, dilation, dilation)
        for half in feat.double().chunk(2)
    ]
    close(layer(x).feat, torch.cat(expected))


def test_the_ends_of_a_row_do_not_wrap(engine):
    x = tensor([[0, 0, 0, 3], [0, 0, 1, 0], [0, 3, 3, 3], [1, 0, 0, 0]], [1, 2, 4, 8])
    assert summing(sf.nn.SubmanifoldConv3d(1, 1, engine=engine))(x).feat.flatten().tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize("sites", ["floor", "touched"])
def test_an_odd_extent_drops_no_voxel(engine, sites):
    out = summing(sf.nn.SparseConv3d(1, 1, 2, 2, engine=engine, sites=sites))(
        tensor([[0, 0, 0, 0], [0, 4, 0, 0]], [1, 2])
    )
    assert out.coords.tolist() == [[0, 0, 0, 0], [0, 2, 0, 0]]
    assert out.feat.flatten().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("coords", "message"), [([[0, 2**50, 0, 0]], "within ±2\\^48"), ([[-1, 0, 0, 0]], "batch index, and cannot be -1")]
)
def test_coordinates_out_of_range(engine, coords, message):
    with pytest.raises(sf.InputError, match=message):
        sf.nn.SubmanifoldConv3d(1, 1, engine=engine)(tensor(coords, [1]))


def test_spconv_refuses_what_its_keys_would_wrap():
    require("spconv")
    coords = torch.cat([torch.zeros(2000, 1, dtype=torch.int64), torch.randint(10**6, (2000, 3))], 1)
    with pytest.raises(sf.InputError, match=r"'spconv' cannot index.*'native' can"):
        sf.nn.SubmanifoldConv3d(1, 1, engine="spconv")(sf.SparseTensor(torch.ones(2000, 1), coords))


def test_repeated_sites_act_as_their_mean(engine):
    x = tensor([[0, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0], [0, 5, 5, 5]], [2, 10, 4, 7])
    assert summing(sf.nn.SubmanifoldConv3d(1, 1, engine=engine))(x).feat.flatten().tolist() == [13, 13, 13, 7]
    coarse = summing(sf.nn.SparseConv3d(1, 1, engine=engine))(x)
    assert coarse.feat.flatten().tolist() == [13, 7]
    assert summing(sf.nn.SparseConvTranspose3d(1, 1, engine=engine))(coarse, x).feat.flatten().tolist() == [
        13,
        13,
        13,
        7,
    ]


@pytest.mark.parametrize("sites", ["floor", "touched"])
def test_no_voxels(engine, sites):
    x = sf.SparseTensor(torch.zeros(0, 3, requires_grad=True), torch.zeros(0, 4, dtype=torch.int32))
    layers = torch.nn.ModuleList(
        [
            sf.nn.SubmanifoldConv3d(3, 4, bias=True, engine=engine),
            sf.nn.SparseConv3d(4, 5, 3, engine=engine, sites=sites),
            sf.nn.SparseConvTranspose3d(5, 6, 3, engine=engine),
        ]
    )
    out = layers[2](layers[1](layers[0](x)), x).feat
    out.sum().backward()
    assert out.shape == (0, 6)
    assert not any(parameter.grad.any() for parameter in layers.parameters())


def test_a_window_that_misses_every_voxel(engine):
    out = sf.nn.SparseConv3d(1, 2, 1, 2, engine=engine)(tensor([[0, 1, 1, 1], [0, 3, 0, 0]], [1, 1]))
    assert out.feat.tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_eval_mode_with_a_bias_under_autocast(engine, dtype, mode, device):
    coords, feat = random_coords(500, 8), torch.randn(500, 8)
    layer = sf.nn.SubmanifoldConv3d(8, 8, bias=True, engine=engine).to(device).eval()
    with mode(), torch.autocast(device.type, dtype):
        out = layer(sf.SparseTensor(feat.to(device), coords.to(device))).feat
    close(out, dense_conv(feat.double(), coords, coords, *exact(layer.weight, layer.bias), padding=1), 3e-2)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16], ids=str)
def test_strided_inputs(engine, dtype):
    coords, feat = random_coords(500, 8).to(dtype).T.contiguous().T, torch.randn(500, 8)[:, ::2]
    layer = sf.nn.SubmanifoldConv3d(4, 3, engine=engine)
    close(
        layer(sf.SparseTensor(feat, coords)).feat,
        dense_conv(feat.double(), coords, coords, *exact(layer.weight), padding=1),
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu():
    coords, feat = random_coords(500, 8), torch.randn(500, 8)
    layer = sf.nn.SubmanifoldConv3d(8, 8).to("cuda:1")
    out = layer(sf.SparseTensor(feat.to("cuda:1"), coords.to("cuda:1"))).feat
    close(out, dense_conv(feat.double(), coords, coords, *exact(layer.weight), padding=1))


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 24e9, reason="needs a large GPU")
def test_more_than_two_billion_elements():
    count = 2**23 + 1000
    coords = torch.nn.functional.pad(torch.arange(count, device="cuda")[:, None], (3, 0))
    feat = torch.randn(count, 256, device="cuda", dtype=torch.float16)
    layer = sf.nn.SubmanifoldConv3d(256, 256, (1, 1, 3)).to("cuda", torch.float16).requires_grad_(False)
    tail = layer(sf.SparseTensor(feat[-100:], coords[-100:])).feat
    close(layer(sf.SparseTensor(feat, coords)).feat[-99:], tail[-99:])


def test_many_voxels_on_several_threads(engine, two_threads):
    """spconv's threads race on a CPU, and only a large input shows it."""
    coords, feat, threads = random_coords(30_000, 30), torch.randn(30_000, 8), torch.get_num_threads()
    layer = sf.nn.SubmanifoldConv3d(8, 8, engine=engine).requires_grad_(False)
    expected = dense_conv(feat.double(), coords, coords, layer.weight.double(), padding=1)
    for _ in range(3):
        close(layer(sf.SparseTensor(feat, coords)).feat, expected)
    assert torch.get_num_threads() == threads


def test_training_on_tables_that_inference_built(engine):
    coords, feat = random_coords(200, 6), torch.randn(200, 3, requires_grad=True)
    layer, x = sf.nn.SubmanifoldConv3d(3, 4, engine=engine), sf.SparseTensor(feat, coords)
    with torch.inference_mode():
        layer(x)
    theirs = exact(feat, layer.weight)
    same_gradients(
        layer(x).feat, [feat, layer.weight], dense_conv(theirs[0], coords, coords, theirs[1], padding=1), theirs
    )


def test_a_fused_optimizer_moves_the_right_weights(engine):
    layer = sf.nn.SparseConvTranspose3d(3, 4, engine=engine)
    fine = sf.SparseTensor(torch.zeros(200, 1), random_coords(200, 6))
    layer(sf.SparseTensor(torch.randn(54, 3), random_coords(54, 3)), fine).feat.square().sum().backward()
    expected = layer.weight - 0.1 * layer.weight.grad.sign()
    torch.optim.Adam(layer.parameters(), lr=0.1, fused=True).step()
    close(layer.weight, expected)


def test_tables_go_with_their_batch(engine):
    gc.disable()
    try:
        x = sf.SparseTensor(torch.randn(200, 1), random_coords(200, 6))
        sf.nn.SparseConvTranspose3d(1, 1, engine=engine)(sf.nn.SparseConv3d(1, 1, engine=engine)(x), x)
        sites = weakref.ref(x.grid.sites)
        del x
        assert sites() is None
    finally:
        gc.enable()


def test_an_operator_that_an_engine_lacks_fails_when_the_model_is_built(monkeypatch):
    monkeypatch.setattr("sparsefuse.registry._parts", dict(sf.registry._parts))

    @sf.register("engine", "flat")
    class Flat(NativeEngine):
        name, operators = "flat", ("submanifold",)

    assert isinstance(sf.nn.SubmanifoldConv3d(1, 1, engine="flat").engine, Engine)
    with pytest.raises(sf.InputError, match=r"'flat' has no strided convolution; these have: .*native"):
        sf.build({"type": "SparseUNet", "in_channels": 3, "num_classes": 2, "engine": "flat"})


def test_a_missing_engine_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr("sparsefuse.engines.MinkowskiEngine.package", "not_a_package")
    with pytest.raises(sf.InputError, match=r"'minkowski' is not installed: run `bash tools/install_engines\.sh"):
        sf.nn.SubmanifoldConv3d(1, 1, engine="minkowski")


def test_minkowski_may_reorder_rows(monkeypatch):
    """It keeps their order on a CPU, so here the real manager is made to store them shuffled, as it may on a GPU."""
    require("MinkowskiEngine")
    manager = import_module("MinkowskiEngine").CoordinateManager
    insert = manager.insert_and_map

    def shuffled(self, coords, *rest):
        order = torch.randperm(len(coords))
        return insert(self, coords[order], *rest)[0], (order, order.argsort())

    monkeypatch.setattr(manager, "insert_and_map", shuffled)
    coords, feat = random_coords(300, 7), torch.randn(300, 3, requires_grad=True)
    layer = sf.nn.SparseConv3d(3, 4, 3, engine="minkowski")
    out, theirs = layer(sf.SparseTensor(feat, coords)), exact(feat, layer.weight)
    expected = dense_conv(theirs[0], coords, out.coords, theirs[1], stride=2, padding=1)
    same_gradients(out.feat, [feat, layer.weight], expected, theirs)
