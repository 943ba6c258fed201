"""Input features that `preprocess.features` can name. Each maps a sample of n points to float32 [n, width]."""

import numpy as np
import torch

from sparsefuse.data.sample import Sample
from sparsefuse.errors import InputError
from sparsefuse.ops.kdtree import nearest_rows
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
    near = nearest_rows(sample.coord, sample.coord, min(12, len(sample.coord)))
    spread = sample.coord.take(near.T, axis=0).std(0)
    return 2 * spread / np.maximum(np.linalg.norm(spread, axis=1, keepdims=True), 1e-6) - 1


@register("feature")
def height(sample: Sample) -> np.ndarray:
    """Eight: the height above the lowest point in squares of 0.5, 1.5, 4.5 and 13.5 m, on a log and a near scale.

    It stands in for the height above the ground, and does not change with the terrain's altitude.
    """
    cell = max(0.5, float(np.ptp(sample.coord[:, :2], axis=0).max()) / 2048)
    x, y = (sample.coord[:, :2] / cell + 1e-3 - np.floor(sample.coord[:, :2].min(0) / cell)).astype(np.int64).T
    width, z = y.max() + 1, torch.from_numpy(sample.coord[:, 2].copy())
    cells = torch.from_numpy(x * width + y)
    depth = z.new_full((int((x.max() + 1) * width),), -torch.inf).scatter_reduce_(0, cells, -z, "amax")
    depth, heights = depth.view(1, -1, width), []
    for reach in (0, 1, 3, 9):  # cells on each side, added to those before
        for window, padding in (((2 * reach + 1, 1), (reach, 0)), ((1, 2 * reach + 1), (0, reach))):
            depth = torch.nn.functional.max_pool2d(depth, window, 1, padding)
        heights.append(z + depth.flatten()[cells])
    above = torch.stack(heights, 1)
    return torch.cat([(above + 0.05).log() / 2, above.clamp(max=2) - 1], 1).numpy()
