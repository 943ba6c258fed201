"""Writes docs/api.md from the signatures and docstrings of the names that users need."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

# Each section's title, its module, and its names. Methods follow their class after a colon.
SECTIONS = [
    ("Labelling scans", "", "Labeller:__call__ predict load optimize InputError"),
    ("Scan files", "io", "Scan:values,get,with_fields,take read read_chunks write"),
    ("Configs and parts", "", "load_config train build register convert port_weights"),
    ("Export", "export.files", "export"),
    ("Tensors", "", "Points SparseTensor:with_feat,from_points,to_points,from_dense,to_dense"),
    ("Other tensors", "structures", "PointTensor:from_points Geometry Segments"),
    (
        "Models",
        "models",
        "SparseFuseNet SparseUNet PVCSegmenter PVCClassifier APCFSegmenter APCFClassifier PointConvSegmenter "
        "PointConvClassifier UNetBackbone PVCBackbone PointConvBackbone Prediction:single,average Capabilities",
    ),
    (
        "Layers",
        "nn",
        "SubmanifoldConv3d SparseConv3d SparseConvTranspose3d SparseMaxPool3d SparseAvgPool3d GlobalMaxPool "
        "GlobalAvgPool LinearBlock SparseConvBlock ResidualBlock SparseEncoder PVCLayer AttentiveAggregation FSM "
        "ChannelAttention APCF SparseLadder PointLadder PyramidSegmentationHead PyramidClassificationHead PointConv "
        "PointDeconv",
    ),
    (
        "Functions on tensors",
        "ops",
        "voxelize scatter scatter_softmax gather segment_mean segment_max farthest_points NeighborSearch:query,density "
        "interpolate weighted_aggregate",
    ),
    (
        "Data sets",
        "data",
        "LabelledScans S3DIS ScanNet ModelNet40 ModelNet10 ShapeNetPart GeneratedRooms Blocks Shapes",
    ),
    (
        "Features",
        "data.features",
        "color normal position elevation ground_height lower_envelope storey_height height room_bounds local_shape "
        "local_plane",
    ),
    (
        "Augmentations",
        "data.augment",
        "RandomTurnAndFlip RandomRotate RandomScale RandomShift RandomJitter ElasticDistortion RandomDropout "
        "RandomCrop SphereCrop ColorJitter ColorAutoContrast ColorDropout Mix3D",
    ),
    (
        "Augmentations for real scans",
        "data.scene_augment",
        "JoinRooms StackRooms RandomWindow RandomTerrain RandomThinning RandomStrayPoints",
    ),
    (
        "Augmentations for airborne surveys",
        "data.airborne_augment",
        "IgnoreNearGround TransplantVegetation RandomOcclusion FirstReturns RandomRelief RandomSensorNoise",
    ),
    ("Generated objects", "data.generated_objects", "RandomBuildings RandomShrubs RandomWires"),
    ("Losses", "training.losses", "CrossEntropy"),
    ("Optimizers and schedules", "training.optimizers", "Muon StepDecay WarmupCosine"),
    (
        "The contract of a data set",
        "data",
        "RoomDataset:rooms,coverage,export ShapeDataset:shapes,coverage LabelledData:select_inputs Room:from_arrays "
        "make_cloud make_shape RoomSource cached_rooms cached_shapes",
    ),
    (
        "The contract of a feature and of an augmentation",
        "data",
        "feature Cloud:take,keep,extend,transform Symmetry PairAugmentation",
    ),
    ("The contract of a loss", "training.losses", "Loss"),
    ("The contract of an engine", "engines", "Engine:convolve,dtypes,runs_on"),
    ("What an engine is given", "structures", "Link:down,up,cached"),
]


def reference() -> str:
    parts = ["# API reference", "Made from the docstrings by `tools/api_reference.py`."]
    for title, path, entries in SECTIONS:
        module = import_module(f"sparsefuse.{path}".rstrip("."))
        parts += [f"## {title}", f"In `{module.__name__}`."]
        for entry in entries.split():
            name, _, methods = entry.partition(":")
            parts += _entry(name, getattr(module, name), methods.split(",") if methods else [])
    return "\n\n".join(parts) + "\n"


def _entry(name: str, member: Any, methods: list[str]) -> Iterator[str]:
    yield f"### {name}"
    if signature := _signature(member):
        yield f"`{name}{signature}`"
    if doc := _doc(member):
        yield doc
    if inspect.isclass(member) and "forward" in vars(member):
        methods = ["forward", *methods]
    lines = []
    for method_name in methods:
        method = getattr(member, method_name)
        line = f"- `{method_name}{_signature(method)}`"
        lines.append(f"{line}: {' '.join(doc.split())}" if (doc := _doc(method)) else line)
    if lines:
        yield "\n".join(lines)


def _doc(member: Any) -> str:
    """Without the docstring that a named tuple or a dataclass makes up from its fields."""
    doc = inspect.cleandoc(member.__doc__ or "")
    return "" if doc.startswith(f"{member.__name__}(") else doc


def _signature(member: Any) -> str:
    """Without annotations, whose text differs between versions of Python. A base class to inherit from has none."""
    if inspect.isabstract(member) or member.__name__ in ("InputError", "LabelledData", "Loss", "Room", "Symmetry"):
        return ""
    parameters = inspect.signature(member).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    text = str(inspect.Signature(plain))
    return re.sub(r"=[A-Z]\w*\(.*\)(?=, width|\)$)|=<function .*? at 0x\w+>|=<factory>", "=...", text)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
