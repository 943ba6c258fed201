"""Builds neighbour tables over voxel sites, and the sites of a strided output. `structures.Sites` holds the state."""

from itertools import product
from math import prod

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import operator
from sparsefuse.ops.keys import Box, constant


@operator(lambda keys, cells: keys.new_empty(cells, dtype=torch.int32))
def dense_index(keys: Tensor, cells: int) -> Tensor:
    """A dense lookup table with the row of each cell, or -1: int32 [cells]. Of rows that share a cell, it holds one."""
    rows = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    return rows.new_full((cells,), -1).scatter_(0, keys, rows)


@operator(None)
def has_repeated_key(keys: Tensor, rows: Tensor) -> bool:
    """Whether two of `keys` are equal, given the table `rows` that `dense_index` made of them."""
    return not torch.equal(rows.index_select(0, keys), torch.arange(len(keys), dtype=torch.int32, device=rows.device))


@operator(lambda coords, steps: coords.new_empty(coords.shape))
def floor_cells(coords: Tensor, steps: list[int]) -> Tensor:
    """Divides each column of `coords` [V, 4] by its step, rounding down."""
    return coords.div(constant(steps, coords), rounding_mode="floor").to(coords.dtype)


@operator(None)
def strided_outputs_along(coords: Tensor, axis: int, size: int, stride: int, padding: int, dilation: int) -> Tensor:
    """The output sites along one axis whose windows hold each of `coords`, int64 [V, 4].

    A row is repeated once for each such output, with its coordinate on `axis` replaced by the output's.
    """
    scaled_output = coords[:, axis, None] + padding - dilation * torch.arange(size, device=coords.device)
    rows, offsets = (scaled_output % stride == 0).nonzero(as_tuple=True)
    cells = coords[rows]
    cells[:, axis] = scaled_output[rows, offsets] // stride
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
    """The neighbour table of the output sites `coords` [V, 4]: int32 [V, K], with -1 where there is no input.

    The inputs lie in a box of `shape`. `rows` holds the input row of each of the sorted `keys` or, if `keys` is None,
    of each cell of the box. `first` is the position in the box of output 0's first offset. `window` lists the kernel
    size, the stride and the dilation, three numbers each.

    `order` sorts the outputs, if that order is known. It changes no result.
    """
    stride, corner, sizes = constant([[1, *window[3:6]], first, shape], coords)
    offsets = constant([[0, *offset] for offset in product(*map(range, window[:3]))], coords)
    position = (coords * stride + corner)[:, None] + offsets * constant([0, *window[6:]], coords)  # [V, K, 4]
    inside = ((position >= 0) & (position < sizes)).all(2)
    if num_valid is not None:
        inside[int(num_valid) :] = False
    query_keys = Box([0] * 4, shape).keys(position.where(inside[..., None], 0).flatten(0, 1)).view(inside.shape)
    if keys is None:
        return rows[query_keys].where(inside, -1)
    found = torch.searchsorted(keys, query_keys).clamp_(max=len(keys) - 1)
    return rows[found].where(inside & (keys[found] == query_keys), -1)
