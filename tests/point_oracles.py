"""PointConv and APCF read off their papers, one cloud at a time, in float64 and in eval mode."""

import torch
import torch.nn.functional as F

from tests.oracles import dense_conv, dense_conv_transpose


def farthest(cloud, count):
    rows = [0][: len(cloud)]
    while len(rows) < min(count, len(cloud)):
        rows.append(int((cloud[:, None] - cloud[rows]).norm(dim=2).amin(1).argmax()))
    return rows


def density(cloud, radius, variance):
    squared = (cloud[:, None] - cloud).square().sum(2)
    return ((-squared / (2 * variance)).exp() * (squared < radius**2)).sum(1)


def nearest(sources, targets, k):
    return (targets[:, None] - sources).square().sum(2).topk(min(k, len(sources)), largest=False)


def finish(layer, x):
    norm = layer.norm
    return ((x - norm.running_mean) / (norm.running_var + norm.eps).sqrt() * norm.weight + norm.bias).relu()


def block(layer, x):
    return finish(layer, x @ layer.op.weight.T)


def interpolate(feat, sources, targets):
    squared, rows = nearest(sources, targets, 3)
    return (feat[rows] * F.normalize(1 / squared.clamp(min=1e-10), p=1)[..., None]).sum(1)


def pointconv(layer, feat, sources, targets):
    rows = nearest(sources, targets, layer.neighbors).indices
    offsets = sources[rows] - targets[:, None]
    sparsity = 1 / density(sources, layer.radius, layer.variance)[rows]
    scale = layer.density_net((sparsity / sparsity.amax(1, keepdim=True))[..., None])
    grouped = torch.cat([offsets, feat[rows]], 2)
    for step in layer.mlp:
        grouped = block(step, grouped)
    summed = torch.einsum("mkj,mkc->mjc", block(layer.weight_net, offsets), grouped * scale) / rows.shape[1]
    parts = [summed] if layer.mlp else [summed[..., :3], summed[..., 3:]]  # how the weight's columns are laid out
    return block(layer.linear, torch.cat([part.flatten(1) for part in parts], 1))


def carry_points(layer, feat, sources, targets, upward):
    if upward:
        return pointconv(layer, feat, sources, targets)
    return pointconv(layer.conv, interpolate(feat, sources, targets), targets, targets)


def carry_voxels(layer, feat, sources, targets, upward):
    return finish(
        layer, (dense_conv if upward else dense_conv_transpose)(feat, sources, targets, layer.op.weight, stride=2)
    )


def apcf(module, feats, sites, carry, order):
    """`order` lists the (source, target) levels of each step."""
    feats = list(feats)
    assert len(order) == len(module.steps)
    for step, (source, target) in zip(module.steps, order, strict=True):
        moved = feats[source] if source < target else block(step.narrow, feats[source])
        joint = torch.cat(
            [feats[target], carry(step.carry, moved, sites[source], sites[target], source < target)], 1
        )  # eq. 1
        if (unit := step.select) is not None:
            gate = unit.excite(unit.squeeze(joint.mean(0)).relu()).sigmoid()  # eq. 2-3
            joint = block(unit.mix, gate * joint) + joint  # eq. 4
        feats[target] = block(step.restore, joint)
    return feats


def segmentation_head(head, feats, sites, spread):
    """Fig. 2b as it is drawn: every level is brought to the finest, and only then joined."""
    columns = []
    for level, feat in enumerate(feats):
        feat = block(head.rescale[level], feat) if level else feat
        for coarse in range(level, 0, -1):
            feat = spread(feat, sites[coarse], sites[coarse - 1])
        columns.append(feat)
    return block(head.fuse, torch.cat(columns, 1))


def copy_to_children(feat, coarse, fine):
    parents = torch.cat([fine[:, :1], fine[:, 1:] // 2], 1)
    return (parents[:, None] == coarse).all(2).double() @ feat


def backbone(model, coord, feat):
    sites, feats = [coord], [feat]
    for layer, count in zip(model.backbone.layers, model.backbone.samples, strict=True):
        sites.append(sites[-1].mean(0, keepdim=True) if count == 1 else sites[-1][farthest(sites[-1], count)])
        feats.append(pointconv(layer, feats[-1], sites[-2], sites[-1]))
    return feats, sites


def classify(classifier, x):
    for layer in classifier.hidden[:-1]:
        x = block(layer, x)
    return classifier.linear(x)


def both_ways(levels):
    return [(level, level - 1) for level in range(levels - 1, 0, -1)] + [
        (level, level + 1) for level in range(levels - 1)
    ]


def network(model, coord, feat):
    """The logits of any of the four networks on one cloud."""
    feats, sites = backbone(model, coord, feat)
    name = type(model).__name__
    if name == "PointConvClassifier":
        return classify(model.classifier, feats[-1].amax(0, keepdim=True))
    if name == "PointConvSegmenter":
        x = feats[-1]
        for level in reversed(range(len(model.up))):
            x = torch.cat([carry_points(model.up[level], x, sites[level + 1], sites[level], False), feats[level]], 1)
            for layer in model.merge[level]:
                x = block(layer, x)
        return classify(model.classifier, x)
    mixed = apcf(model.apcf, feats[1:], sites[1:], carry_points, both_ways(len(feats) - 1))
    if name == "APCFClassifier":
        return classify(model.classifier, torch.cat([mixed[-2].amax(0), mixed[-1].amax(0)])[None])
    fused = segmentation_head(model.head, mixed, sites[1:], interpolate)
    return classify(model.classifier, torch.cat([interpolate(fused, sites[1], coord), feat], 1))
