"""PointConv and PointDeconv (Wu, Qi and Li), the convolutions that APCF-Net is built from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.checks import check_features
from sparsefuse.structures import Points, PointSet, PointTensor
from sparsefuse.validation import PositiveFloat, PositiveInt, validated

Target = PointSet | PointTensor


class PointConv(nn.Module):
    """A convolution on points. Its kernel is a learnt function of each neighbour's offset, scaled by inverse density.

    The offsets and features of the `neighbors` nearest points pass through an MLP with the widths `hidden`, if there
    are any. They are then summed under `filters` learnt weightings, and a linear layer, a norm and a ReLU follow.

    The density is a Gaussian kernel estimate over the points within `radius`. Its `variance` is half of `radius` by
    default.
    """

    @validated
    def __init__(
        self,
        in_channels: PositiveInt,
        out_channels: PositiveInt,
        hidden: Sequence[int] = (),
        neighbors: PositiveInt = 32,
        radius: PositiveFloat = 0.1,
        variance: PositiveFloat | None = None,
        filters: PositiveInt = 32,
    ) -> None:
        super().__init__()
        self.variance = radius / 2 if variance is None else variance
        self.in_channels, self.neighbors, self.radius = in_channels, neighbors, radius
        widths = [3 + in_channels, *hidden]
        self.mlp = nn.ModuleList(LinearBlock(c_in, c_out) for c_in, c_out in pairwise(widths))
        self.weight_net = LinearBlock(3, filters)
        self.density_net = nn.Sequential(nn.Linear(1, 16), nn.ReLU(inplace=True), nn.Linear(16, 1), nn.Sigmoid())
        self.linear = LinearBlock(filters * widths[-1], out_channels)

    def forward(self, x: PointTensor | Points, target: Target | None = None) -> PointTensor:
        """Maps features [N, C] to [M, D] at the points of `target`, which by default are those of `x`."""
        x = PointTensor.from_points(x) if isinstance(x, Points) else x
        if not isinstance(x, PointTensor):
            raise InputError(f"{type(self).__name__} takes Points or a PointTensor, not {type(x).__name__}")
        check_features(self, x.feat, self.in_channels)
        sites = x.sites if target is None else _point_set(target)
        idx, offsets, inverse_density, inverse_count = x.sites.around(
            sites, self.neighbors, (self.radius, self.variance)
        )
        offsets = offsets.to(x.feat.dtype)
        weights = self.weight_net(offsets.flatten(0, 1)).unflatten(0, idx.shape)
        scale = self.density_net(inverse_density.to(self.linear.op.weight.dtype)[..., None]) * inverse_count[..., None]
        weights = weights * scale.to(weights.dtype)
        if self.mlp:
            summed = [weights.mT @ self._neighbor_features(x.feat, idx, offsets)]
        else:
            summed = [weights.mT @ offsets, ops.weighted_aggregate(x.feat, idx, weights)]
        return PointTensor(self.linear([part.flatten(1) for part in summed]), sites)

    def _neighbor_features(self, feat: Tensor, idx: Tensor, offsets: Tensor) -> Tensor:  # -> [M, K, hidden[-1]]
        """Runs the MLP on every neighbour.

        Its first layer is linear before its norm, so the features are multiplied once per point and then gathered.
        """
        first, *later_layers = cast(Sequence[LinearBlock], self.mlp)
        gathered = ops.gather(ops.linear(feat, first.op.weight[:, 3:]), idx.flatten().long().clamp(min=0))
        with torch.autocast(feat.device.type, enabled=False):
            offset_weight = first.op.weight[:, :3].to(gathered.dtype)
            out = first.finish(gathered.addmm_(offsets.flatten(0, 1).to(gathered.dtype), offset_weight.T))
        for layer in later_layers:
            out = layer(out)
        return out.unflatten(0, idx.shape)


class PointDeconv(nn.Module):
    """Upsamples point features: interpolation from the three nearest points, then a `PointConv` on the finer points.

    The arguments are those of `PointConv`.
    """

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

    def forward(self, x: PointTensor, target: Target) -> PointTensor:
        """Upsamples `x` onto the points of `target`. The features of `target` are not read."""
        return self.conv(x.interpolated(_point_set(target)))


def _point_set(target: Target) -> PointSet:
    if not isinstance(target, PointSet | PointTensor):
        raise InputError(f"the target must be a PointSet or a PointTensor, not {type(target).__name__}")
    return target if isinstance(target, PointSet) else target.sites
