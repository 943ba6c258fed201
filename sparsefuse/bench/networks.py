"""Whole networks. Every timed call starts from coordinates, so it pays for all of its geometry."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

from sparsefuse.bench.layers import voxel_batch, with_one_thread
from sparsefuse.bench.plain import PlainAPCF
from sparsefuse.bench.timing import Case, Contender
from sparsefuse.bench.trials import Forward, Mode, trial
from sparsefuse.bench.workload import CHANNELS, CLASSES, Workload
from sparsefuse.engines import installed_engines
from sparsefuse.integrations.conversion import convert
from sparsefuse.models import APCFSegmenter, PVCSegmenter, SparseFuseNet, SparseUNet
from sparsefuse.registry import build
from sparsefuse.structures import Points, SparseTensor

_TITLES: dict[Mode, str] = {"forward": "inference", "step": "training step"}
_TIES = 0.05  # float64 picks other cells and neighbours for a few points
_SCALED: dict[str, dict[str, Any]] = {
    "PVCSegmenter": {"width": 0.375}, "APCFSegmenter": {"width": 0.375}, "PointConvSegmenter": {"width": 0.1875},
    "SparseFuseNet": {}, "SparseUNet": {"encoder": [24, 40, 72], "decoder": [24, 40], "depths": [1, 1]},
    "PVCClassifier": {"width": 0.375}, "APCFClassifier": {"width": 0.375}, "PointConvClassifier": {"width": 0.375},
}  # fmt: skip


def network_cases(work: Workload) -> Iterator[Case]:
    for group in (_pvc, _unet, _apcf, _rooms, _scaling):
        yield from group(work)


def _pvc(work: Workload) -> Iterator[Case]:
    for mode, title in _TITLES.items():
        clouds, sparse = 16 if work.on_gpu and mode == "step" else 4, work.on_gpu or mode == "forward"
        contenders = _ours(work, mode, partial(PVCSegmenter, CHANNELS, CLASSES), _on_points)
        for name, network in work.baselines["pvc"].items():  # spconv has no backward pass on a CPU
            prepare = partial(trial, work, mode, partial(network, sparse=sparse), _on_blocks)
            contenders.append(Contender(name if sparse else f"{name}, dense", prepare, peer=True))
        yield Case(f"PVC {title}, {clouds} × {work.points}", _unpacked(work.blocks, clouds), contenders, _TIES)


def _unet(work: Workload) -> Iterator[Case]:
    sizes: list[tuple[int, Mode]] = [(1, "forward"), (12 if work.on_gpu else 1, "step")]
    for rooms, mode in [*sizes, (12, sizes[0][1])] if work.on_gpu else sizes:
        timed, ours = partial(trial, work, mode), partial(SparseUNet, CHANNELS, CLASSES)
        contenders = _ours(work, mode, ours, _on_voxels)
        for engine in installed_engines()[1:]:
            prepare = partial(timed, partial(ours, engine=engine), _on_voxels, halves=engine != "minkowski")
            contenders.append(Contender(f"sparsefuse on {engine}", prepare))
        for (name, network), (package, module) in product(work.baselines["unet"].items(), work.spconvs().items()):
            theirs = partial(network, module)
            if package == "spconv":
                contenders.append(
                    Contender(f"{name}, converted", partial(timed, partial(_converted, theirs), _on_cells))
                )
            if work.on_gpu or mode == "forward":
                contenders += with_one_thread(
                    work, Contender(f"{name} on {package}", partial(timed, theirs, _on_cells), True)
                )
        name = f"U-Net {_TITLES[mode]}, {rooms} room{'s' * (rooms > 1)}"
        yield Case(name, partial(voxel_batch, work, rooms, CHANNELS), contenders)


def _apcf(work: Workload) -> Iterator[Case]:
    ours = partial(APCFSegmenter, CHANNELS, CLASSES)
    for mode, title in _TITLES.items():
        plain = partial(trial, work, mode, lambda: PlainAPCF(ours()), _on_blocks)
        contenders = [*_ours(work, mode, ours, _on_points), Contender("plain torch", plain, peer=True)]
        yield Case(f"APCF-Net {title}, 8 × {work.points}", _unpacked(work.blocks, 8), contenders, _TIES)


def _rooms(work: Workload) -> Iterator[Case]:
    """From points to labels, at the sizes of the full configs. Our own U-Net is the peer."""
    contenders = [
        Contender(kind.__name__, partial(trial, work, "optimized", partial(kind, CHANNELS, CLASSES), _on_points), peer)
        for kind, peer in ((SparseFuseNet, False), (SparseUNet, True))
    ]
    yield Case("SparseFuseNet inference, 12 rooms", _unpacked(work.whole_rooms, 12), contenders)


def _scaling(work: Workload) -> Iterator[Case]:
    """Every model on one cloud, and on one of ten times the points, at widths that nothing was tuned for."""
    for (name, options), mode in product(_SCALED.items(), _TITLES):
        spec = {"type": name, "in_channels": CHANNELS, "num_classes": CLASSES, **options}
        for size in (work.points * 5 // 4, work.points * 25 // 2):
            contenders = _ours(work, mode, partial(build, spec), _on_points)[:1]
            yield Case(
                f"Scaling {name} {_TITLES[mode]}, {size:,} points", _unpacked(work.cloud, size), contenders, _TIES
            )


def _ours(work: Workload, mode: Mode, network: Callable[[], nn.Module], forward: Forward) -> list[Contender]:
    plain = Contender("sparsefuse", partial(trial, work, mode, network, forward))
    fast = Contender("sparsefuse, optimized", partial(trial, work, "optimized", network, forward))
    halves = Contender(f"{fast.name}, bfloat16", partial(trial, work, "optimized", network, forward, bfloat16=True))
    return [fast, *[halves] * work.has_bfloat16, plain] if mode == "forward" else [plain]


def _unpacked(make: Callable[[int, int], Points], size: int) -> Callable[[int], tuple]:
    def batch(number: int) -> tuple:
        points = make(size, number)
        return points.feat, points.coord, points.offset

    return batch


def _on_points(model: Any, feat: Tensor, coord: Tensor, offset: Tensor) -> Tensor:
    prediction = model(Points.unchecked(coord, feat, offset))
    return prediction.heads if model.training else prediction.logits


def _on_blocks(model: Any, feat: Tensor, coord: Tensor, offset: Tensor) -> Tensor:
    return model(coord.view(len(offset), -1, 3), feat)


def _on_voxels(model: Any, feat: Tensor, cells: Tensor, *_: Any) -> Tensor:
    model = getattr(model, "model", model)  # the voxels are given, as they are to the peers
    return model.head(model.backbone(SparseTensor(feat, cells)).feat)


def _on_cells(model: Any, feat: Tensor, cells: Tensor, clouds: int, _: Any) -> Tensor:
    return model(feat, cells, clouds)


def _converted(network: Callable[[], nn.Module]) -> nn.Module:
    return convert(network())
