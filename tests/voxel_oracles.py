"""SparseFuseNet, the sparse U-Net and PVC through torch's dense convolutions, in float64.

Each takes a model's `Weights`, the points, and the options that the model was built with.
"""

import torch
import torch.nn.functional as F

from tests.layer_oracles import (
    classifier,
    context_fusion,
    feature_selection,
    group_max,
    group_mean,
    linear,
    linear_block,
    linear_norm,
    mlp,
    norm,
    read_points,
    segmentation_head,
)
from tests.oracles import Lattice, output_sites


def submanifold(w, x, sites):
    """A 3×3×3 convolution read at its own sites, and a norm."""
    lattice = Lattice(sites, sites, 1, margin=0)
    return norm(w / "norm", lattice.read("fine", F.conv3d(lattice.fill("fine", x), w["op.weight"], padding=1)))


def residual_blocks(w, x, sites, numbers):
    for number in numbers:
        block = w / number
        out = submanifold(block / "second", submanifold(block / "first", x, sites).relu(), sites)
        x = (out + (x if x.shape == out.shape else linear_norm(block / "skip", x))).relu()
    return x


class VoxelPyramid:
    """The sites [V, 4] of each level, each half as fine as the last. `level` is always the one that `x` lies on."""

    def __init__(self, sites):
        self.sites = [coords.long().cpu() for coords in sites]

    @classmethod
    def above(cls, finest, levels):
        sites = [finest]
        while len(sites) < levels:
            sites.append(output_sites(sites[-1], 2, 2, 0, 1, "floor"))
        return cls(sites)

    def batch(self, level):
        return self.sites[level][:, 0]

    def downsample(self, w, x, level):
        lattice = Lattice(self.sites[level], self.sites[level + 1], 2, margin=0)
        dense = F.conv3d(lattice.fill("fine", x), w["op.weight"], stride=2)
        return norm(w / "norm", lattice.read("coarse", dense)).relu()

    def upsample(self, w, x, level):
        lattice = Lattice(self.sites[level - 1], self.sites[level], 2, margin=0)
        dense = F.conv_transpose3d(lattice.fill("coarse", x), w["op.weight"], stride=2)
        return norm(w / "norm", lattice.read("fine", dense)).relu()

    def spread(self, x, level):
        lattice = Lattice(self.sites[level - 1], self.sites[level], 2, margin=0)
        return lattice.read("fine", F.interpolate(lattice.fill("coarse", x), scale_factor=2))


def occupied(cells, batch):
    """The distinct sites [V, 4] of the points' cells [N, 3], and each point's row among them."""
    return torch.cat([batch[:, None], cells.long()], 1).unique(dim=0, return_inverse=True)


def in_voxel_units(clouds, voxel_size):
    """Borders are lowered by 1e-4 of a voxel, so that a point which lies on one is not left to rounding."""
    return torch.cat(clouds) / voxel_size + 1e-4


def sparsefusenet(w, points, voxel_size, channels, depths, apcf=None, fsm=True):
    clouds, feat, batch = read_points(points)
    place = in_voxel_units(clouds, voxel_size)
    sites, rows = occupied(place.floor(), batch)
    embedded = linear_block(w / "embed", torch.cat([feat, 2 * place.frac() - 1], 1))

    x, feats, pyramid = group_max(embedded, rows, len(sites)), [], VoxelPyramid.above(sites, len(channels))
    for level, depth in enumerate(depths):
        stage = w / "encoder.stages" / level
        x = pyramid.downsample(stage / 0, x, level - 1) if level else submanifold(stage / 0, x, sites).relu()
        x = residual_blocks(stage, x, pyramid.sites[level], range(1, depth + 1))
        feats.append(x)
    x = segmentation_head(w / "head", context_fusion(w / "apcf", feats, pyramid, **(apcf or {})), pyramid)

    point, voxel = linear_block(w / "point", embedded), submanifold(w / "smooth", x, sites).relu()[rows]
    return classifier(w / "classifier", feature_selection(w / "fsm", point, voxel, batch) if fsm else point + voxel, 1)


def unet_backbone(w, feat, sites, depths):
    pyramid = VoxelPyramid.above(sites, len(depths) + 1)

    def down_and_back(x, level):
        if level == len(depths):
            return x
        y = pyramid.downsample(w / "down" / level / 0, x, level)
        y = residual_blocks(w / "down" / level, y, pyramid.sites[level + 1], range(1, depths[level] + 1))
        y = pyramid.upsample(w / "up" / level, down_and_back(y, level + 1), level + 1)
        return residual_blocks(w / "merge" / level, torch.cat([y, x], 1), pyramid.sites[level], range(2))

    return down_and_back(submanifold(w / "stem", feat, sites).relu(), 0)


def unet(w, points, voxel_size, depths):
    clouds, feat, batch = read_points(points)
    sites, rows = occupied(in_voxel_units(clouds, voxel_size).floor(), batch)
    return linear(w / "head", unet_backbone(w / "backbone", group_mean(feat, rows), sites, depths))[rows]


def attentive_aggregation(w, feat, clouds, centres, neighbors, dilation):
    """`clouds` and `centres` hold the points and the voxels' centres of each cloud."""
    joined, out = torch.cat([w["position.weight"], w["feature.weight"]], 1), []
    for xyz, values, own in zip(clouds, feat.split([len(cloud) for cloud in clouds]), centres, strict=True):
        step = max(1, min(dilation, len(xyz) // neighbors))
        near = (own[:, None] - xyz).norm(dim=2).argsort(1)[:, ::step][:, :neighbors]
        attention = F.linear(torch.cat([xyz[near] - own[:, None], values[near]], 2), joined, w["feature.bias"])
        out.append((attention.relu() * values[near]).mean(1))  # eq. 3-4
    return torch.cat(out)


def whole_lattice(w, x, sites, shape):
    """Two convolutions whose norms and ReLUs also see the empty cells of `shape`, (B, X, Y, Z)."""
    dense = x.new_zeros(*shape, x.shape[1]).index_put(sites.unbind(1), x).movedim(-1, 1)
    for step in range(2):
        dense = norm(w / step / "norm", F.conv3d(dense, (w / step)["op.weight"], padding=1)).relu()
    return dense.movedim(1, -1)[sites.unbind(1)]


def pvc_backbone(w, points, grids, dilations, neighbors, sparse=True, local_aggregation=True, fsm=True):
    """The features of each layer, and the cloud of each row."""
    clouds, feat, batch = read_points(points)
    clouds = [cloud / cloud.max().clamp(min=1e-30) if len(cloud) else cloud for cloud in clouds]
    extents, levels = group_max(torch.cat(clouds), batch, len(clouds)), []
    for number, (grid, dilation) in enumerate(zip(grids, dilations, strict=True)):
        layer, sides = w / "layers" / number, extents / grid
        cells = (torch.cat(clouds) / sides[batch].clamp(min=1e-30)).floor().clamp(max=grid - 1)  # eq. 1-2
        sites, rows = occupied(cells, batch)
        if local_aggregation:
            centres = [(sites[sites[:, 0] == cloud, 1:] + 0.5) * side for cloud, side in enumerate(sides)]
            voxel = attentive_aggregation(layer / "aggregate", feat, clouds, centres, neighbors, dilation)
        else:
            voxel = group_mean(feat, rows)
        if sparse:
            for step in range(2):
                voxel = submanifold(layer / "voxel" / step, voxel, sites).relu()
        else:
            voxel = whole_lattice(layer / "voxel", voxel, sites, (len(clouds), grid, grid, grid))
        point = mlp(layer / "point", feat, 2)
        feat = feature_selection(layer / "fsm", point, voxel[rows], batch) if fsm else point + voxel[rows]
        levels.append(feat)
    return levels, batch


def pvc_segmenter(w, points, channel_attention=True, deep_supervision=True, **backbone):
    """The logits of each head, [H, N, classes]."""
    levels, batch = pvc_backbone(w / "backbone", points, **backbone)
    guide, heads = mlp(w / "head.guidance", torch.cat(levels, 1), 2), []
    for number, x in enumerate([torch.cat([level, guide], 1) for level in levels] if deep_supervision else [guide]):
        if channel_attention:
            gamma, clouds = (w / "head.attention" / number)["gamma"], [x[batch == cloud] for cloud in batch.unique()]
            x = torch.cat([own + gamma * own @ (own.T @ own / len(own)).softmax(1).T for own in clouds])
        heads.append(linear(w / "head.classifiers" / number, x))
    return torch.stack(heads)


def pvc_classifier(w, points, **backbone):
    levels, batch = pvc_backbone(w / "backbone", points, **backbone)
    return classifier(w / "classifier", group_max(torch.cat(levels, 1), batch, len(points.offset)), 0)
