"""Single objects, and the way from one to a sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparsefuse.data.cloud import Cloud, make_cloud
from sparsefuse.data.preprocessing import Preprocessing
from sparsefuse.errors import InputError
from sparsefuse.registry import register
from sparsefuse.validation import PositiveInt, validated


def make_shape(
    source: str, category: int, coord: Any, normal: Any = None, label: Any = None,
    fields: Mapping[str, Any] | None = None,
) -> Cloud:  # fmt: skip
    """A checked cloud of one object, in the unit ball. `label` holds its points' parts. `source` names it in errors."""
    if normal is not None and not np.isfinite(normal).all():
        raise InputError(f"{source} holds a shape with a NaN or infinite normal")
    shape = make_cloud(source, coord, None, label, normal, fields)
    if len(shape) == 0:
        raise InputError(f"{source} holds a shape with no points")
    shape["category"] = np.full(len(shape), category)
    return in_unit_ball(shape)


def in_unit_ball(cloud: Cloud) -> Cloud:
    """Centred on its points' mean and scaled to a radius of one, in the types that the cache stores."""
    coord = cloud.coord - cloud.coord.mean(0, dtype=np.float64)
    scaled = Cloud(**cloud.attributes | {"coord": coord / (np.linalg.norm(coord, axis=1).max() or 1)})
    return Cloud.from_records(scaled.to_records(coord="<f4"))


@register("preprocessing")
class Shapes(Preprocessing):
    """Samples of up to `points` points of a shape, without repeats."""

    @validated
    def __init__(self, points: PositiveInt = 1024, features: Sequence[str] = ("normal",)) -> None:
        super().__init__(points, features)

    def random_sample(self, shape: Cloud, rng: np.random.Generator) -> Cloud:
        return shape.take(rng.permutation(len(shape))[: self.points]).as_sample()
