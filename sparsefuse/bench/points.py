"""Benchmarks of point ops: kNN, farthest-point sampling, density, interpolation and PointConv's aggregation."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.bench import plain
from sparsefuse.bench.layers import MODES
from sparsefuse.bench.timing import Case, Contender, Trial, Verdict, differing
from sparsefuse.bench.trials import Forward, trial
from sparsefuse.bench.workload import Workload
from sparsefuse.structures import Points

K, RADIUS, VARIANCE = 32, 0.1, 0.05
_NUM_CHECKED = 200  # how many points of each cloud an oracle checks by brute force
_MAX_PLAIN_POINTS = 20_000  # the largest cloud for which the plain torch baseline builds a distance matrix


class _GatherOp(NamedTuple):
    """An op that sums the features of `k` neighbours under `filters` weightings."""

    k: int
    filters: int
    forward: Forward
    reference: Forward


_GATHER_OPS = {
    "Interpolation": _GatherOp(
        k=3,
        filters=1,
        forward=lambda _, x, idx, w: ops.interpolate(x, idx, w[..., 0]),
        reference=lambda _, x, idx, w: (x[idx] * w.to(x.dtype)).sum(1),
    ),
    "Weighted aggregation": _GatherOp(
        k=16,
        filters=32,
        forward=lambda _, x, idx, w: ops.weighted_aggregate(x, idx, w),
        reference=lambda _, x, idx, w: w.to(x.dtype).mT @ x[idx],
    ),
}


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

    def gather_batch(size: int, k: int, filters: int, number: int) -> tuple:
        points = work.cloud(size, number)
        idx = ops.NeighborSearch(points.coord, points.clouds).query(points.coord, points.clouds.batch, k)
        return work.features(size, 72), idx, work.features(size * k, filters).view(size, k, filters)

    for (name, op), size, mode in product(_GATHER_OPS.items(), (work.points // 2, 5 * work.points), MODES):
        timed = partial(trial, work, mode, nn.Identity, reference=op.reference)
        contenders = [
            Contender("sparsefuse", partial(timed, op.forward)),
            Contender("plain torch", partial(timed, op.reference), peer=True),
        ]
        yield Case(f"{name} {MODES[mode]}, {size:,} × 72", partial(gather_batch, size, op.k, op.filters), contenders)


def _case(
    work: Workload, name: str, batch: Callable[[int], Points], size: int, runs: dict[str, Any], oracle: Any
) -> Case:
    """Makes a case of those `runs` that are available. SciPy and fpsample need a CPU, and must be installed."""

    def is_available(library: str) -> bool:
        if library == "sparsefuse":
            return True
        if library == "plain torch":
            return size <= _MAX_PLAIN_POINTS
        return not work.on_gpu and find_spec(library.lower()) is not None

    contenders = [
        Contender(library, partial(Trial, run, oracle), peer=library != "sparsefuse")
        for library, run in runs.items()
        if is_available(library)
    ]
    return Case(name, batch, contenders)


def _dense_coord(points: Points) -> Tensor:
    return points.coord.view(len(points.offset), -1, 3)


def _sampled_distances(points: Points) -> tuple[slice, Tensor]:
    """Picks M rows of each cloud, and returns them with their squared distances to all points, float64 [B, M, N]."""
    xyz = _dense_coord(points).cpu().double()
    rows = slice(None, None, max(1, xyz.shape[1] // _NUM_CHECKED, xyz.shape[1] ** 2 // 10**8))
    return rows, torch.cdist(xyz[:, rows], xyz, compute_mode="donot_use_mm_for_euclid_dist").square_()


def _knn(points: Points) -> Tensor:
    clouds = points.clouds
    return ops.NeighborSearch(points.coord, clouds).query(points.coord, clouds.batch, K)


def _plain_knn(points: Points) -> Tensor:
    xyz = _dense_coord(points)
    return plain.distances(xyz, xyz).topk(K, largest=False).indices


def _scipy_knn(points: Points) -> Tensor:
    tree = partial(import_module("scipy.spatial").KDTree, balanced_tree=False)
    found = [tree(xyz).query(xyz, K, workers=torch.get_num_threads())[1] for xyz in _dense_coord(points).numpy()]
    return torch.from_numpy(np.stack(found))


def _knn_oracle(points: Points) -> Verdict:
    rows, squared = _sampled_distances(points)
    clouds, size, _ = _dense_coord(points).shape

    def wrong(found: Tensor) -> float:
        idx = found.view(clouds, size, K)[:, rows].cpu().long() % size
        return differing(squared.topk(K, largest=False).values, squared.gather(2, idx).float())

    return Verdict(wrong, flops=8 * K * len(points), bytes=(12 + 4 * K) * len(points))


def _density(points: Points) -> Tensor:
    return ops.NeighborSearch(points.coord, points.clouds).density(RADIUS, VARIANCE)


def _plain_density(points: Points) -> Tensor:
    return plain.density(_dense_coord(points), RADIUS, VARIANCE)


def _density_oracle(points: Points) -> Verdict:
    rows, squared = _sampled_distances(points)
    expected = ((-squared / (2 * VARIANCE)).exp() * (squared < RADIUS**2)).sum(2, keepdim=True)
    pairs = float((squared < RADIUS**2).sum(2).double().mean()) * len(points)
    return Verdict(
        lambda out: differing(expected, out.view(len(squared), -1, 1)[:, rows]),
        flops=10 * pairs,
        bytes=16 * len(points),
    )


def _sample(points: Points) -> Tensor:
    return ops.farthest_points(points.coord, points.clouds, _dense_coord(points).shape[1] // 8)


def _plain_sample(points: Points) -> Tensor:
    xyz = _dense_coord(points)
    return plain.farthest(xyz, xyz.shape[1] // 8)


def _fpsample(points: Points) -> Tensor:
    sample, size = import_module("fpsample").bucket_fps_kdline_sampling, _dense_coord(points).shape[1]
    found = [sample(xyz, size // 8, max(1, size.bit_length() - 9), 0) for xyz in _dense_coord(points).numpy()]
    return torch.from_numpy(np.stack(found).astype(np.int64))


def _sample_oracle(points: Points) -> Verdict:
    """Checks that each sampled point is the farthest from those before it, whichever point a sampler starts from."""
    xyz = _dense_coord(points).cpu().double()

    def wrong(found: Tensor) -> float:
        found, batch = found.cpu() % xyz.shape[1], torch.arange(len(xyz))
        min_distance, misses = torch.full(xyz.shape[:2], torch.inf, dtype=xyz.dtype), []
        for last, following in zip(found.T[:_NUM_CHECKED], found.T[1:], strict=False):
            min_distance = torch.minimum(min_distance, (xyz - xyz[batch, last][:, None]).square().sum(2))
            misses.append(min_distance[batch, following] < 0.999 * min_distance.amax(1))
        return float(torch.cat(misses).double().mean())

    return Verdict(wrong, flops=0, bytes=13 * len(points))
