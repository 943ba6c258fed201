"""Farthest-point sampling."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import require_positive
from sparsefuse.ops.dispatch import operator, wide
from sparsefuse.ops.segments import Segments, spans

_GROUP = 1 << 16  # points that the portable version steps through together, so that they stay in cache


def farthest_points(coord: Tensor, clouds: Segments, count: int) -> Tensor:
    """Each cloud's first row, and then always the row farthest from those before: [N, 3] -> int64 [B, count].

    The rows are distinct, and a tie goes to the earliest. A cloud with fewer than `count` points pads with -1.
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
    longest, lanes = max(map(len, clouds)), np.arange(len(clouds))
    points = np.zeros((3, len(clouds), longest), clouds[0].dtype)
    nearest = np.full(points.shape[1:], -1, points.dtype)  # squared; -1 for padding and for rows that are taken
    for lane, cloud in enumerate(clouds):
        points[:, lane, : len(cloud)], nearest[lane, : len(cloud)] = cloud.T, np.inf
    chosen, gaps = np.zeros((min(count, longest), len(clouds)), np.intp), np.empty_like(points)
    for step in range(1, len(chosen)):
        last = chosen[step - 1]
        np.square(np.subtract(points, points[:, lanes, last, None], out=gaps), out=gaps)
        distance = np.add(np.add(gaps[0], gaps[1], out=gaps[0]), gaps[2], out=gaps[0])
        np.minimum(nearest, distance, out=nearest)[lanes, last] = -1
        nearest.argmax(1, out=chosen[step])
    return chosen.T
