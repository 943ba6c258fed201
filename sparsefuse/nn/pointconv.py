"""PointConv and PointDeconv (Wu, Qi and Li), the convolutions that APCF-Net is built from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.checks import check_features
from sparsefuse.structures import Points, PointSet, PointTensor
from sparsefuse.validation import PositiveFloat, PositiveInt, validated

Target = PointSet | PointTensor


class _Pairs(NamedTuple):
    """The pairs of M centres and K neighbours, of which P are `present`. None stands for all of them."""

    shape: torch.Size
    present: Tensor | None  # int64 [P]

    def pack(self, x: Tensor) -> Tensor:  # [M, K, ...] -> [P, ...]
        return x.flatten(0, 1) if self.present is None else x.flatten(0, 1)[self.present]

    def unpack(self, x: Tensor) -> Tensor:  # [P, C] -> [M, K, C]
        if self.present is not None:
            x = x.new_zeros((self.shape.numel(), x.shape[1])).index_copy(0, self.present, x)
        return x.unflatten(0, self.shape)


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
        # A cloud with too few points leaves some neighbours missing, and they must not enter the norms' statistics.
        has_missing = self.training and any(0 < size < self.neighbors for size in x.sites.sizes)
        pairs = _Pairs(idx.shape, (idx.flatten() >= 0).nonzero()[:, 0] if has_missing else None)
        weights = pairs.unpack(self.weight_net(pairs.pack(offsets)))
        scale = self.density_net(inverse_density.to(self.linear.op.weight.dtype)[..., None]) * inverse_count[..., None]
        weights = weights * scale.to(weights.dtype)
        if self.mlp:
            summed = [weights.mT @ pairs.unpack(self._neighbor_features(x.feat, pairs.pack(idx), pairs.pack(offsets)))]
        else:
            summed = [weights.mT @ offsets, ops.weighted_aggregate(x.feat, idx, weights)]
        return PointTensor(self.linear([part.flatten(1) for part in summed]), sites)

    def _neighbor_features(self, feat: Tensor, idx: Tensor, offsets: Tensor) -> Tensor:
        """Runs the MLP on every neighbour: [N, C], [P], [P, 3] -> [P, hidden[-1]].

        Its first layer is linear before its norm, so the features are multiplied once per point and then gathered.
        """
        first, *later_layers = cast(Sequence[LinearBlock], self.mlp)
        gathered = ops.gather(ops.linear(feat, first.op.weight[:, 3:]), idx.long().clamp(min=0))
        with torch.autocast(feat.device.type, enabled=False):
            offset_weight = first.op.weight[:, :3].to(gathered.dtype)
            out = first.finish(gathered.addmm_(offsets.to(gathered.dtype), offset_weight.T))
        for layer in later_layers:
            out = layer(out)
        return out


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
