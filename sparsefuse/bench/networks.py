"""Benchmarks of whole networks. Each timed call starts from coordinates, so it includes all geometry."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

from sparsefuse.bench.layers import rooms_label, voxel_batch, with_one_thread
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
_ALLOWED_MISMATCH = 0.05  # the float64 reference picks other voxels and neighbours for a few points
_SCALING_OPTIONS: dict[str, dict[str, Any]] = {
    "PVCSegmenter": {"width": 0.375}, "APCFSegmenter": {"width": 0.375}, "PointConvSegmenter": {"width": 0.1875},
    "SparseFuseNet": {}, "SparseUNet": {"encoder": [24, 40, 72], "decoder": [24, 40], "depths": [1, 1]},
    "PVCClassifier": {"width": 0.375}, "APCFClassifier": {"width": 0.375}, "PointConvClassifier": {"width": 0.375},
}  # fmt: skip


def network_cases(work: Workload) -> Iterator[Case]:
    for group in (_pvc_cases, _unet_cases, _apcf_cases, _room_cases, _scaling_cases):
        yield from group(work)


def _pvc_cases(work: Workload) -> Iterator[Case]:
    for mode, title in _TITLES.items():
        clouds = 16 if work.on_gpu and mode == "step" else 4
        sparse = work.on_gpu or mode == "forward"  # spconv has no backward pass on a CPU
        contenders = _sparsefuse_contenders(work, mode, partial(PVCSegmenter, CHANNELS, CLASSES), _run_on_points)
        for name, network in work.baselines["pvc"].items():
            prepare = partial(trial, work, mode, partial(network, sparse=sparse), _run_on_dense_batch)
            contenders.append(Contender(name if sparse else f"{name}, dense", prepare, peer=True))
        yield Case(
            f"PVC {title}, {clouds} × {work.points}", _tuple_batches(work.blocks, clouds), contenders, _ALLOWED_MISMATCH
        )


def _unet_cases(work: Workload) -> Iterator[Case]:
    sizes: list[tuple[int, Mode]] = [(1, "forward"), (12 if work.on_gpu else 1, "step")]
    if work.on_gpu:
        sizes.append((12, "forward"))
    for rooms, mode in sizes:
        timed, build_unet = partial(trial, work, mode), partial(SparseUNet, CHANNELS, CLASSES)
        contenders = _sparsefuse_contenders(work, mode, build_unet, _run_on_voxels)
        for engine in installed_engines()[1:]:
            prepare = partial(
                timed, partial(build_unet, engine=engine), _run_on_voxels, allow_half=engine != "minkowski"
            )
            contenders.append(Contender(f"sparsefuse on {engine}", prepare))
        for (name, network), (package, module) in product(work.baselines["unet"].items(), work.spconvs().items()):
            build_baseline = partial(network, module)
            if package == "spconv":
                prepare = partial(timed, partial(_converted, build_baseline), _run_spconv_unet)
                contenders.append(Contender(f"{name}, converted", prepare))
            if work.on_gpu or mode == "forward":
                prepare = partial(timed, build_baseline, _run_spconv_unet)
                contenders += with_one_thread(work, Contender(f"{name} on {package}", prepare, peer=True))
        name = f"U-Net {_TITLES[mode]}, {rooms_label(rooms)}"
        yield Case(name, partial(voxel_batch, work, rooms, CHANNELS), contenders)


def _apcf_cases(work: Workload) -> Iterator[Case]:
    build_apcf_net = partial(APCFSegmenter, CHANNELS, CLASSES)
    for mode, title in _TITLES.items():
        plain = partial(trial, work, mode, lambda: PlainAPCF(build_apcf_net()), _run_on_dense_batch)
        contenders = [
            *_sparsefuse_contenders(work, mode, build_apcf_net, _run_on_points),
            Contender("plain torch", plain, peer=True),
        ]
        yield Case(
            f"APCF-Net {title}, 8 × {work.points}", _tuple_batches(work.blocks, 8), contenders, _ALLOWED_MISMATCH
        )


def _room_cases(work: Workload) -> Iterator[Case]:
    """Times inference from points to labels, at the sizes of the full configs. `SparseUNet` is the baseline."""
    contenders = [
        Contender(
            kind.__name__, partial(trial, work, "optimized", partial(kind, CHANNELS, CLASSES), _run_on_points), peer
        )
        for kind, peer in ((SparseFuseNet, False), (SparseUNet, True))
    ]
    yield Case("SparseFuseNet inference, 12 rooms", _tuple_batches(work.whole_rooms, 12), contenders)


def _scaling_cases(work: Workload) -> Iterator[Case]:
    """Times every model on one cloud and on one with ten times the points, at widths that no kernel was tuned for."""
    for (name, options), mode in product(_SCALING_OPTIONS.items(), _TITLES):
        spec = {"type": name, "in_channels": CHANNELS, "num_classes": CLASSES, **options}
        for size in (work.points * 5 // 4, work.points * 25 // 2):
            contenders = _sparsefuse_contenders(work, mode, partial(build, spec), _run_on_points)[:1]
            yield Case(
                f"Scaling {name} {_TITLES[mode]}, {size:,} points",
                _tuple_batches(work.cloud, size),
                contenders,
                _ALLOWED_MISMATCH,
            )


def _sparsefuse_contenders(
    work: Workload, mode: Mode, network: Callable[[], nn.Module], forward: Forward
) -> list[Contender]:
    """Returns the network as a contender. For inference, its optimized forms come first."""
    eager = Contender("sparsefuse", partial(trial, work, mode, network, forward))
    if mode != "forward":
        return [eager]
    optimized = partial(trial, work, "optimized", network, forward)
    contenders = [Contender("sparsefuse, optimized", optimized)]
    if work.has_bfloat16:
        contenders.append(Contender("sparsefuse, optimized, bfloat16", partial(optimized, bfloat16=True)))
    return [*contenders, eager]


def _tuple_batches(make: Callable[[int, int], Points], size: int) -> Callable[[int], tuple]:
    def batch(number: int) -> tuple:
        points = make(size, number)
        return points.feat, points.coord, points.offset

    return batch


def _run_on_points(model: Any, feat: Tensor, coord: Tensor, offset: Tensor) -> Tensor:
    prediction = model(Points.unchecked(coord, feat, offset))
    return prediction.heads if model.training else prediction.logits


def _run_on_dense_batch(model: Any, feat: Tensor, coord: Tensor, offset: Tensor) -> Tensor:
    return model(coord.view(len(offset), -1, 3), feat)


def _run_on_voxels(model: Any, feat: Tensor, coords: Tensor, *_: Any) -> Tensor:
    model = getattr(model, "model", model)  # unwraps `Optimized` to skip voxelization, as the baselines do
    return model.head(model.backbone(SparseTensor(feat, coords)).feat)


def _run_spconv_unet(model: Any, feat: Tensor, coords: Tensor, batch_size: int, _: Any) -> Tensor:
    return model(feat, coords, batch_size)


def _converted(network: Callable[[], nn.Module]) -> nn.Module:
    return convert(network())
