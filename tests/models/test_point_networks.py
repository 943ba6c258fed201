import pytest
import torch

import sparsefuse as sf
from sparsefuse import models
from sparsefuse.bench.plain import PlainAPCF
from tests import point_oracles
from tests.layer_oracles import same_as_oracle
from tests.oracles import close, in_type, random_points, unsettle

SCENE = {"samples": [24, 10, 5, 3], "neighbors": [6, 6, 4, 4], "radii": [0.5, 1, 1.5, 2], "width": 0.125, "filters": 4}
SHAPE = {"samples": [20, 6, 1], "neighbors": [6, 6, 6], "radii": [0.5, 1, 2], "width": 0.0625, "filters": 4}
SMALL = {
    "PointConvSegmenter": SCENE,
    "APCFSegmenter": SCENE,
    "PointConvClassifier": SHAPE,
    "APCFClassifier": SHAPE,
    "PVCClassifier": {"width": 0.125, "grids": [4, 2], "dilations": [1, 2], "neighbors": 4},
    "SparseFuseNet": {"voxel_size": 0.3, "channels": [24, 12, 16], "depths": [0, 1, 1]},
}
ORACLES = {
    "PointConvSegmenter": point_oracles.pointconv_segmenter,
    "APCFSegmenter": point_oracles.apcf_segmenter,
    "PointConvClassifier": point_oracles.pointconv_classifier,
    "APCFClassifier": point_oracles.apcf_classifier,
}


def small(name, **options):
    return unsettle(sf.build({"type": name, "in_channels": 3, "num_classes": 5, **SMALL[name], **options})).eval()


def check_against_the_paper(name, model, points):
    plan = {key: SMALL[name][key] for key in ("samples", "neighbors", "radii")}
    tolerance = 1e-8 if points.feat.dtype == torch.float64 else 2e-3
    same_as_oracle(model, lambda: model(points).logits, lambda w: ORACLES[name](w, points, **plan), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ORACLES)
def test_equals_the_paper(name, dtype):
    check_against_the_paper(name, small(name).to(dtype), in_type(random_points([80, 4, 0, 37, 1]), dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ORACLES)
def test_equals_the_paper_in_training(name, dtype):
    model = small(name, dropout=0.0).to(dtype).train()
    check_against_the_paper(name, model, in_type(random_points([80, 7, 0, 37, 15, 4, 2]), dtype))


def test_equals_the_paper_as_kernels(kernels):
    check_against_the_paper(
        "APCFClassifier", small("APCFClassifier").to(kernels), random_points([25, 4], device=kernels)
    )


@pytest.mark.parametrize(
    ("spec", "millions"),
    [({"type": "PointConvSegmenter"}, 21.7)]
    + [({"type": "APCFSegmenter", "apcf": {"stacks": n}}, size) for n, size in ((1, 13.6), (2, 20.9), (3, 28.2))],
)
def test_the_papers_sizes(spec, millions):
    with torch.device("meta"):
        model = sf.build({**spec, "in_channels": 3, "num_classes": 20})
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(millions * 1e6, rel=0.035)


def test_sparsefusenet_has_under_half_the_unets_parameters():
    with torch.device("meta"):
        ours, unet = (sf.build(sf.load_config(name).model) for name in ("sparsefuse_s3dis", "minkunet_s3dis"))
    assert 2 * sum(p.numel() for p in ours.parameters()) < sum(p.numel() for p in unet.parameters())


@pytest.mark.parametrize("name", SMALL)
def test_every_parameter_gets_a_gradient(name, device):
    model = small(name).train().to(device)
    logits = model(random_points([150, 90, 120], device=device)).logits
    logits.backward(torch.randn_like(logits))
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.abs().sum() > 0] == []


@pytest.mark.parametrize("switches", [{"bottom_up": False}, {"bottom_up": False, "stacks": 2}, {"top_down": False}])
def test_a_classifier_trains_exactly_the_parameters_that_reach_its_output(switches):
    model, points = small("APCFClassifier", apcf=switches).train(), random_points([150, 90])
    is_trained = [parameter.requires_grad for parameter in model.parameters()]
    model.requires_grad_()(points).logits.sum().backward()
    assert is_trained == [parameter.grad is not None for parameter in model.parameters()]


@pytest.mark.parametrize("name", SMALL)
def test_a_cloud_depends_on_neither_its_batch_nor_its_place(name):
    model, points = small(name), random_points([70, 0, 200, 0])
    alone = model(sf.Points(points.coord[:70].double() + torch.tensor([5e5, 5.4e6, 1e3]), points.feat[:70])).logits
    together = model(points).logits
    assert len(together) == (4 if getattr(model, "per_cloud", False) else 270) and together.isfinite().all()
    close(together[: len(alone)], alone, 1e-3)
    close(sf.optimize(model)(points).logits, together, 1e-3)


@pytest.mark.parametrize("name", SMALL)
def test_nothing_leaks_between_clouds(name):
    """In float64, since a leak deep in an untrained network moves its logits too little for float32's tolerance."""
    model, points = small(name).double(), in_type(random_points([70, 0, 200]), torch.float64)
    clouds = [sf.Points(points.coord[rows], points.feat[rows]) for rows in (slice(70), slice(0), slice(70, None))]
    close(model(points).logits, torch.cat([model(cloud).logits for cloud in clouds]), 1e-12)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("sizes", [[0], [1], [0, 0]], ids=str)
def test_next_to_nothing_trains(name, sizes):
    model = small(name).train()
    model(random_points(sizes)).logits.sum().backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("training", [False, True])
def test_autocast(name, training, device):
    model, points = small(name).to(device), random_points([100, 50, 60], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        logits = model.train(training)(points).logits
    logits.square().sum().backward()
    assert logits.dtype == torch.float32 and all(p.grad.isfinite().all() for p in model.parameters())
    if not training:
        close(logits, model(points).logits, 0.05)


def test_sparsefusenet_tells_the_points_of_a_voxel_apart():
    coord = torch.rand(30, 3) * 0.2
    logits = small("SparseFuseNet")(sf.Points(coord, torch.ones(30, 3))).logits
    assert len(logits.unique(dim=0)) == 30


def test_a_misspelt_switch_is_named():
    with pytest.raises(sf.InputError, match=r"did you mean 'model\.apcf\.top_down'"):
        models.APCFSegmenter(3, 5, apcf={"topdown": False})


def test_the_benchmarks_plain_peer_is_the_same_network():
    model, points = small("APCFSegmenter").double(), random_points([60, 60])
    xyz, feat = points.coord.double(), points.feat.double()
    close(PlainAPCF(model)(xyz.view(2, 60, 3), feat), model(sf.Points(xyz, feat, points.offset)).logits, 1e-6)
