"""spconv's and MinkowskiEngine's tensors, known by their attributes so that neither package is imported."""

from typing import Any

import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.keys import constant
from sparsefuse.structures.grid import Grid
from sparsefuse.structures.sites import Sites
from sparsefuse.structures.sparse_tensor import SparseTensor

_KEY = "sparsefuse"


def is_sparse(x: Any) -> bool:
    """Whether `x` is a sparse tensor, ours or a host's."""
    return isinstance(x, SparseTensor) or _is_spconv(x) or _is_minkowski(x)


def adopt(x: Any) -> SparseTensor:
    """`x` as our own tensor, with the same rows. Coordinates keep the host's axes, and count the level's own cells."""
    if isinstance(x, SparseTensor):
        return x
    if _is_spconv(x):
        return SparseTensor(x.features, spconv_grid(x))
    if _is_minkowski(x):
        return SparseTensor(x.F, minkowski_grid(x.coordinate_manager, x.coordinate_map_key))
    raise InputError(f"a sparse tensor of sparsefuse, spconv or MinkowskiEngine is needed, not {type(x).__name__}")


def with_feat(x: Any, feat: Tensor) -> Any:
    """A tensor of `x`'s type on its sites, with its index keys or its coordinate manager."""
    if _is_spconv(x):
        return x.replace_feature(feat)
    if _is_minkowski(x):
        return type(x)(feat, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)
    return x.with_feat(feat)


def spconv_grid(x: Any) -> Grid:
    """The grid that `keep_grid` left in `x`, unless its indices have changed since. Fewer axes are padded to three."""
    indices, version, grid = x.indice_dict.get(_KEY, (None, None, None))
    if indices is x.indices and version == indices._version:
        return grid
    return Grid(Sites(_three_axes(x.indices)))


def keep_grid(x: Any, grid: Grid) -> None:
    """Lets the layers after `x` share the grid's tables. Other tensors that share its keys are not changed."""
    if x.indices.is_inference():  # which keeps no count of changes in place
        with torch.inference_mode(False):
            x.indices = x.indices.clone()
    x.indice_dict = {**x.indice_dict, _KEY: (x.indices, x.indices._version, grid)}


def minkowski_grid(manager: Any, key: Any, mirrored: bool = False) -> Grid:
    """The sites of a coordinate map, cached on its manager. `mirrored` gives them as (batch, z, y, x)."""
    grids, (strides, name) = vars(manager).setdefault(f"_{_KEY}", {}), key.get_key()
    if (own := (tuple(strides), name, mirrored)) not in grids:
        with torch.inference_mode(False):
            coords = manager.get_coordinates(key)
            steps = constant([1, *(max(1, stride) for stride in strides)], coords).int()
            coords = coords.div(steps, rounding_mode="floor")
            coords = torch.cat([coords[:, :1], coords[:, 1:].flip(1)], 1) if mirrored else coords
        grids[own] = Grid(Sites(_three_axes(coords)), distinct=True)
    return grids[own]


def _three_axes(coords: Tensor) -> Tensor:
    if coords.shape[1] > 4:
        raise InputError(f"sparsefuse has up to three axes, and this tensor has {coords.shape[1] - 1}")
    return coords if coords.shape[1] == 4 else torch.nn.functional.pad(coords, (0, 4 - coords.shape[1]))


def _is_spconv(x: Any) -> bool:
    return hasattr(x, "replace_feature") and hasattr(x, "indice_dict")


def _is_minkowski(x: Any) -> bool:
    return hasattr(x, "coordinate_map_key") and hasattr(x, "coordinate_manager")
