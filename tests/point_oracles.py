"""PointConv and APCF-Net read off their papers, in float64.

Each network takes a model's `Weights`, the points, and the options that the model was built with. A set of points is
a list with the coordinates [N, 3] of each cloud.
"""

import torch
import torch.nn.functional as F

from tests.layer_oracles import (
    classification_head,
    classifier,
    context_fusion,
    group_max,
    linear,
    linear_block,
    mlp,
    read_points,
    segmentation_head,
)


def farthest(cloud, count):
    rows = [0][: len(cloud)]
    while len(rows) < min(count, len(cloud)):
        rows.append(int((cloud[:, None] - cloud[rows]).norm(dim=2).amin(1).argmax()))
    return rows


def density(cloud, radius, variance):
    squared = (cloud[:, None] - cloud).square().sum(2)
    return ((-squared / (2 * variance)).exp() * (squared < radius**2)).sum(1)


def batch_of(clouds):
    return torch.repeat_interleave(torch.tensor([len(cloud) for cloud in clouds]))


def nearest_pairs(sources, targets, k):
    """The rows of each target and of its `k` nearest sources, or of all that its cloud has: [P], [P]."""
    pairs, source_start, target_start = [], 0, 0
    for source, target in zip(sources, targets, strict=True):
        order = (target[:, None] - source).norm(dim=2).argsort(1)[:, :k]
        pairs += [(target_start + row, source_start + near) for row, own in enumerate(order.tolist()) for near in own]
        source_start, target_start = source_start + len(source), target_start + len(target)
    return torch.tensor(pairs).unbind(1)


def interpolate(feat, sources, targets):
    target, source = nearest_pairs(sources, targets, 3)
    squared = (torch.cat(sources)[source] - torch.cat(targets)[target]).square().sum(1)
    return F.normalize(F.one_hot(target).T / squared.clamp(min=1e-10), p=1) @ feat[source]


def pointconv(w, feat, sources, targets, neighbors, radius, hidden_layers=0):
    target, source = nearest_pairs(sources, targets, neighbors)
    members, offsets = F.one_hot(target).T.double(), torch.cat(sources)[source] - torch.cat(targets)[target]
    sparsity = 1 / torch.cat([density(cloud, radius, radius / 2) for cloud in sources])[source]
    sparsity = sparsity / (members * sparsity).amax(1)[target]
    scale = linear(w / "density_net.2", linear(w / "density_net.0", sparsity[:, None]).relu()).sigmoid()
    grouped = mlp(w / "mlp", torch.cat([offsets, feat[source]], 1), hidden_layers) * scale
    products = linear_block(w / "weight_net", offsets)[:, :, None] * grouped[:, None]
    mean = torch.einsum("mp,pjc->mjc", F.normalize(members, p=1), products)
    parts = [mean] if hidden_layers else [mean[..., :3], mean[..., 3:]]  # how the weight's columns are laid out
    return linear_block(w / "linear", torch.cat([part.flatten(1) for part in parts], 1))


class PointPyramid:
    """The points of each level, with the radius and the neighbours of a PointConv that reads it.

    `level` is always the one that `x` lies on.
    """

    def __init__(self, sites, radii, neighbors, up_neighbors):
        self.sites, self.radii, self.neighbors, self.up_neighbors = sites, radii, neighbors, up_neighbors

    def without_finest(self):
        return PointPyramid(self.sites[1:], self.radii[1:], self.neighbors[1:], self.up_neighbors)

    def batch(self, level):
        return batch_of(self.sites[level])

    def downsample(self, w, x, level, hidden_layers=0):
        fine, coarse = self.sites[level : level + 2]
        return pointconv(w, x, fine, coarse, self.neighbors[level], self.radii[level], hidden_layers)

    def upsample(self, w, x, level):
        fine = self.sites[level - 1]
        return pointconv(w / "conv", self.spread(x, level), fine, fine, self.up_neighbors, self.radii[level - 1])

    def spread(self, x, level):
        return interpolate(x, self.sites[level], self.sites[level - 1])


def sample(cloud, count):
    return cloud.mean(0, keepdim=True) if count == 1 and len(cloud) else cloud[farthest(cloud, count)]


def backbone(w, points, samples, neighbors, radii):
    """The features of the input and of each level, and the pyramid that they lie on."""
    clouds, feat, _ = read_points(points)
    sites, feats = [clouds], [feat]
    for count in samples:
        sites.append([sample(cloud, count) for cloud in sites[-1]])
    pyramid = PointPyramid(sites, radii, neighbors, min(16, *neighbors))
    for level in range(len(samples)):
        feats.append(pyramid.downsample(w / "layers" / level, feats[-1], level, hidden_layers=2))
    return feats, pyramid


def pointconv_segmenter(w, points, **plan):
    (*skips, x), pyramid = backbone(w / "backbone", points, **plan)
    for level in reversed(range(len(skips))):
        x = torch.cat([pyramid.upsample(w / "up" / level, x, level + 1), skips[level]], 1)
        x = mlp(w / "merge" / level, x, 1 if level else 2)
    return classifier(w / "classifier", x, 1)


def pointconv_classifier(w, points, **plan):
    feats, pyramid = backbone(w / "backbone", points, **plan)
    return classifier(w / "classifier", group_max(feats[-1], pyramid.batch(-1), len(points.offset)), 2)


def apcf_segmenter(w, points, **plan):
    (feat, *feats), pyramid = backbone(w / "backbone", points, **plan)
    levels = pyramid.without_finest()
    fused = segmentation_head(w / "head", context_fusion(w / "apcf", feats, levels), levels)
    return classifier(w / "classifier", torch.cat([pyramid.spread(fused, 1), feat], 1), 1)


def apcf_classifier(w, points, **plan):
    (_, *feats), pyramid = backbone(w / "backbone", points, **plan)
    levels = pyramid.without_finest()
    pooled = classification_head(context_fusion(w / "apcf", feats, levels), levels, len(points.offset))
    return classifier(w / "classifier", pooled, 2)
