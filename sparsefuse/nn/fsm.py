"""The feature selection module."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.checks import check_features
from sparsefuse.ops.reduce import tally
from sparsefuse.structures import Segments, SparseTensor, foreign


class FSM(nn.Module):
    """Mixes point and voxel features with a per-cloud, per-channel softmax (PVC eq. 5-9)."""

    def __init__(self, channels: int, scatter: str = "auto") -> None:
        super().__init__()
        self.channels, self.scatter = channels, ops.scatter_backend(scatter)
        self.squeeze = nn.Linear(channels, max(1, channels // 4))
        self.select = nn.Linear(max(1, channels // 4), 2 * channels)

    def forward(self, point: Any, voxel: Any, clouds: Segments | None = None, rows: Tensor | None = None) -> Any:
        """[N, C], [N, C] -> [N, C]. With each point's voxel in `rows` [N], `voxel` is [V, C] and is read in place.

        `voxel` may instead be a sparse tensor of any host, with no `clouds`. The result is then one of its type, in
        which each voxel holds the mean over its points.
        """
        if foreign.is_sparse(voxel):
            point = foreign.adopt(point).feat if foreign.is_sparse(point) else point
            return foreign.with_feat(voxel, self._onto_voxels(point, foreign.adopt(voxel), rows))
        if clouds is None:
            raise InputError("FSM needs `clouds` beside plain features, or else a sparse tensor as `voxel`")
        check_features(self, point, self.channels, len(clouds.batch))
        check_features(self, voxel, self.channels, len(point) if rows is None else None)
        pool = partial(ops.segment_mean, clouds=clouds, backend=self.scatter)
        squeeze, select = self.squeeze, self.select
        pooled = pool(point) + pool(voxel, rows=rows)  # eq. 5
        guide = ops.linear(pooled.to(squeeze.weight.dtype), squeeze.weight, squeeze.bias, relu=True)  # eq. 6
        for_point, for_voxel = ops.linear(guide, select.weight, select.bias).to(pooled.dtype).chunk(2, dim=1)  # eq. 7
        return ops.segment_mix(point, voxel, for_point - for_voxel, clouds, rows)  # eq. 8-9: a softmax of two

    def _onto_voxels(self, point: Tensor, voxel: SparseTensor, rows: Tensor | None) -> Tensor:  # -> [V, C]
        size, own = len(voxel.feat), torch.arange(len(voxel.feat), device=point.device)
        rows = own if rows is None else rows.long()
        check_features(self, point, self.channels, len(rows))
        if len(rows) and not 0 <= int(rows.min()) <= int(rows.max()) < size:
            raise InputError(f"`rows` must hold each point's voxel, from 0 to {size - 1}")
        batch, order = voxel.coords[:, 0].long()[rows].sort(stable=True)
        clouds = Segments.from_batch(batch, voxel.grid.sites.box.high[0] + 1)
        mixed = ops.scatter(self(ops.gather(point, order), voxel.feat, clouds, rows[order]), rows[order], size)
        return torch.where(tally(rows, size)[:, None] > 0, mixed, voxel.feat.to(mixed.dtype))
