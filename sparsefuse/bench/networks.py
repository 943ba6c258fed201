"""Whole networks. Every timed call starts from coordinates, so it pays for all of its geometry."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsefuse.bench.plain import PlainAPCF
from sparsefuse.bench.timing import Call, Case, Contender
from sparsefuse.bench.workload import Workload
from sparsefuse.engines import installed_engines
from sparsefuse.inference.optimize import optimize
from sparsefuse.integrations.conversion import convert
from sparsefuse.models import APCFSegmenter, PVCSegmenter, SparseFuseNet, SparseUNet
from sparsefuse.structures import Points, SparseTensor

CHANNELS, CLASSES = 6, 13
Forward = Callable[[Any, Tensor], Tensor]  # (network, features) -> logits


def pvc_cases(work: Workload) -> Iterator[Case]:
    ours = partial(PVCSegmenter, CHANNELS, CLASSES)
    for clouds, train in ((4, False), (16 if work.on_gpu else 4, True)):
        xyz = work.blocks(clouds)
        ends = torch.arange(1, clouds + 1, device=work.device) * work.points

        def on_points(model: Any, feat: Tensor, xyz: Tensor = xyz, ends: Tensor = ends, train: bool = train) -> Tensor:
            prediction = model(Points.unchecked(xyz.flatten(0, 1), feat, ends))
            return prediction.heads if train else prediction.logits

        def on_blocks(model: Any, feat: Tensor, xyz: Tensor = xyz) -> Tensor:
            return model(xyz, feat)

        timed = partial(_training if train else _inference, work, clouds * work.points)
        contenders = [Contender("sparsefuse", partial(timed, ours, on_points))]
        if not train:
            contenders.insert(0, Contender("sparsefuse, optimized", partial(timed, ours, on_points, fast=True)))
        sparse = work.on_gpu or not train  # spconv has no backward pass on a CPU
        for name, network in work.baselines["pvc"].items():
            prepare = partial(timed, partial(network, sparse=sparse), on_blocks)
            contenders.append(Contender(name if sparse else f"{name}, dense", prepare, peer=True))
        yield Case(f"PVC {'training step' if train else 'inference'}, {clouds} × {work.points}", contenders)


def unet_cases(work: Workload) -> Iterator[Case]:
    for rooms, train in ((1, False), (12, False), (12, True)) if work.on_gpu else ((1, False), (1, True)):
        cells = work.voxels(rooms)

        def on_voxels(model: Any, feat: Tensor, cells: Tensor = cells) -> Tensor:
            model = getattr(model, "model", model)  # the voxels are given, as they are to the peers
            return model.head(model.backbone(SparseTensor(feat, cells)).feat)

        def on_cells(model: Any, feat: Tensor, cells: Tensor = cells, rooms: int = rooms) -> Tensor:
            return model(feat, cells, rooms)

        timed = partial(_training if train else _inference, work, len(cells))
        contenders = []
        for engine in installed_engines():
            network = partial(SparseUNet, CHANNELS, CLASSES, engine=engine)
            contenders.append(Contender(f"sparsefuse on {engine}", partial(timed, network, on_voxels)))
            if engine == "native" and not train:
                contenders.insert(0, Contender("sparsefuse, optimized", partial(timed, network, on_voxels, fast=True)))
        for name, network in work.baselines["unet"].items():
            if spconv := work.spconvs().get("spconv"):
                converted = partial(_converted, partial(network, spconv))
                contenders.append(Contender(f"{name}, converted", partial(timed, converted, on_cells)))
            for package, module in work.spconvs().items() if work.on_gpu or not train else ():
                prepare = partial(timed, partial(network, module), on_cells)
                contenders.append(Contender(f"{name} on {package}", prepare, peer=True))
                if not work.on_gpu:
                    contenders.append(Contender(f"{name} on {package}, 1 thread", prepare, peer=True, threads=1))
        yield Case(f"U-Net {'training step' if train else 'inference'}, {len(cells)} voxels", contenders)


def apcf_cases(work: Workload) -> Iterator[Case]:
    xyz = work.blocks(8)
    ends, ours = torch.arange(1, 9, device=work.device) * work.points, partial(APCFSegmenter, CHANNELS, CLASSES)

    def on_points(model: Any, feat: Tensor) -> Tensor:
        return model(Points.unchecked(xyz.flatten(0, 1), feat, ends)).logits

    for train in (False, True):
        timed = partial(_training if train else _inference, work, 8 * work.points)
        plain = partial(timed, lambda: PlainAPCF(ours()), lambda model, feat: model(xyz, feat))
        contenders = [Contender("sparsefuse", partial(timed, ours, on_points)), Contender("plain torch", plain, True)]
        if not train:
            contenders.insert(0, Contender("sparsefuse, optimized", partial(timed, ours, on_points, fast=True)))
        yield Case(f"APCF-Net {'training step' if train else 'inference'}, 8 × {work.points}", contenders)


def room_cases(work: Workload) -> Iterator[Case]:
    """From points to labels, at the sizes of the full configs. Our own U-Net is the peer."""
    coord, ends = work.rooms(12)

    def on_points(model: Any, feat: Tensor) -> Tensor:
        return model(Points.unchecked(coord, feat, ends)).logits

    timed = partial(_inference, work, len(coord), forward=on_points, fast=True)
    yield Case(
        f"SparseFuseNet inference, twelve rooms of {len(coord)} points",
        [
            Contender(network.__name__, partial(timed, partial(network, CHANNELS, CLASSES)), network is SparseUNet)
            for network in (SparseFuseNet, SparseUNet)
        ],
    )


def _converted(network: Callable[[], nn.Module]) -> nn.Module:
    return convert(network())


def _inference(
    work: Workload, rows: int, network: Callable[[], nn.Module], forward: Forward, fast: bool = False
) -> Call:
    model = network().to(work.device, work.dtype).eval()
    model = optimize(model) if fast else model
    return torch.no_grad()(partial(forward, model, work.features(rows, CHANNELS).to(work.dtype)))


def _training(work: Workload, rows: int, network: Callable[[], nn.Module], forward: Forward) -> Call:
    model, feat = network().to(work.device), work.features(rows, CHANNELS)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step() -> None:
        with torch.autocast(work.device.type, torch.float16, enabled=work.on_gpu):
            logits = forward(model, feat).flatten(0, -2)
            loss = nn.functional.cross_entropy(logits, torch.randint(CLASSES, (len(logits),), device=work.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step
