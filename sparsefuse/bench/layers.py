"""Benchmarks of sparse convolutions and scatter reductions. Each timed convolution also builds its kernel maps."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.bench.timing import Case, Contender
from sparsefuse.bench.trials import Mode, trial
from sparsefuse.bench.workload import Workload
from sparsefuse.engines import installed_engines
from sparsefuse.nn import SparseConv3d, SparseConvTranspose3d, SubmanifoldConv3d
from sparsefuse.structures import SparseTensor

MODES: dict[Mode, str] = {"forward": "forward", "backward": "forward and backward"}
_SHUFFLED = "Layer on shuffled rows"
_WIDTHS = 16, 32, 64, 128, 256


def layer_cases(work: Workload) -> Iterator[Case]:
    """Times a 3×3×3 submanifold convolution, and a strided one with its transpose, on each engine and package."""
    shapes = [("Layer", rooms, width) for rooms in ((1, 12) if work.on_gpu else (1,)) for width in _WIDTHS]
    shapes += [
        ("Layer", 3, 48),
        (_SHUFFLED, 1, 40),
        (_SHUFFLED, 3, 88),
        ("Down and up", 1, 72),
        ("Down and up", 10, 72),
    ]
    for (kind, rooms, width), mode in product(shapes, MODES):
        timed = partial(trial, work, mode)
        is_submanifold = kind != "Down and up"
        contenders = []
        for engine in installed_engines():
            build = partial(_build_sparsefuse, engine, width, is_submanifold)
            prepare = partial(timed, build, _run_sparsefuse, _run_reference, allow_half=engine != "minkowski")
            contenders.append(Contender(f"sparsefuse on {engine}", prepare))
        if work.has_bfloat16:
            contenders.insert(1, Contender("sparsefuse, bfloat16", partial(contenders[0].prepare, bfloat16=True)))  # type: ignore[call-arg]
        spconvs = work.spconvs() if work.on_gpu or mode == "forward" else {}  # spconv has no backward pass on a CPU
        for name, package in spconvs.items():
            prepare = partial(
                timed, partial(_build_spconv, package, width, is_submanifold), partial(_run_spconv, package)
            )
            contenders += with_one_thread(work, Contender(name, prepare, peer=True))
        if find_spec("MinkowskiEngine"):
            prepare = partial(timed, partial(_build_minkowski, width, is_submanifold), _run_minkowski, allow_half=False)
            contenders.append(Contender("MinkowskiEngine", prepare, peer=True))
        name = f"{kind} {MODES[mode]}, {rooms_label(rooms)} × {width}"
        yield Case(name, partial(voxel_batch, work, rooms, width, shuffled=kind == _SHUFFLED), contenders)


def scatter_cases(work: Workload) -> Iterator[Case]:
    """Times the point branch's reductions, forward and backward, on both scatter backends."""

    def batch(number: int) -> tuple:
        points = work.blocks(4, number)
        voxels = ops.voxelize(points.coord, points.clouds, 0.2)
        return work.features(len(points), 128), points.offset, voxels.inverse, len(voxels.coords)

    backends = ["torch", "torch_scatter"] if find_spec("torch_scatter") else ["torch"]
    for name in ("cloud mean", "voxel mean", "voxel max", "voxel softmax"):
        contenders = []
        for backend in backends:
            prepare = partial(trial, work, "backward", nn.Identity, partial(_reduce, name, backend))
            contenders.append(Contender(backend, prepare, peer=backend != "torch"))
        allowed = 0.02 if work.on_gpu else 0.0  # a GPU's half precision makes ties for the maximum
        yield Case(f"Scatter {name}, {4 * work.points} × 128", batch, contenders, allowed=allowed)


def _reduce(name: str, backend: str, _: nn.Module, x: Tensor, offset: Tensor, inverse: Tensor, size: int) -> Tensor:
    if name == "cloud mean":
        return ops.segment_mean(x, ops.Segments.from_offset(offset, len(x)), backend=backend)
    if name == "voxel softmax":
        return ops.scatter_softmax(x, inverse, size, backend)
    return ops.scatter(x, inverse, size, name.removeprefix("voxel "), backend)


def rooms_label(rooms: int) -> str:
    return f"{rooms} rooms" if rooms > 1 else f"{rooms} room"


def voxel_batch(work: Workload, rooms: int, channels: int, number: int, shuffled: bool = False) -> tuple:
    """Returns the features, the coordinates, the batch size and an even spatial shape of a batch of rooms."""
    coords = work.voxels(rooms, number)
    coords = coords[torch.randperm(len(coords))] if shuffled else coords
    return work.features(len(coords), channels), coords, rooms, (coords[:, 1:].amax(0) // 2 * 2 + 2).tolist()


def with_one_thread(work: Workload, contender: Contender) -> list[Contender]:
    """On a CPU, adds a single-threaded copy of a spconv contender, since its results are only right on one thread."""
    if work.on_gpu:
        return [contender]
    return [contender, contender._replace(name=f"{contender.name}, 1 thread", threads=1)]


def _build_sparsefuse(engine: str, width: int, is_submanifold: bool) -> nn.Module:
    kinds = [SubmanifoldConv3d] if is_submanifold else [SparseConv3d, SparseConvTranspose3d]
    return nn.ModuleList(kind(width, width, engine=engine) for kind in kinds)


def _run_sparsefuse(layers: Any, feat: Tensor, coords: Tensor, *_: Any) -> Tensor:
    x = SparseTensor(feat, coords)
    y = layers[0](x)
    return (layers[1](y, x) if len(layers) > 1 else y).feat


def _run_reference(layers: Any, feat: Tensor, coords: Tensor, *_: Any) -> Tensor:
    """Computes the same layers in plain torch, with one matmul for each kernel offset and a search of sorted keys."""
    key_strides = torch.tensor([1 << 48, 1 << 32, 1 << 16, 1])  # packs (batch, x, y, z) into 16 bits each
    coords, weights = coords.long(), [layer.weight.flatten(2).unbind(2) for layer in layers]
    if len(layers) > 1:
        parent = (coords // torch.tensor([1, 2, 2, 2]) * key_strides).sum(1).unique(return_inverse=True)[1]
        octant = (coords[:, 1:] % 2 * torch.tensor([4, 2, 1])).sum(1)
        children = [(octant == k).nonzero()[:, 0] for k in range(8)]
        coarse, out = feat.new_zeros(int(parent.max()) + 1, feat.shape[1]), torch.zeros_like(feat)
        for rows, weight in zip(children, weights[0], strict=True):
            coarse = coarse.index_add(0, parent[rows], feat[rows] @ weight.T)
        for rows, weight in zip(children, weights[1], strict=True):
            out = out.index_add(0, rows, coarse[parent[rows]] @ weight)
        return out
    keys, out = (coords * key_strides).sum(1), torch.zeros_like(feat)
    sorted_keys, order = keys.sort()
    for offset, weight in zip(product((-1, 0, 1), repeat=3), weights[0], strict=True):
        neighbor_keys = keys + (torch.tensor([0, *offset]) * key_strides).sum()
        position = torch.searchsorted(sorted_keys, neighbor_keys).clamp(max=len(keys) - 1)
        rows = (sorted_keys[position] == neighbor_keys).nonzero()[:, 0]
        out = out.index_add(0, rows, feat[order[position[rows]]] @ weight.T)
    return out


def _build_spconv(package: ModuleType, width: int, is_submanifold: bool) -> nn.Module:
    options = {"bias": False, "indice_key": "cells"}
    if is_submanifold:
        return package.SubMConv3d(width, width, 3, **options)
    down = package.SparseConv3d(width, width, 2, 2, **options)
    up = package.SparseInverseConv3d(width, width, 2, **options)
    return nn.Sequential(down, up)


def _run_spconv(
    package: ModuleType, layers: Any, feat: Tensor, coords: Tensor, batch_size: int, shape: list[int]
) -> Tensor:
    return layers(package.SparseConvTensor(feat, coords, shape, batch_size)).features


def _build_minkowski(width: int, is_submanifold: bool) -> nn.Module:
    package = import_module("MinkowskiEngine")
    if is_submanifold:
        return package.MinkowskiConvolution(width, width, 3, dimension=3)
    kinds = package.MinkowskiConvolution, package.MinkowskiConvolutionTranspose
    return nn.Sequential(*(kind(width, width, 2, 2, dimension=3) for kind in kinds))


def _run_minkowski(layers: Any, feat: Tensor, coords: Tensor, *_: Any) -> Tensor:
    return layers(import_module("MinkowskiEngine").SparseTensor(feat, coords)).F
