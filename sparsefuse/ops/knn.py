"""Exact neighbours inside each cloud: a k-d tree on a CPU, a search over tiles on a GPU."""

import torch
from torch import Tensor

from sparsefuse.errors import InputError, require_positive
from sparsefuse.ops.dispatch import operator
from sparsefuse.ops.kdtree import gaussian_density, nearest_rows
from sparsefuse.ops.segments import Segments, spans

MAX_RANK = 1024  # the kernel keeps k·dilation candidates in registers


class NeighborSearch:
    """Answers queries against `coord` [N, 3]. `unit` says that each cloud already fills the unit cube."""

    def __init__(self, coord: Tensor, clouds: Segments, unit: bool = False) -> None:
        self._coord, self._bounds, self._owner = coord, clouds.ptr, clouds.batch
        self._order = _spatial_order(coord, clouds.batch, clouds.ptr, unit)

    def query(self, centres: Tensor, cloud: Tensor, k: int, dilation: int = 1) -> Tensor:
        """Every `dilation`-th of the `k·dilation` nearest points, nearest first: [Q, 3], integer [Q] -> int32 [Q, k].

        A cloud with fewer points lowers its dilation, and one with fewer than `k` pads with -1.
        A query whose `cloud` is -1 gets only -1.
        """
        if not (k > 0 and 0 < k * dilation <= MAX_RANK):
            raise InputError(f"neighbors × dilation must be from 1 to {MAX_RANK}, not {k} × {dilation}")
        return _nearest(centres, cloud, self._coord, self._order, self._bounds, k, dilation)

    def density(self, radius: float, variance: float) -> Tensor:
        """`Σ exp(−d² / 2·variance)` over each point's cloud-mates within `radius`, itself included: [N]."""
        require_positive(radius=radius, variance=variance)
        return _density(self._coord, self._order, self._owner, self._bounds, radius, variance)


@operator(lambda coord, batch, *_: torch.empty_like(batch))
def _spatial_order(coord: Tensor, batch: Tensor, ptr: Tensor, unit: bool) -> Tensor:
    """An order of the rows that keeps clouds in place. The k-d tree needs no better one than it is given."""
    return torch.arange(len(coord), device=coord.device)


@operator(lambda centres, cloud, coord, order, ptr, k, _: centres.new_empty((centres.shape[0], k), dtype=torch.int32))
def _nearest(
    centres: Tensor, cloud: Tensor, coord: Tensor, order: Tensor, ptr: Tensor, k: int, dilation: int
) -> Tensor:
    out = torch.full((len(centres), k), -1, dtype=torch.int32)
    queries, points, cloud = centres.detach().cpu(), coord.detach().cpu().contiguous().numpy(), cloud.cpu()
    for number, span in enumerate(spans(ptr)):
        size, asked = span.stop - span.start, (cloud == number).nonzero()[:, 0]
        if size and len(asked):
            step = max(1, min(dilation, size // k))
            depth = min(size, (k - 1) * step + 1)
            found = nearest_rows(points[span], queries[asked].numpy(), depth)[:, ::step].astype("int32")
            out[asked, : found.shape[1]] = torch.from_numpy(found) + span.start
    return out.to(centres.device)


@operator(lambda coord, *_: coord.new_empty(coord.shape[0]))
def _density(coord: Tensor, order: Tensor, batch: Tensor, ptr: Tensor, radius: float, variance: float) -> Tensor:
    points = coord.detach().cpu().contiguous().numpy()
    parts = [gaussian_density(points[span], radius, variance) for span in spans(ptr) if span.stop > span.start]
    return torch.cat([coord.new_empty(0, device="cpu"), *map(torch.from_numpy, parts)]).to(coord.device)
