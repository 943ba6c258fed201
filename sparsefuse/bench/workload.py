"""The inputs and the baselines of a benchmark run."""

import runpy
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefuse.data import S3DIS, Blocks, GeneratedRooms
from sparsefuse.errors import InputError, require_positive


class Workload:
    def __init__(self, data: str | None, baselines: str | None, device: str | None, points: int) -> None:
        require_positive(points=points)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if device not in ("cpu", "cuda" if torch.cuda.is_available() else "cpu"):
            raise InputError(f"there is no device '{device}' here")
        self.device, self.on_gpu, self.points = torch.device(device), device == "cuda", points
        self.dtype = torch.float16 if self.on_gpu else torch.float32
        dataset = S3DIS(data) if data else GeneratedRooms(13, 3, density=800)
        self.source = "S3DIS rooms" if data else "generated rooms, which flatter sparse kernels (see --data)"
        rooms = [*dataset.rooms("train"), *dataset.rooms("val")]
        self._rooms = sorted(rooms, key=lambda room: ("office" not in room.name, room.name.split("_", 2)[-1]))
        self.baselines = {kind: _load(Path(baselines), kind) if baselines else {} for kind in ("pvc", "unet")}
        if baselines and not any(self.baselines.values()):
            raise InputError(f"'{baselines}' holds no file named *pvc*.py or *unet*.py that defines Network")

    def blocks(self, count: int) -> Tensor:
        """The first padded block of each of `count` rooms, float32 [count, points, 3]."""
        blocks, rng = Blocks(points=self.points), np.random.default_rng(0)
        firsts = (next(blocks.cover(room, 0))[0] for room in self._rooms)
        full = [block for block in firsts if len(block.rows) == self.points][:count]
        if not full:
            raise InputError(f"no room's first block has {self.points} points: lower --points")
        coords = [rng.permutation(blocks.sample(block).coord) for block in islice(cycle(full), count)]
        return torch.from_numpy(np.stack(coords)).to(self.device)

    def voxels(self, count: int, size: float = 0.05) -> Tensor:
        """The occupied cells of `count` rooms, int32 [V, 4]."""
        rooms = islice(cycle(self._rooms), count)
        cells = [np.unique((room.points["coord"] / size).astype(np.int32), axis=0) for room in rooms]
        return torch.from_numpy(np.concatenate([np.insert(c, 0, b, axis=1) for b, c in enumerate(cells)])).to(
            self.device
        )

    def rooms(self, count: int) -> tuple[Tensor, Tensor]:
        """The points of `count` rooms, float32 [N, 3], and the rooms' cumulative ends."""
        coords = [room.points["coord"] for room in islice(cycle(self._rooms), count)]
        ends = torch.tensor([len(coord) for coord in coords]).cumsum(0)
        return torch.from_numpy(np.concatenate(coords)).to(self.device), ends.to(self.device)

    def features(self, rows: int, channels: int) -> Tensor:
        return torch.randn(rows, channels, device=self.device)

    def spconvs(self) -> dict[str, ModuleType]:
        """The installed packages with spconv's interface that run on this device."""
        names = ["spconv", "spconv_triton"] if self.on_gpu else ["spconv"]
        return {name: import_module(f"{name}.pytorch") for name in names if find_spec(name)}


def _load(folder: Path, kind: str) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"--baselines: '{folder}' is not a folder")
    modules = {file.stem: runpy.run_path(str(file)) for file in sorted(folder.glob(f"*{kind}*.py"))}
    return {name: module["Network"] for name, module in modules.items() if "Network" in module}
