import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import sparsefuse as sf
from sparsefuse.models import SparseUNet
from tests.layer_oracles import same_as_oracle
from tests.oracles import close, in_type, random_coords, random_points, unsettle
from tests.voxel_oracles import unet, unet_backbone


def small(**options):
    return unsettle(
        SparseUNet(3, 5, **{"voxel_size": 0.2, "encoder": (6, 8, 10), "decoder": (7, 9), "depths": (1, 1), **options})
    )


def check(backbone, x, depths, run=None):
    run, feat = backbone if run is None else run, x.feat.double().cpu()
    same_as_oracle(backbone, lambda: run(x).feat, lambda w: unet_backbone(w, feat, x.coords, depths), 2e-3)


def voxels(count, side, device="cpu"):
    return sf.SparseTensor(torch.randn(count, 3).to(device), random_coords(count, side, low=-3).to(device))


@pytest.mark.parametrize("training", [True, False])
def test_equals_dense_convolutions(engine, training, device):
    check(small(engine=engine).backbone.to(device).train(training), voxels(500, 10, device), (1, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_labels_each_point_from_its_voxels_mean(training, dtype):
    options, points = {"voxel_size": 0.4, "depths": (2, 1)}, in_type(random_points([200, 0, 1, 60]), dtype)
    model, tolerance = small(**options).to(dtype).train(training), 1e-8 if dtype == torch.float64 else 1e-3
    same_as_oracle(model, lambda: model(points).logits, lambda w: unet(w, points, **options), tolerance)


def test_equals_dense_convolutions_on_the_kernels(kernels):
    check(small(encoder=(6, 8), decoder=(7,), depths=(0,)).backbone.to(kernels), voxels(40, 4, kernels), (0,))


@pytest.mark.parametrize("training", [True, False])
def test_compiles_to_one_graph_once_its_grids_are_built(training):
    torch.compiler.reset()
    backbone = small(encoder=(6, 8), decoder=(7,), depths=(1,)).backbone.train(training)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(backbone, fullgraph=True, backend=counter)
    for count in (300, 200, 250):
        x = voxels(count, 8)
        with torch.no_grad():
            backbone(x)
        check(backbone, x, (1,), compiled)
    assert counter.frame_count == 2  # one for the first size, and one for every other


def test_repeats_bit_for_bit(device, two_threads):
    model, points = small(voxel_size=0.1).to(device), random_points([6000, 5000], device=device)

    def run():
        logits = model(points).logits
        return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    assert all(map(torch.equal, run(), run()))


def test_a_cloud_depends_on_neither_its_batch_mates_nor_its_place():
    model, points = small().eval(), random_points([300, 0, 200])
    moved = sf.Points(points.coord[300:].double() + torch.tensor([5e5, 5.4e6, 10.0]), points.feat[300:])
    close(model(moved).logits, model(points).logits[300:], 1e-5)


@pytest.mark.parametrize("size", [0, 1, 5])
def test_trains_on_one_voxel_or_none(engine, size):
    model = small(engine=engine, voxel_size=100.0)
    logits = model(random_points([size])).logits
    logits.sum().backward()
    assert logits.shape == (size, 5)
    assert all(value.isfinite().all() for value in [logits, *model.buffers(), *(p.grad for p in model.parameters())])


def test_has_the_size_of_minkunet34c():
    assert 37e6 < sum(p.numel() for p in SparseUNet(6, 13).parameters()) < 40e6
