"""Input features that `preprocess.features` can name. Each maps a sample of n points to float32 [n, width]."""

import numpy as np

from sparsefuse.data.sample import Sample
from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.features import heights_above_lowest, neighbor_spread
from sparsefuse.ops.cpu.neighbors import few_nearest
from sparsefuse.registry import register


class MissingInput(InputError):
    """The message is what the data lacks."""


def _needed(values: np.ndarray | None, what: str) -> np.ndarray:
    if values is None:
        raise MissingInput(what)
    return values


@register("feature")
def color(sample: Sample) -> np.ndarray:
    """Three: red, green and blue, from -1 to 1."""
    return _needed(sample.color, "colour (red, green and blue)") * 2 - 1


@register("feature")
def normal(sample: Sample) -> np.ndarray:
    """Three: the data's own unit normals."""
    return _needed(sample.normal, "normals (nx, ny and nz)")


@register("feature")
def position(sample: Sample) -> np.ndarray:
    """Three: the sample's coordinates."""
    return sample.coord


@register("feature")
def elevation(sample: Sample) -> np.ndarray:
    """One: the z of `position` alone."""
    return sample.coord[:, 2:]


@register("feature")
def room_bounds(sample: Sample) -> np.ndarray:
    """Three: closeness to the room's bounding box along x, along y and at its top, from 1 on it to 0 far off."""
    return np.exp(-2 * _needed(sample.place, "room bounds"))


@register("feature")
def local_shape(sample: Sample) -> np.ndarray:
    """Three: how the 12 nearest points spread along x, y and z, from -1 for not at all. It does a normal's job."""
    return 2 * neighbor_spread(sample.coord, few_nearest(sample.coord, sample.coord, min(12, len(sample.coord)))) - 1


@register("feature")
def height(sample: Sample) -> np.ndarray:
    """Eight: the height above the lowest point in squares of 0.5, 1.5, 4.5 and 13.5 m, on a log and a near scale.

    It stands in for the height above the ground, and does not change with the terrain's altitude.
    """
    above = heights_above_lowest(sample.coord, 0.5, 2048, (0, 1, 3, 9))
    return np.concatenate([np.log(above + 0.05) / 2, np.minimum(above, 2) - 1], axis=1)
