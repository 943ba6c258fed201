"""Sparse layers and reductions. Every timed convolution builds its own tables."""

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
    """A 3×3×3 submanifold convolution, and a strided one with its way back, on each engine and each package."""
    shapes = [("Layer", rooms, width) for rooms in ((1, 12) if work.on_gpu else (1,)) for width in _WIDTHS]
    shapes += [
        ("Layer", 3, 48),
        (_SHUFFLED, 1, 40),
        (_SHUFFLED, 3, 88),
        ("Down and up", 1, 72),
        ("Down and up", 10, 72),
    ]
    for (kind, rooms, width), mode in product(shapes, MODES):
        timed, is_single = partial(trial, work, mode), kind != "Down and up"
        contenders = [
            Contender(
                f"sparsefuse on {engine}",
                partial(timed, partial(_ours, engine, width, is_single), _on_ours, _plain, engine != "minkowski"),
            )
            for engine in installed_engines()
        ]
        if work.has_bfloat16:
            contenders.insert(1, Contender("sparsefuse, bfloat16", partial(contenders[0].prepare, bfloat16=True)))  # type: ignore[call-arg]
        for name, package in work.spconvs().items() if work.on_gpu or mode == "forward" else ():
            prepare = partial(timed, partial(_spconv, package, width, is_single), partial(_on_spconv, package))
            contenders += with_one_thread(work, Contender(name, prepare, peer=True))
        if find_spec("MinkowskiEngine"):
            prepare = partial(timed, partial(_minkowski, width, is_single), _on_minkowski, halves=False)
            contenders.append(Contender("MinkowskiEngine", prepare, peer=True))
        name = f"{kind} {MODES[mode]}, {rooms} room{'s' * (rooms > 1)} × {width}"
        yield Case(name, partial(voxel_batch, work, rooms, width, shuffled=kind == _SHUFFLED), contenders)


def scatter_cases(work: Workload) -> Iterator[Case]:
    """The point branch's reductions, forward and backward, on both backends."""

    def batch(number: int) -> tuple:
        points = work.blocks(4, number)
        voxels = ops.voxelize(points.coord, points.clouds, 0.2)
        return work.features(len(points), 128), points.offset, voxels.inverse, len(voxels.coords)

    backends = ["torch", "torch_scatter"] if find_spec("torch_scatter") else ["torch"]
    for name in ("cloud mean", "voxel mean", "voxel max", "voxel softmax"):
        contenders = [
            Contender(own, partial(trial, work, "backward", nn.Identity, partial(_reduce, name, own)), own != "torch")
            for own in backends
        ]
        yield Case(f"Scatter {name}, {4 * work.points} × 128", batch, contenders, allowed=0.02 * work.on_gpu)  # ties


def _reduce(name: str, backend: str, _: nn.Module, x: Tensor, ends: Tensor, rows: Tensor, size: int) -> Tensor:
    if name == "cloud mean":
        return ops.segment_mean(x, ops.Segments.from_offset(ends, len(x)), backend=backend)
    if name == "voxel softmax":
        return ops.scatter_softmax(x, rows, size, backend)
    return ops.scatter(x, rows, size, name.removeprefix("voxel "), backend)


def voxel_batch(work: Workload, rooms: int, channels: int, number: int, shuffled: bool = False) -> tuple:
    cells = work.voxels(rooms, number)
    cells = cells[torch.randperm(len(cells))] if shuffled else cells
    return work.features(len(cells), channels), cells, rooms, (cells[:, 1:].amax(0) // 2 * 2 + 2).tolist()


def with_one_thread(work: Workload, contender: Contender) -> list[Contender]:
    """spconv's CPU results are only right on one."""
    return (
        [contender] if work.on_gpu else [contender, contender._replace(name=f"{contender.name}, 1 thread", threads=1)]
    )


def _ours(engine: str, width: int, is_single: bool) -> nn.Module:
    kinds = [SubmanifoldConv3d] if is_single else [SparseConv3d, SparseConvTranspose3d]
    return nn.ModuleList(kind(width, width, engine=engine) for kind in kinds)


def _on_ours(layers: Any, feat: Tensor, cells: Tensor, *_: Any) -> Tensor:
    y = layers[0](x := SparseTensor(feat, cells))
    return (layers[1](y, x) if len(layers) > 1 else y).feat


def _plain(layers: Any, feat: Tensor, cells: Tensor, *_: Any) -> Tensor:
    """One product for each offset of the kernel, with rows found by sorting."""
    places = torch.tensor([1 << 48, 1 << 32, 1 << 16, 1])
    cells, weights = cells.long(), [layer.weight.flatten(2).unbind(2) for layer in layers]
    if len(layers) > 1:
        parent = (cells // torch.tensor([1, 2, 2, 2]) * places).sum(1).unique(return_inverse=True)[1]
        children = [((cells[:, 1:] % 2 * torch.tensor([4, 2, 1])).sum(1) == k).nonzero()[:, 0] for k in range(8)]
        coarse, out = feat.new_zeros(int(parent.max()) + 1, feat.shape[1]), torch.zeros_like(feat)
        for rows, weight in zip(children, weights[0], strict=True):
            coarse = coarse.index_add(0, parent[rows], feat[rows] @ weight.T)
        for rows, weight in zip(children, weights[1], strict=True):
            out = out.index_add(0, rows, coarse[parent[rows]] @ weight)
        return out
    keys, out = (cells * places).sum(1), torch.zeros_like(feat)
    known, order = keys.sort()
    for offset, weight in zip(product((-1, 0, 1), repeat=3), weights[0], strict=True):
        wanted = keys + (torch.tensor([0, *offset]) * places).sum()
        found = torch.searchsorted(known, wanted).clamp(max=len(keys) - 1)
        rows = (known[found] == wanted).nonzero()[:, 0]
        out = out.index_add(0, rows, feat[order[found[rows]]] @ weight.T)
    return out


def _spconv(package: ModuleType, width: int, is_single: bool) -> nn.Module:
    options = {"bias": False, "indice_key": "cells"}
    if is_single:
        return package.SubMConv3d(width, width, 3, **options)
    down, up = (
        package.SparseConv3d(width, width, 2, 2, **options),
        package.SparseInverseConv3d(width, width, 2, **options),
    )
    return nn.Sequential(down, up)


def _on_spconv(package: ModuleType, layers: Any, feat: Tensor, cells: Tensor, clouds: int, shape: list[int]) -> Tensor:
    return layers(package.SparseConvTensor(feat, cells, shape, clouds)).features


def _minkowski(width: int, is_single: bool) -> nn.Module:
    package = import_module("MinkowskiEngine")
    if is_single:
        return package.MinkowskiConvolution(width, width, 3, dimension=3)
    kinds = package.MinkowskiConvolution, package.MinkowskiConvolutionTranspose
    return nn.Sequential(*(kind(width, width, 2, 2, dimension=3) for kind in kinds))


def _on_minkowski(layers: Any, feat: Tensor, cells: Tensor, *_: Any) -> Tensor:
    return layers(import_module("MinkowskiEngine").SparseTensor(feat, cells)).F
