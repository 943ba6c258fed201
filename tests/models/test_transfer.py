"""`init_from` onto other classes and inputs: the model must compute what the checkpoint did."""

import pytest
from torch import nn

import sparsefuse as sf
from sparsefuse.models.checkpoint import Checkpoint
from sparsefuse.models.transfer import initialize
from tests.models.test_point_networks import SMALL
from tests.oracles import close, random_points, unsettle

MODELS = SMALL | {
    "PVCSegmenter": SMALL["PVCClassifier"],
    "SparseUNet": {"encoder": [8, 8], "decoder": [8], "depths": [1], "voxel_size": 0.3},
    "OneLinearLayer": {},
}


@sf.register("model")
class OneLinearLayer(nn.Linear):
    def __init__(self, in_channels, num_classes):
        super().__init__(in_channels, num_classes)

    def forward(self, points):
        return sf.models.Prediction.single(super().forward(points.feat))


def made(name, features, classes):
    preprocess = {"type": "Blocks", "features": features}
    spec = {"type": name, "in_channels": sf.build(preprocess).channels, "num_classes": len(classes), **MODELS[name]}
    return unsettle(sf.build(spec)).eval(), {"model": spec, "preprocess": preprocess}


def stored(name):
    model, config = made(name, ["color", "elevation"], "abc")
    return model, Checkpoint(config, list("abc"), model.state_dict(), 1, None, [0, 1, 2], -1, None, None)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("features", "columns", "classes", "fresh"),
    [
        (["elevation", "color"], [1, 2, 3, 0], "cab", []),
        (["elevation", "storey_height", "color"], [3, 4, 5, 0], "xcba", ["class x", "input storey_height[0]"]),
    ],
    ids=["reordered", "added"],
)
def test_classes_and_inputs_are_carried_over_by_name(name, features, columns, classes, fresh):
    (old, checkpoint), (new, config) = stored(name), made(name, features, classes)
    reported = initialize(new, config, checkpoint, classes)
    assert [text.removeprefix("the ") for text in reported[:2]] == fresh and len(reported) in (0, 3)
    points = random_points([70, 90], config["model"]["in_channels"])
    expected = old(sf.Points(points.coord, points.feat[:, columns], points.offset)).heads
    close(new(points).heads[..., [classes.index(name) for name in "abc"]], expected, 1e-4)


def test_a_layer_whose_inputs_have_no_known_place_starts_afresh(monkeypatch):
    monkeypatch.setattr(sf.models.SparseFuseNet, "input_position", None)
    new, config = made("SparseFuseNet", ["elevation", "color"], "abc")
    assert initialize(new, config, stored("SparseFuseNet")[1], "abc") == ["embed.op.weight"]
