"""APCF-Net in plain torch, as a baseline: `cdist`, `topk` and a sampling loop, on dense batches [B, N, C].

It uses the weights of an `APCFSegmenter`, and like that model it computes each density and each kNN search once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sparsefuse.models import APCFSegmenter


class PlainAPCF(nn.Module):
    """Computes the logits of the given `APCFSegmenter` without any of sparsefuse's ops."""

    def __init__(self, weights: APCFSegmenter) -> None:
        super().__init__()
        self.weights: Any = weights

    def forward(self, xyz: Tensor, feat: Tensor) -> Tensor:  # [B, N, 3], [B·N, C] -> [B·N, classes]
        model, coords, feats = self.weights, [xyz], [feat.unflatten(0, xyz.shape[:2])]

        @cache
        def knn(source: int, target: int, k: int) -> Any:
            return distances(coords[target], coords[source]).topk(min(k, coords[source].shape[1]), largest=False)

        @cache
        def level_density(level: int, radius: float, variance: float) -> Tensor:
            return density(coords[level], radius, variance)

        def upsample(x: Tensor, source: int) -> Tensor:
            distance, idx = knn(source, source - 1, 3)
            weights = nn.functional.normalize(1 / distance.square().clamp(min=1e-10), p=1, dim=2)
            return (_index_points(x, idx) * weights[..., None].to(x.dtype)).sum(2)

        def convolve(layer: Any, x: Tensor, source: int, target: int) -> Tensor:
            idx = knn(source, target, layer.neighbors).indices
            offsets = (_index_points(coords[source], idx) - coords[target][:, :, None]).to(x.dtype)
            inverse_density = 1 / _index_points(level_density(source, layer.radius, layer.variance), idx)
            scale = (
                layer.density_net((inverse_density / inverse_density.amax(2, keepdim=True)).to(x.dtype)) / idx.shape[2]
            )
            weights, parts = (_run_block(layer.weight_net, offsets) * scale).mT, [offsets, _index_points(x, idx)]
            for step in layer.mlp:
                parts = [_run_block(step, torch.cat(parts, 3) if len(parts) > 1 else parts[0])]
            return _run_block(layer.linear, torch.cat([(weights @ part).flatten(2) for part in parts], 2))

        for level, (layer, count) in enumerate(zip(model.backbone.layers, model.backbone.samples, strict=True)):
            coords.append(_index_points(coords[-1], farthest(coords[-1], count)[..., None])[:, :, 0])
            feats.append(convolve(layer, feats[-1], level, level + 1))
        for step in model.apcf.steps:
            source, target = step.source + 1, step.target + 1
            if source > target:
                resampled = convolve(
                    step.carry.conv, upsample(_run_block(step.narrow, feats[source]), source), target, target
                )
            else:
                resampled = convolve(step.carry, feats[source], source, target)
            joint = torch.cat([feats[target], resampled], 2)
            gate = step.select.excite(step.select.squeeze(joint.mean(1, keepdim=True)).relu()).sigmoid()
            feats[target] = _run_block(step.restore, _run_block(step.select.mix, gate * joint) + joint)
        return self._classify(feats, upsample)

    def _classify(self, feats: list[Tensor], upsample: Callable[[Tensor, int], Tensor]) -> Tensor:
        head, classifier = self.weights.head, self.weights.classifier
        joined = _run_block(head.rescale[-1], feats[-1])
        for level in range(len(feats) - 2, 0, -1):
            rescaled = _run_block(head.rescale[level - 1], feats[level]) if level > 1 else feats[level]
            joined = torch.cat([rescaled, upsample(joined, level + 1)], 2)
        hidden = _run_block(classifier.hidden[0], torch.cat([upsample(_run_block(head.fuse, joined), 1), feats[0]], 2))
        return classifier.linear(classifier.hidden[1](hidden)).flatten(0, 1)


def distances(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.cdist(a, b)


def density(xyz: Tensor, radius: float, variance: float) -> Tensor:  # [B, N, 3] -> [B, N, 1]
    squared = distances(xyz, xyz).square_()
    outside = squared >= radius**2
    return squared.mul_(-0.5 / variance).exp_().masked_fill_(outside, 0).sum(2, keepdim=True)


def _index_points(x: Tensor, idx: Tensor) -> Tensor:  # [B, N, C], [B, M, K] -> [B, M, K, C]
    return x[torch.arange(len(x), device=x.device)[:, None, None], idx]


def _run_block(block: Any, x: Tensor) -> Tensor:
    return block.norm(block.op(x.flatten(0, -2))).relu_().unflatten(0, x.shape[:-1])


def farthest(xyz: Tensor, count: int) -> Tensor:
    """Farthest-point sampling from the first point of each cloud: [B, N, 3] -> int64 [B, count]."""
    min_distance, chosen = xyz.new_full(xyz.shape[:2], torch.inf), [xyz.new_zeros(len(xyz), dtype=torch.int64)]
    batch = torch.arange(len(xyz), device=xyz.device)
    for _ in range(min(count, xyz.shape[1]) - 1):
        min_distance = torch.minimum(min_distance, (xyz - xyz[batch, chosen[-1]][:, None]).square().sum(2))
        chosen.append(min_distance.argmax(1))
    return torch.stack(chosen, 1)
