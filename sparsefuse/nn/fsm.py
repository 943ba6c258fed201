"""The feature selection module."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.checks import check_features
from sparsefuse.ops.reduce import bincount
from sparsefuse.structures import Segments, SparseTensor, foreign


class FSM(nn.Module):
    """The feature selection module: mixes point and voxel features by a softmax per cloud and channel (PVC eq. 5-9).

    Both inputs have `channels` channels. `scatter` names the backend that pools them, as for `ops.scatter`.
    """

    def __init__(self, channels: int, scatter: str = "auto") -> None:
        super().__init__()
        self.channels, self.scatter = channels, ops.scatter_backend(scatter)
        self.squeeze = nn.Linear(channels, max(1, channels // 4))
        self.select = nn.Linear(max(1, channels // 4), 2 * channels)

    def forward(self, point: Any, voxel: Any, clouds: Segments | None = None, rows: Tensor | None = None) -> Any:
        """Mixes `point` [N, C] and `voxel` [N, C] into [N, C].

        If `rows` [N] gives the voxel of each point (the `inverse` of a voxelization), `voxel` is [V, C] and is read
        without a devoxelized copy.

        `voxel` may also be a sparse tensor of sparsefuse, spconv or MinkowskiEngine, and `clouds` is then not needed.
        The result is a tensor of the same type, in which each voxel holds the mean over its points.
        """
        if foreign.is_sparse(voxel):
            point = foreign.adopt(point).feat if foreign.is_sparse(point) else point
            return foreign.with_feat(voxel, self._forward_sparse(point, foreign.adopt(voxel), rows))
        if clouds is None:
            raise InputError("FSM needs `clouds` beside plain features, or else a sparse tensor as `voxel`")
        check_features(self, point, self.channels, len(clouds.batch))
        check_features(self, voxel, self.channels, len(point) if rows is None else None)
        pool = partial(ops.segment_mean, clouds=clouds, backend=self.scatter)
        squeeze, select = self.squeeze, self.select
        pooled = pool(point) + pool(voxel, rows=rows)  # eq. 5
        guide = ops.linear(pooled.to(squeeze.weight.dtype), squeeze.weight, squeeze.bias, relu=True)  # eq. 6
        logits = ops.linear(guide, select.weight, select.bias).to(pooled.dtype)  # eq. 7
        point_logit, voxel_logit = logits.chunk(2, dim=1)
        # A softmax over two logits is the sigmoid of their difference.
        return ops.segment_mix(point, voxel, point_logit - voxel_logit, clouds, rows)  # eq. 8-9

    def _forward_sparse(self, point: Tensor, voxel: SparseTensor, inverse: Tensor | None) -> Tensor:  # -> [V, C]
        num_voxels = len(voxel.feat)
        inverse = torch.arange(num_voxels, device=point.device) if inverse is None else inverse.long()
        check_features(self, point, self.channels, len(inverse))
        if len(inverse) and not 0 <= int(inverse.min()) <= int(inverse.max()) < num_voxels:
            raise InputError(f"`rows` must hold each point's voxel, from 0 to {num_voxels - 1}")
        batch, order = voxel.coords[:, 0].long()[inverse].sort(stable=True)
        clouds = Segments.from_batch(batch, voxel.grid.sites.box.high[0] + 1)
        per_point = self(ops.gather(point, order), voxel.feat, clouds, inverse[order])
        mixed = ops.scatter(per_point, inverse[order], num_voxels)
        has_points = bincount(inverse, num_voxels)[:, None] > 0
        return torch.where(has_points, mixed, voxel.feat.to(mixed.dtype))
