"""Finding rows among voxel sites, and the cells that a stride makes of them. `structures.Sites` holds the state."""

from itertools import product
from math import prod

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import operator
from sparsefuse.ops.keys import Box, constant


@operator(lambda keys, cells: keys.new_empty(cells, dtype=torch.int32))
def dense_index(keys: Tensor, cells: int) -> Tensor:
    """The row of each cell, or -1: int32 [cells]. Of rows that share a cell, it holds only one."""
    rows = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    return rows.new_full((cells,), -1).scatter_(0, keys, rows)


@operator(None)
def has_repeated_key(keys: Tensor, rows: Tensor) -> bool:
    return not torch.equal(rows.index_select(0, keys), torch.arange(len(keys), dtype=torch.int32, device=rows.device))


@operator(lambda coords, steps: coords.new_empty(coords.shape))
def floor_cells(coords: Tensor, steps: list[int]) -> Tensor:
    return coords.div(constant(steps, coords), rounding_mode="floor").to(coords.dtype)


@operator(None)
def touched_along(coords: Tensor, axis: int, size: int, stride: int, padding: int, dilation: int) -> Tensor:
    """int64 [V, 4], once for each output along that axis whose window holds it, and with that output's place."""
    reached = coords[:, axis, None] + padding - dilation * torch.arange(size, device=coords.device)
    rows, offsets = (reached % stride == 0).nonzero(as_tuple=True)
    cells = coords[rows]
    cells[:, axis] = reached[rows, offsets] // stride
    return cells


@operator(lambda coords, *rest: coords.new_empty((coords.shape[0], prod(rest[-1][:3])), dtype=torch.int32))
def find_rows(
    coords: Tensor,
    num_valid: Tensor | None,
    rows: Tensor,
    keys: Tensor | None,
    order: Tensor | None,
    first: list[int],
    shape: list[int],
    window: list[int],
) -> Tensor:
    """`first` is where output 0's first offset lies in the box of `shape`; `window` is kernel, stride and dilation.

    `order` sorts the outputs, if that is known. It changes no result.
    """
    stride, corner, sizes = constant([[1, *window[3:6]], first, shape], coords)
    offsets = constant([[0, *offset] for offset in product(*map(range, window[:3]))], coords)
    place = (coords * stride + corner)[:, None] + offsets * constant([0, *window[6:]], coords)  # [V, K, 4]
    inside = ((place >= 0) & (place < sizes)).all(2)
    if num_valid is not None:
        inside[int(num_valid) :] = False
    wanted = Box([0] * 4, shape).keys(place.where(inside[..., None], 0).flatten(0, 1)).view(inside.shape)
    if keys is None:
        return rows[wanted].where(inside, -1)
    found = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return rows[found].where(inside & (keys[found] == wanted), -1)
