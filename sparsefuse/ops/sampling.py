"""Farthest-point sampling."""

import torch
from torch import Tensor

from sparsefuse.errors import require_positive
from sparsefuse.ops.dispatch import acc_dtype, operator
from sparsefuse.ops.segments import Segments, spans


def farthest_points(coord: Tensor, clouds: Segments, count: int) -> Tensor:
    """Samples `count` rows of each cloud, by farthest-point sampling: [N, 3] -> int64 [B, count].

    It starts at the cloud's first row, and then always takes the row farthest from those taken so far. The rows are
    distinct, and the same on every run. A cloud with fewer than `count` points pads with -1.
    """
    require_positive(count=count)
    return _farthest(coord.detach().to(acc_dtype(coord)), clouds.ptr, count)


@operator(lambda coord, ptr, count: ptr.new_empty((ptr.shape[0] - 1, count)))
def _farthest(coord: Tensor, ptr: Tensor, count: int) -> Tensor:
    out = ptr.new_full((len(ptr) - 1, count), -1)
    for cloud, span in enumerate(spans(ptr)):
        points = coord[span]
        # Each point's squared distance to its nearest sample, or -1 once it is a sample itself.
        min_dist = points.new_full((len(points),), torch.inf)
        for step in range(min(count, len(points))):
            last = min_dist.argmax()
            min_dist = min_dist.minimum((points - points[last]).square().sum(1))
            out[cloud, step], min_dist[last] = span.start + last, -1
    return out
