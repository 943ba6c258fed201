"""The checks that every model makes on its input."""

from typing import Any

from sparsefuse.errors import InputError
from sparsefuse.nn.checks import check_features
from sparsefuse.ops.dispatch import autocast
from sparsefuse.structures import Points


def checked_input(model: Any, points: Points) -> Points:
    """Checks the width and device of `points`, and casts their features to the dtype that `model` computes in.

    It reads no values, so it never waits for the GPU.
    """
    if not isinstance(points, Points):
        raise InputError(f"{type(model).__name__} takes sparsefuse.Points, not {type(points).__name__}")
    check_features(model, points.feat, model.in_channels)
    parameter = next(model.parameters())
    if points.feat.device != parameter.device:
        raise InputError(f"the points are on {points.feat.device} but the model is on {parameter.device}")
    return Points.unchecked(points.coord, autocast(points.feat.to(parameter.dtype)), points.offset)
