"""The inputs and the baselines of a benchmark run. Each input comes in endless variants, picked by a number."""

import runpy
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefuse import io
from sparsefuse.data import S3DIS, Blocks, GeneratedRooms, Room
from sparsefuse.data.statistics import point_spacing
from sparsefuse.errors import InputError
from sparsefuse.ops.dispatch import cdiv, has_fast_bfloat16
from sparsefuse.structures import Points
from sparsefuse.validation import PositiveInt, validated

CHANNELS, CLASSES = 6, 13
_PATCH, _SPACING = 58_000, 0.045  # a scan is cut and scaled into patches like the rooms that the sizes were chosen for


class Workload:
    @validated
    def __init__(
        self,
        data: str | None,
        baselines: str | None,
        against: str | None,
        to_label: Sequence[str] | None,
        device: str | None,
        points: PositiveInt,
        scratch: Path,
    ) -> None:
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if device not in ("cpu", "cuda" if torch.cuda.is_available() else "cpu"):
            raise InputError(f"there is no device '{device}' here")
        self.device, self.on_gpu, self.points, self.scratch = torch.device(device), device == "cuda", points, scratch
        self.dtype = torch.float16 if self.on_gpu else torch.float32
        self.has_bfloat16 = not self.on_gpu and has_fast_bfloat16()  # which is then timed beside float32
        self.against = Path(against).resolve() if against else None
        if self.against and not (self.against / "sparsefuse" / "__init__.py").is_file():
            raise InputError(f"--against: '{against}' is not a checkout of sparsefuse")
        self.to_label = [Path(file).resolve() for file in to_label or ()]
        if missing := [file for file in self.to_label if not file.is_file()]:
            raise InputError(f"--predict: '{missing[0]}' is not a file")
        self.baselines = {kind: _load(Path(baselines), kind) if baselines else {} for kind in ("pvc", "unet")}
        if baselines and not any(self.baselines.values()):
            raise InputError(f"'{baselines}' holds no file named *pvc*.py or *unet*.py that defines Network")
        if data and not any(Path(data).glob("**/[Aa]rea_[0-9]*")):
            self.rooms, self.source = _patches(Path(data)), f"patches of {Path(data).name}"
        else:
            dataset = S3DIS(data) if data else GeneratedRooms(13, 3, density=800)
            self.source = "S3DIS rooms" if data else "generated rooms, which flatter sparse kernels (see --data)"
            rooms = [*dataset.rooms("train"), *dataset.rooms("val")]
            self.rooms = sorted(rooms, key=lambda room: ("office" not in room.name, room.name.split("_", 2)[-1]))

    def blocks(self, count: int, number: int) -> Points:
        """The first padded 2 m block of each of `count` rooms, each of `self.points` points in random order."""
        blocks, rng = Blocks(points=self.points), np.random.default_rng(number)
        rooms = self._some(len(self.rooms), number * count)
        firsts = ((room, next(blocks.sliding_windows(room, 0, number))) for room in rooms)
        full = [(room, window) for room, window in firsts if len(window.rows) == self.points]
        if not full:
            raise InputError(f"no room's first block has {self.points} points: lower --points")
        return self._batch([rng.permutation(blocks.sample(*full[n % len(full)]).coord) for n in range(count)])

    def whole_rooms(self, count: int, number: int) -> Points:
        return self._batch([room.coord for room in self._some(count, number)])

    def cloud(self, size: int, number: int) -> Points:
        """One cloud of that size at the rooms' own density: a square from a floor plan of them."""
        plan = self.floor_plan(2 * size, number)
        reach = abs(plan[:, :2] - np.median(plan[:, :2], axis=0)).max(1)
        return self._batch([plan[np.sort(np.argpartition(reach, size)[:size])]])

    def floor_plan(self, least: int, number: int) -> np.ndarray:
        """Rooms side by side until they hold `least` points, float32 [N, 3]."""
        rooms = self._some(cdiv(least, min(map(len, self.rooms))), number)
        rooms = rooms[: 1 + np.searchsorted(np.cumsum([len(room) for room in rooms]), least)]
        across, pitch = int(len(rooms) ** 0.5 + 0.99), self._pitch
        return np.concatenate(
            [room.coord + np.array([*divmod(n, across), 0], "f4") * pitch for n, room in enumerate(rooms)]
        )

    def voxels(self, count: int, number: int, size: float = 0.05) -> Tensor:
        """The occupied cells of `count` rooms, int32 [V, 4]."""
        cells = [np.unique((room.coord / size).astype(np.int32), axis=0) for room in self._some(count, number)]
        return torch.from_numpy(np.concatenate([np.insert(c, 0, b, axis=1) for b, c in enumerate(cells)])).to(
            self.device
        )

    def features(self, rows: int, channels: int) -> Tensor:
        return torch.randn(rows, channels, device=self.device)

    def spconvs(self) -> dict[str, ModuleType]:
        """The installed packages with spconv's interface that run on this device."""
        names = ["spconv", "spconv_triton"] if self.on_gpu else ["spconv"]
        return {name: import_module(f"{name}.pytorch") for name in names if find_spec(name)}

    @cached_property
    def _pitch(self) -> np.ndarray:
        return np.percentile([room.extent for room in self.rooms], 80, axis=0).astype(np.float32)

    def _some(self, count: int, first: int) -> list[Room]:
        return [self.rooms[(first + n) % len(self.rooms)] for n in range(count)]

    def _batch(self, clouds: list[np.ndarray]) -> Points:
        """Scans are rounded to millimetres. A tenth of one breaks the ties that an oracle would settle otherwise."""
        coord = np.concatenate(clouds)
        coord += np.random.default_rng(0).uniform(-1e-4, 1e-4, coord.shape)
        return Points(coord, torch.randn(len(coord), CHANNELS), np.cumsum([len(c) for c in clouds])).to(self.device)


def _patches(path: Path) -> list[Room]:
    files, rng, rooms = [file for file, _ in io.find([path])][:16], np.random.default_rng(0), []
    for file in files:
        xyz = io.read(file).xyz
        if len(xyz := xyz[np.isfinite(xyz).all(1)]) < 1000:
            raise InputError(f"'{file}' has {len(xyz)} points, too few to time")
        for centre in xyz[rng.integers(len(xyz), size=16 // len(files)), :2]:
            size = min(_PATCH, len(xyz) - 1)
            patch = xyz[np.argpartition(abs(xyz[:, :2] - centre).max(1), size)[:size]]
            rooms.append(Room.from_arrays(file.name, patch * (_SPACING / point_spacing(patch)), None, 0))
    return rooms


def _load(folder: Path, kind: str) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"--baselines: '{folder}' is not a folder")
    modules = {file.stem: runpy.run_path(str(file)) for file in sorted(folder.glob(f"*{kind}*.py"))}
    return {name: module["Network"] for name, module in modules.items() if "Network" in module}
