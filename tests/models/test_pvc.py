import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse.models import PVCClassifier, PVCSegmenter
from tests.conftest import require
from tests.layer_oracles import Weights, same_as_oracle
from tests.oracles import close, in_type, random_points, unsettle
from tests.voxel_oracles import pvc_classifier, pvc_segmenter

SWITCHES = ["sparse", "local_aggregation", "fsm", "channel_attention", "deep_supervision"]
SMALL = {"grids": (8, 6, 4, 2), "dilations": (1, 2, 4, 8), "neighbors": 6}
TINY = {"grids": (3, 2), "dilations": (1, 2), "neighbors": 4}  # few enough voxels for the interpreter


def small(**options):
    return unsettle(PVCSegmenter(3, 5, 0.125, **SMALL | options))


def check(model, points, options, tolerance=2e-3, run=None):
    run = model if run is None else run
    same_as_oracle(model, lambda: run(points).heads, lambda w: pvc_segmenter(w, points, **options), tolerance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("off", [[], *([name] for name in SWITCHES), SWITCHES[1:]], ids=str)
def test_equals_the_equations_in_float64(off, training):
    options, points = SMALL | dict.fromkeys(off, False), in_type(random_points([400, 0, 3, 30, 1]), torch.float64)
    check(small(**options).double().train(training), points, options, 1e-8)


@pytest.mark.parametrize("training", [True, False])
def test_equals_the_equations_on_every_engine(engine, training, device):
    model = small(engine=engine).to(device).train(training)
    assert {part.name for part in sf.engines.engines_of(model)} == {engine}
    check(model, random_points([500, 300], device=device), SMALL)


def test_predicts_the_mean_of_its_heads_with_the_papers_grids():
    model, points = unsettle(PVCSegmenter(3, 13, width=0.25)).eval(), random_points([2500, 700])
    expected = pvc_segmenter(Weights.of(model), points, grids=(32, 16, 8, 4), dilations=(1, 2, 4, 8), neighbors=32)
    prediction = model(points)
    close(prediction.heads, expected, 1e-4)
    close(prediction.logits.softmax(1), expected.softmax(2).mean(0), 1e-4)


@pytest.mark.parametrize(("training", "off"), [(True, []), (False, []), (True, SWITCHES)], ids=str)
def test_equals_the_equations_on_the_kernels(kernels, training, off):
    options = TINY | dict.fromkeys(off, False)
    check(small(**options).to(kernels).train(training), random_points([70, 0, 3], device=kernels), options)


def test_other_engines_take_the_kernels_padded_grids(kernels, engine):
    options = TINY | {"local_aggregation": False}
    check(small(engine=engine, **options).to(kernels), random_points([20, 9], device=kernels), options)


def test_torch_scatter_gives_the_same_network():
    require("torch_scatter")
    options = SMALL | {"local_aggregation": False}
    model = small(scatter="torch_scatter", **options)
    assert model.backbone.layers[0].fsm.scatter == "torch_scatter"
    check(model, random_points([400, 0, 30]), options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("off", [[], SWITCHES[:3]], ids=str)
def test_the_classifier_equals_the_equations(off, training, dtype):
    options, points = TINY | dict.fromkeys(off, False), in_type(random_points([90, 0, 3, 30]), dtype)
    model = unsettle(PVCClassifier(3, 5, 0.25, **options)).to(dtype).train(training)
    tolerance = 1e-8 if dtype == torch.float64 else 1e-3
    same_as_oracle(model, lambda: model(points).logits, lambda w: pvc_classifier(w, points, **options), tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_autocast(engine, dtype, training, device):
    model, points = small(engine=engine).to(device).train(training), random_points([400, 200], device=device)
    expected = pvc_segmenter(Weights.of(model), points, **SMALL)
    with torch.autocast(device.type, dtype):
        heads = model(points).heads
    heads.square().mean().backward()
    close(heads, expected, 0.02 if dtype == torch.float16 else 0.15)
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


@given(sizes=st.lists(st.integers(0, 120), min_size=2, max_size=5), sparse=st.booleans())
def test_a_cloud_does_not_depend_on_its_batch_mates(sizes, sparse):
    model, points = small(sparse=sparse).eval(), random_points(sizes)
    alone = [
        model(sf.Points(*cloud)).logits
        for cloud in zip(points.coord.split(sizes), points.feat.split(sizes), strict=True)
    ]
    close(model(points).logits, torch.cat(alone), 1e-5)


def test_results_follow_the_input_order():
    model, points, order = small().eval(), random_points([300]), torch.randperm(300)
    close(model(sf.Points(points.coord[order], points.feat[order])).logits, model(points).logits[order], 1e-5)


@pytest.mark.parametrize("shift", [[1000.0, -1000.0, 1000.0], [500_000.0, 5_400_000.0, 300.0]])
def test_far_from_the_origin(shift):
    model, coord, feat = small().eval(), torch.rand(400, 3, dtype=torch.float64) * 3, torch.randn(400, 3)
    close(model(sf.Points(coord + torch.tensor(shift), feat)).logits, model(sf.Points(coord, feat)).logits, 1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "coord",
    [torch.zeros(0, 3), torch.ones(1, 3), torch.ones(9, 3), torch.rand(20, 3) * torch.tensor([1, 1, 0])],
    ids=["no points", "one point", "one place", "flat"],
)
def test_degenerate_clouds(path, coord, training):
    model = small(**TINY).to(path).train(training)
    logits = model(sf.Points(coord, torch.randn(len(coord), 3)).to(path)).logits
    logits.sum().backward()
    assert logits.shape == (len(coord), 5)
    assert all(value.isfinite().all() for value in [logits, *model.buffers(), *(p.grad for p in model.parameters())])
    assert len(coord) or not any(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize(("width", "millions"), [(1.0, 15.2), (0.75, 8.6), (0.5, 3.8)])
def test_size(width, millions):
    assert round(sum(p.numel() for p in PVCSegmenter(6, 13, width).parameters()) / 1e6, 1) == millions


def test_a_wrong_feature_width_is_named():
    with pytest.raises(sf.InputError, match=r"in_channels=3, but the features are \[10, 6\]"):
        small()(random_points([10], channels=6))


def test_compiles_to_one_graph():
    model = small(**TINY)
    check(model, random_points([90, 40]), TINY, run=torch.compile(model, fullgraph=True, backend="aot_eager"))
