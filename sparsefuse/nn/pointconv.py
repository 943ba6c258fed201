"""PointConv and PointDeconv (Wu, Qi and Li), the convolutions that APCF-Net is built from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError, require_positive
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.checks import check_features
from sparsefuse.structures import Points, PointSet, PointTensor

Sites = PointSet | PointTensor


class PointConv(nn.Module):
    """A convolution whose kernel is a learnt function of each neighbour's offset, scaled by its inverse density.

    Each of the `neighbors` nearest points brings its offset and its features, through the `hidden` layers if there are
    any. They are summed under `filters` learnt weights, and a linear layer, a norm and a ReLU follow.
    The density is a Gaussian of `variance`, by default half of `radius`, within `radius`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: Sequence[int] = (),
        neighbors: int = 32,
        radius: float = 0.1,
        variance: float | None = None,
        filters: int = 32,
    ) -> None:
        super().__init__()
        self.variance = radius / 2 if variance is None else variance
        require_positive(in_channels=in_channels, out_channels=out_channels, neighbors=neighbors, filters=filters)
        require_positive(radius=radius, variance=self.variance)
        self.in_channels, self.neighbors, self.radius = in_channels, neighbors, radius
        widths = [3 + in_channels, *hidden]
        self.mlp = nn.ModuleList(LinearBlock(*io) for io in pairwise(widths))
        self.weight_net = LinearBlock(3, filters)
        self.density_net = nn.Sequential(nn.Linear(1, 16), nn.ReLU(inplace=True), nn.Linear(16, 1), nn.Sigmoid())
        self.linear = LinearBlock(filters * widths[-1], out_channels)

    def forward(self, x: PointTensor | Points, target: Sites | None = None) -> PointTensor:
        """[N, C] -> [M, D] on the points of `target`, by default on its own."""
        x = PointTensor.from_points(x) if isinstance(x, Points) else x
        if not isinstance(x, PointTensor):
            raise InputError(f"{type(self).__name__} takes Points or a PointTensor, not {type(x).__name__}")
        check_features(self, x.feat, self.in_channels)
        sites = x.sites if target is None else _sites(target)
        rows, offsets, sparsity, shares = x.sites.around(sites, self.neighbors, (self.radius, self.variance))
        offsets = offsets.to(x.feat.dtype)
        weights = self.weight_net(offsets.flatten(0, 1)).unflatten(0, rows.shape)
        scale = self.density_net(sparsity.to(self.linear.op.weight.dtype)[..., None]) * shares[..., None]
        weights = weights * scale.to(weights.dtype)
        if self.mlp:
            summed = [weights.mT @ self._neighbor_features(x.feat, rows, offsets)]
        else:
            summed = [weights.mT @ offsets, ops.weighted_aggregate(x.feat, rows, weights)]
        return PointTensor(self.linear([part.flatten(1) for part in summed]), sites)

    def _neighbor_features(self, feat: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:  # -> [M, K, hidden[-1]]
        """The first layer is linear before its norm, so its feature half runs once a point."""
        first, *others = cast(Sequence[LinearBlock], self.mlp)
        gathered = ops.gather(ops.linear(feat, first.op.weight[:, 3:]), rows.flatten().long().clamp(min=0))
        with torch.autocast(feat.device.type, enabled=False):
            position = first.op.weight[:, :3].to(gathered.dtype)
            out = first.finish(gathered.addmm_(offsets.flatten(0, 1).to(gathered.dtype), position.T))
        for layer in others:
            out = layer(out)
        return out.unflatten(0, rows.shape)


class PointDeconv(nn.Module):
    """The way back up in resolution: interpolation from three neighbours, then a `PointConv` among the finer points."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        neighbors: int = 16,
        radius: float = 0.1,
        variance: float | None = None,
        filters: int = 32,
    ) -> None:
        super().__init__()
        self.conv = PointConv(in_channels, out_channels, (), neighbors, radius, variance, filters)

    def forward(self, x: PointTensor, target: Sites) -> PointTensor:
        """The result lies on the points of `target`, whose features are not read."""
        return self.conv(x.interpolated(_sites(target)))


def _sites(target: Sites) -> PointSet:
    if not isinstance(target, PointSet | PointTensor):
        raise InputError(f"the target must be a PointSet or a PointTensor, not {type(target).__name__}")
    return target if isinstance(target, PointSet) else target.sites
