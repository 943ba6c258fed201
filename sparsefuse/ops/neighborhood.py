"""The offsets and weights of each centre's neighbours."""

from typing import Any, NamedTuple

from torch import Tensor

from sparsefuse.ops.dispatch import operator


class Neighborhood(NamedTuple):
    """The K neighbours of each of M centres. A missing neighbour has the row -1, and zeros in the other fields."""

    rows: Tensor  # int32 [M, K], nearest first
    offsets: Tensor  # [M, K, 3], from the centre
    weights: Tensor  # [M, K]
    shares: Tensor  # [M, K]: one over the number of neighbours


def neighborhood(coord: Tensor, centres: Tensor, rows: Tensor, density: Tensor | None = None) -> Neighborhood:
    """Computes the offsets and weights of the neighbours `rows` [M, K] of `centres` [M, 3] among `coord` [N, 3].

    With `density` [N], a weight is the neighbour's inverse density, divided by the largest in its neighbourhood.
    Without it, the weights are for interpolation: they add up to one, and fall with the squared distance.
    """
    return Neighborhood(rows, *_weigh(coord, centres, rows, density))


def _allocate(coord: Tensor, centres: Tensor, rows: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return coord.new_empty((*rows.shape, 3)), coord.new_empty(rows.shape), coord.new_empty(rows.shape)


@operator(_allocate)
def _weigh(coord: Tensor, centres: Tensor, rows: Tensor, density: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    present, in_rows = (rows >= 0).to(coord.dtype), rows.flatten().clamp(min=0)
    offsets = coord.index_select(0, in_rows).view(*rows.shape, 3).sub_(centres[:, None]).mul_(present[..., None])
    if density is None:
        weights = present / (offsets.square() @ offsets.new_ones(3)).clamp(min=1e-10)
        normalizer = weights.sum(1, keepdim=True)
    else:
        weights = present / density.index_select(0, in_rows).view(rows.shape)
        normalizer = weights.amax(1, keepdim=True)
    return offsets, weights / normalizer.clamp(min=1e-30), present / present.sum(1, keepdim=True).clamp(min=1)
