"""Farthest-point sampling."""

import torch
from torch import Tensor

from sparsefuse.errors import require_positive
from sparsefuse.ops.dispatch import acc_dtype, operator
from sparsefuse.ops.segments import Segments, spans


def farthest_points(coord: Tensor, clouds: Segments, count: int) -> Tensor:
    """Each cloud's first row, and then always the row farthest from those before: [N, 3] -> int64 [B, count].

    The rows are distinct, and the same on every run. A cloud with fewer than `count` points pads with -1.
    """
    require_positive(count=count)
    return _farthest(coord.detach().to(acc_dtype(coord)), clouds.ptr, count)


@operator(lambda coord, ptr, count: ptr.new_empty((ptr.shape[0] - 1, count)))
def _farthest(coord: Tensor, ptr: Tensor, count: int) -> Tensor:
    out = ptr.new_full((len(ptr) - 1, count), -1)
    for cloud, span in enumerate(spans(ptr)):
        points = coord[span]
        nearest = points.new_full(
            (len(points),), torch.inf
        )  # the squared distance to the sample, or -1 for a row in it
        for step in range(min(count, len(points))):
            last = nearest.argmax()
            nearest = nearest.minimum((points - points[last]).square().sum(1))
            out[cloud, step], nearest[last] = span.start + last, -1
    return out
