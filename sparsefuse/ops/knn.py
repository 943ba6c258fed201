"""Exact nearest neighbours inside each cloud: a k-d tree on a CPU, a search over tiles on a GPU."""

import torch
from torch import Tensor

from sparsefuse.errors import InputError, require_positive
from sparsefuse.ops.dispatch import operator
from sparsefuse.ops.kdtree import gaussian_density, nearest_rows
from sparsefuse.ops.segments import Segments, spans

MAX_RANK = 1024  # the kernel keeps k·dilation candidates in registers


class NeighborSearch:
    """kNN and density queries against `coord` [N, 3]. `unit` says that each cloud already fills the unit cube."""

    def __init__(self, coord: Tensor, clouds: Segments, unit: bool = False) -> None:
        self._coord, self._ptr, self._batch = coord, clouds.ptr, clouds.batch
        self._order = _spatial_order(coord, clouds.batch, clouds.ptr, unit)

    def query(self, centres: Tensor, cloud: Tensor, k: int, dilation: int = 1) -> Tensor:
        """Every `dilation`-th of the `k·dilation` nearest points, nearest first: [Q, 3], integer [Q] -> int32 [Q, k].

        A cloud with fewer points lowers its dilation, and one with fewer than `k` pads with -1.
        A query whose `cloud` is -1 gets only -1.
        """
        if not (k > 0 and 0 < k * dilation <= MAX_RANK):
            raise InputError(f"neighbors × dilation must be from 1 to {MAX_RANK}, not {k} × {dilation}")
        return _nearest(centres, cloud, self._coord, self._order, self._ptr, k, dilation)

    def density(self, radius: float, variance: float) -> Tensor:
        """`Σ exp(−d² / 2·variance)` over the points of the same cloud within `radius`, the point included: [N]."""
        require_positive(radius=radius, variance=variance)
        return _density(self._coord, self._order, self._batch, self._ptr, radius, variance)


@operator(lambda coord, batch, *_: torch.empty_like(batch))
def _spatial_order(coord: Tensor, batch: Tensor, ptr: Tensor, unit: bool) -> Tensor:
    """A permutation of the rows within each cloud, for the search to read them in.

    The Triton kernel sorts along a Morton curve. The k-d tree needs no order, so this definition is the identity.
    """
    return torch.arange(len(coord), device=coord.device)


@operator(lambda centres, cloud, coord, order, ptr, k, _: centres.new_empty((centres.shape[0], k), dtype=torch.int32))
def _nearest(
    centres: Tensor, cloud: Tensor, coord: Tensor, order: Tensor, ptr: Tensor, k: int, dilation: int
) -> Tensor:
    out = torch.full((len(centres), k), -1, dtype=torch.int32)
    queries = centres.detach().cpu()
    points = coord.detach().cpu().contiguous().numpy()
    cloud = cloud.cpu()
    for index, span in enumerate(spans(ptr)):
        size, query_rows = span.stop - span.start, (cloud == index).nonzero()[:, 0]
        if size and len(query_rows):
            cloud_dilation = max(1, min(dilation, size // k))
            num_candidates = min(size, (k - 1) * cloud_dilation + 1)
            candidates = nearest_rows(points[span], queries[query_rows].numpy(), num_candidates)
            found = candidates[:, ::cloud_dilation].astype("int32")
            out[query_rows, : found.shape[1]] = torch.from_numpy(found) + span.start
    return out.to(centres.device)


@operator(lambda coord, *_: coord.new_empty(coord.shape[0]))
def _density(coord: Tensor, order: Tensor, batch: Tensor, ptr: Tensor, radius: float, variance: float) -> Tensor:
    points = coord.detach().cpu().contiguous().numpy()
    parts = [gaussian_density(points[span], radius, variance) for span in spans(ptr) if span.stop > span.start]
    return torch.cat([coord.new_empty(0, device="cpu"), *map(torch.from_numpy, parts)]).to(coord.device)
