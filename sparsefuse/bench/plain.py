"""APCF-Net in plain torch ops, as the peer of ours: `cdist`, `topk` and a sampling loop, on batches [B, N, C].

It runs our model's weights, and like ours it finds each density and each set of neighbours once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sparsefuse.models import APCFSegmenter


class PlainAPCF(nn.Module):
    def __init__(self, weights: APCFSegmenter) -> None:
        super().__init__()
        self.weights: Any = weights

    def forward(self, xyz: Tensor, feat: Tensor) -> Tensor:  # [B, N, 3], [B·N, C] -> [B·N, classes]
        model, sites, feats = self.weights, [xyz], [feat.unflatten(0, xyz.shape[:2])]

        @cache
        def nearest(source: int, target: int, k: int) -> Any:
            return distances(sites[target], sites[source]).topk(min(k, sites[source].shape[1]), largest=False)

        @cache
        def crowding(level: int, radius: float, variance: float) -> Tensor:
            return density(sites[level], radius, variance)

        def spread(x: Tensor, source: int) -> Tensor:
            distance, rows = nearest(source, source - 1, 3)
            weights = nn.functional.normalize(1 / distance.square().clamp(min=1e-10), p=1, dim=2)
            return (_grouped(x, rows) * weights[..., None].to(x.dtype)).sum(2)

        def convolve(layer: Any, x: Tensor, source: int, target: int) -> Tensor:
            rows = nearest(source, target, layer.neighbors).indices
            offsets = (_grouped(sites[source], rows) - sites[target][:, :, None]).to(x.dtype)
            sparsity = 1 / _grouped(crowding(source, layer.radius, layer.variance), rows)
            scale = layer.density_net((sparsity / sparsity.amax(2, keepdim=True)).to(x.dtype)) / rows.shape[2]
            weights, parts = (_block(layer.weight_net, offsets) * scale).mT, [offsets, _grouped(x, rows)]
            for step in layer.mlp:
                parts = [_block(step, torch.cat(parts, 3) if len(parts) > 1 else parts[0])]
            return _block(layer.linear, torch.cat([(weights @ part).flatten(2) for part in parts], 2))

        for level, (layer, count) in enumerate(zip(model.backbone.layers, model.backbone.samples, strict=True)):
            sites.append(_grouped(sites[-1], farthest(sites[-1], count)[..., None])[:, :, 0])
            feats.append(convolve(layer, feats[-1], level, level + 1))
        for step in model.apcf.steps:
            source, target = step.source + 1, step.target + 1
            if source > target:
                other = convolve(step.carry.conv, spread(_block(step.narrow, feats[source]), source), target, target)
            else:
                other = convolve(step.carry, feats[source], source, target)
            joint = torch.cat([feats[target], other], 2)
            gate = step.select.excite(step.select.squeeze(joint.mean(1, keepdim=True)).relu()).sigmoid()
            feats[target] = _block(step.restore, _block(step.select.mix, gate * joint) + joint)
        return self._classify(feats, spread)

    def _classify(self, feats: list[Tensor], spread: Callable[[Tensor, int], Tensor]) -> Tensor:
        head, classifier = self.weights.head, self.weights.classifier
        joined = _block(head.rescale[-1], feats[-1])
        for level in range(len(feats) - 2, 0, -1):
            own = _block(head.rescale[level - 1], feats[level]) if level > 1 else feats[level]
            joined = torch.cat([own, spread(joined, level + 1)], 2)
        hidden = _block(classifier.hidden[0], torch.cat([spread(_block(head.fuse, joined), 1), feats[0]], 2))
        return classifier.linear(classifier.hidden[1](hidden)).flatten(0, 1)


def distances(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.cdist(a, b)


def density(xyz: Tensor, radius: float, variance: float) -> Tensor:  # [B, N, 3] -> [B, N, 1]
    squared = distances(xyz, xyz).square_()
    outside = squared >= radius**2
    return squared.mul_(-0.5 / variance).exp_().masked_fill_(outside, 0).sum(2, keepdim=True)


def _grouped(x: Tensor, rows: Tensor) -> Tensor:  # [B, N, C], [B, M, K] -> [B, M, K, C]
    return x[torch.arange(len(x), device=x.device)[:, None, None], rows]


def _block(block: Any, x: Tensor) -> Tensor:
    return block.norm(block.op(x.flatten(0, -2))).relu_().unflatten(0, x.shape[:-1])


def farthest(xyz: Tensor, count: int) -> Tensor:
    nearest, chosen = xyz.new_full(xyz.shape[:2], torch.inf), [xyz.new_zeros(len(xyz), dtype=torch.int64)]
    clouds = torch.arange(len(xyz), device=xyz.device)
    for _ in range(min(count, xyz.shape[1]) - 1):
        nearest = torch.minimum(nearest, (xyz - xyz[clouds, chosen[-1]][:, None]).square().sum(2))
        chosen.append(nearest.argmax(1))
    return torch.stack(chosen, 1)
