"""Farthest-point sampling."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import require_positive
from sparsefuse.ops.dispatch import operator, wide
from sparsefuse.ops.segments import Segments, spans

_GROUP = 1 << 16  # points that the portable version steps through together, so that they stay in cache


def farthest_points(coord: Tensor, clouds: Segments, count: int) -> Tensor:
    """Each cloud's first row, and then always the row farthest from those before: [N, 3] -> int64 [B, count].

    The rows are distinct, and the same on every run. A cloud with fewer than `count` points pads with -1.
    """
    require_positive(count=count)
    return _farthest(coord.detach().to(wide(coord)), clouds.bounds, count)


@operator(lambda coord, bounds, count: bounds.new_empty((bounds.shape[0] - 1, count)))
def _farthest(coord: Tensor, bounds: Tensor, count: int) -> Tensor:
    points, out = coord.cpu().numpy(), np.full((len(bounds) - 1, count), -1)
    alike = defaultdict(list)
    for cloud, span in enumerate(spans(bounds)):
        if size := span.stop - span.start:
            alike[(size - 1).bit_length()].append((cloud, span))
    for bits, members in alike.items():
        step = max(1, _GROUP >> bits)
        for group in (members[first : first + step] for first in range(0, len(members), step)):
            chosen = _sample_together([points[span] for _, span in group], count)
            for (cloud, span), rows in zip(group, chosen, strict=True):
                rows = rows[: span.stop - span.start]
                out[cloud, : len(rows)] = rows + span.start
    return torch.from_numpy(out).to(coord.device)


def _sample_together(clouds: list[np.ndarray], count: int) -> np.ndarray:
    """Clouds of like size share each step's calls, which cost more than a small cloud's arithmetic."""
    longest, lanes, dtype = max(map(len, clouds)), np.arange(len(clouds)), clouds[0].dtype
    # A squared distance is one product: (−2p, 1, p²)·(x, x², 1), about each cloud's first point.
    points, probes = np.zeros((len(clouds), 5, longest), dtype), np.ones((len(clouds), longest, 1, 5), dtype)
    nearest = np.full((len(clouds), longest), -np.inf, dtype)  # which also marks the rows that are taken
    for lane, cloud in enumerate(clouds):
        own, size = cloud - cloud[0], len(cloud)
        points[lane, :3, :size], probes[lane, :size, 0, :3] = own.T, -2 * own
        points[lane, 3, :size] = probes[lane, :size, 0, 4] = np.einsum("nc,nc->n", own, own)
        points[lane, 4], nearest[lane, :size] = 1, np.inf
    chosen, distance = np.zeros((min(count, longest), len(clouds)), np.intp), np.empty((len(clouds), 1, longest), dtype)
    firsts, probes, flat, squared = lanes * longest, probes.reshape(-1, 1, 5), nearest.reshape(-1), distance[:, 0]
    for last, following in pairwise(chosen):
        last = last + firsts
        np.matmul(probes.take(last, axis=0), points, out=distance)
        np.minimum(nearest, squared, out=nearest)
        flat[last] = -np.inf
        nearest.argmax(1, out=following)
    return chosen.T
