"""Ops on points: neighbours, sampling, density, interpolation and PointConv's aggregation."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.bench import plain
from sparsefuse.bench.layers import MODES
from sparsefuse.bench.timing import Case, Contender, Trial, Verdict, differing
from sparsefuse.bench.trials import trial
from sparsefuse.bench.workload import Workload
from sparsefuse.structures import Points

K, RADIUS, VARIANCE = 32, 0.1, 0.05
_CHECKED = 200  # rows of each cloud that an oracle works out by brute force
_PLAIN_LIMIT = 20_000  # points in a cloud, past which a distance matrix is not tried


def point_cases(work: Workload) -> Iterator[Case]:
    batches: dict[str, tuple[Callable[[int], Points], int]] = {
        f"8 × {work.points}": (partial(work.blocks, 8), work.points)
    }
    batches |= {f"{size:,}": (partial(work.cloud, size), size) for size in (12 * work.points, 120 * work.points)}
    for name, (batch, size) in batches.items():
        searches = {"sparsefuse": _knn, "plain torch": _plain_knn, "SciPy": _scipy_knn}
        yield _case(work, f"kNN of {K}, {name} points", batch, size, searches, _knn_oracle)
        densities = {"sparsefuse": _density, "plain torch": _plain_density}
        yield _case(work, f"Density, {name} points", batch, size, densities, _density_oracle)._replace(allowed=0.01)
        if size <= 12 * work.points:
            samplers = {"sparsefuse": _sample, "plain torch": _plain_sample, "fpsample": _fpsample}
            yield _case(work, f"Farthest eighth, {name} points", batch, size, samplers, _sample_oracle)

    def gathered(size: int, k: int, filters: int, number: int) -> tuple:
        points = work.cloud(size, number)
        rows = ops.NeighborSearch(points.coord, points.clouds).query(points.coord, points.clouds.batch, k)
        return work.features(size, 72), rows, work.features(size * k, filters).view(size, k, filters)

    pairs = {
        "Interpolation": (
            3,
            1,
            lambda _, x, rows, w: ops.interpolate(x, rows, w[..., 0]),
            lambda _, x, rows, w: (x[rows] * w.to(x.dtype)).sum(1),
        ),
        "Weighted aggregation": (
            16,
            32,
            lambda _, x, rows, w: ops.weighted_aggregate(x, rows, w),
            lambda _, x, rows, w: w.to(x.dtype).mT @ x[rows],
        ),
    }
    for (name, (k, filters, ours, theirs)), size, mode in product(
        pairs.items(), (work.points // 2, 5 * work.points), MODES
    ):
        contenders = [
            Contender(own, partial(trial, work, mode, nn.Identity, forward, theirs), forward is theirs)
            for own, forward in (("sparsefuse", ours), ("plain torch", theirs))
        ]
        yield Case(f"{name} {MODES[mode]}, {size:,} × 72", partial(gathered, size, k, filters), contenders)


def _case(
    work: Workload, name: str, batch: Callable[[int], Points], size: int, runs: dict[str, Any], oracle: Any
) -> Case:
    """SciPy and fpsample are peers on a CPU."""
    able = {"sparsefuse": True, "plain torch": size <= _PLAIN_LIMIT}
    return Case(
        name,
        batch,
        [
            Contender(own, partial(Trial, run, oracle), own != "sparsefuse")
            for own, run in runs.items()
            if able.get(own, not work.on_gpu and find_spec(own.lower()))
        ],
    )


def _stacked(points: Points) -> Tensor:
    return points.coord.view(len(points.offset), -1, 3)


def _probes(points: Points) -> tuple[slice, Tensor]:
    """Some rows of each cloud, and their squared distances to all of it, float64 [B, rows, N]."""
    xyz = _stacked(points).cpu().double()
    rows = slice(None, None, max(1, xyz.shape[1] // _CHECKED, xyz.shape[1] ** 2 // 10**8))
    return rows, torch.cdist(xyz[:, rows], xyz, compute_mode="donot_use_mm_for_euclid_dist").square_()


def _knn(points: Points) -> Tensor:
    clouds = points.clouds
    return ops.NeighborSearch(points.coord, clouds).query(points.coord, clouds.batch, K)


def _plain_knn(points: Points) -> Tensor:
    return plain.distances(xyz := _stacked(points), xyz).topk(K, largest=False).indices


def _scipy_knn(points: Points) -> Tensor:
    tree = partial(import_module("scipy.spatial").KDTree, balanced_tree=False)
    found = [tree(xyz).query(xyz, K, workers=torch.get_num_threads())[1] for xyz in _stacked(points).numpy()]
    return torch.from_numpy(np.stack(found))


def _knn_oracle(points: Points) -> Verdict:
    (rows, squared), (clouds, size, _) = _probes(points), _stacked(points).shape

    def wrong(found: Tensor) -> float:
        own = found.view(clouds, size, K)[:, rows].cpu().long() % size
        return differing(squared.topk(K, largest=False).values, squared.gather(2, own).float())

    return Verdict(wrong, 8 * K * len(points), (12 + 4 * K) * len(points))


def _density(points: Points) -> Tensor:
    return ops.NeighborSearch(points.coord, points.clouds).density(RADIUS, VARIANCE)


def _plain_density(points: Points) -> Tensor:
    return plain.density(_stacked(points), RADIUS, VARIANCE)


def _density_oracle(points: Points) -> Verdict:
    rows, squared = _probes(points)
    expected = ((-squared / (2 * VARIANCE)).exp() * (squared < RADIUS**2)).sum(2, keepdim=True)
    pairs = float((squared < RADIUS**2).sum(2).double().mean()) * len(points)
    return Verdict(
        lambda out: differing(expected, out.view(len(squared), -1, 1)[:, rows]), 10 * pairs, 16 * len(points)
    )


def _sample(points: Points) -> Tensor:
    return ops.farthest_points(points.coord, points.clouds, _stacked(points).shape[1] // 8)


def _plain_sample(points: Points) -> Tensor:
    return plain.farthest(xyz := _stacked(points), xyz.shape[1] // 8)


def _fpsample(points: Points) -> Tensor:
    sample, size = import_module("fpsample").bucket_fps_kdline_sampling, _stacked(points).shape[1]
    found = [sample(xyz, size // 8, max(1, size.bit_length() - 9), 0) for xyz in _stacked(points).numpy()]
    return torch.from_numpy(np.stack(found).astype(np.int64))


def _sample_oracle(points: Points) -> Verdict:
    """Wherever a sampler starts, each of its points must be the farthest from those before it."""
    xyz = _stacked(points).cpu().double()

    def wrong(found: Tensor) -> float:
        found, clouds = found.cpu() % xyz.shape[1], torch.arange(len(xyz))
        nearest, misses = torch.full(xyz.shape[:2], torch.inf, dtype=xyz.dtype), []
        for last, following in zip(found.T[:_CHECKED], found.T[1:], strict=False):
            nearest = torch.minimum(nearest, (xyz - xyz[clouds, last][:, None]).square().sum(2))
            misses.append(nearest[clouds, following] < 0.999 * nearest.amax(1))
        return float(torch.cat(misses).double().mean())

    return Verdict(wrong, 0, 13 * len(points))
