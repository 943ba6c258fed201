import pytest
import torch

import sparsefuse as sf
from sparsefuse.models import SparseFuseNet
from tests.layer_oracles import same_as_oracle
from tests.oracles import in_type, random_points, unsettle
from tests.voxel_oracles import sparsefusenet

SMALL = {"voxel_size": 0.35, "channels": [16, 6, 10, 8], "depths": [0, 1, 2, 1]}
VARIANTS = {
    "full": {},
    "no fsm": {"fsm": False},
    "no lowest": {"apcf": {"lowest": False}},
    "no highest": {"apcf": {"highest": False}},
    "no top-down": {"apcf": {"top_down": False}},
    "no bottom-up": {"apcf": {"bottom_up": False}},
    "no communication": {"apcf": {"top_down": False, "bottom_up": False}},
    "no selection": {"apcf": {"selection": False}},
    "two stacks": {"apcf": {"stacks": 2}},
    "two levels with blocks": {"channels": [16, 6], "depths": [1, 1]},
}


def check(model, options, dtype=torch.float32, device="cpu"):
    model, points = unsettle(model).to(device, dtype), in_type(random_points([200, 0, 1, 60], device=device), dtype)
    tolerance = 1e-8 if dtype == torch.float64 else 1e-3
    same_as_oracle(model, lambda: model(points).logits, lambda w: sparsefusenet(w, points, **options), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_its_description(variant, training, dtype):
    options = SMALL | VARIANTS[variant]
    check(SparseFuseNet(3, 5, **options).train(training), options, dtype)


@pytest.mark.parametrize("training", [True, False])
def test_equals_its_description_on_every_engine(engine, training, device):
    model = SparseFuseNet(3, 5, engine=engine, **SMALL).train(training)
    assert {part.name for part in sf.engines.engines_of(model)} == {engine}
    check(model, SMALL, device=device)
