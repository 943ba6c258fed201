"""A checkpoint, ready to label scans."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from sparsefuse.config import EvaluationSettings
from sparsefuse.data import Blocks, Shape
from sparsefuse.data.scan_inputs import ScanInputs, scan_inputs
from sparsefuse.engines import engines_of
from sparsefuse.errors import InputError, require_positive, unknown
from sparsefuse.inference.optimize import Optimized, optimize
from sparsefuse.inference.precision import LEAST_WINDOWS, PROBES, labels_agree
from sparsefuse.inference.rooms import room_probabilities
from sparsefuse.inference.shapes import shape_probabilities
from sparsefuse.inference.tiles import BudgetError, TiledScan
from sparsefuse.inference.units import UnitCheck
from sparsefuse.inference.voter import Voter
from sparsefuse.io import Scan
from sparsefuse.io.objects import as_scan
from sparsefuse.models.checkpoint import read_checkpoint
from sparsefuse.ops.dispatch import has_fast_bfloat16
from sparsefuse.registry import build, lookup

_RESULT = np.dtype([("number", "<i2"), ("confidence", "<f4")])
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Labels(NamedTuple):
    prediction: np.ndarray  # integer [N], in the label values of the training data; [1] from a classifier
    confidence: np.ndarray  # float32 [N]: the predicted class's probability


class Labeller:
    """Labels scans with a checkpoint's model. `memory`, in GB, bounds the points held at once and changes no label.

    `votes` and `overlap` replace the checkpoint's own. `unit` serves scans that state none. `dtype` is what the
    network computes in. `auto` is float16 on a GPU; on a CPU it is float32, or bfloat16 for a large scan if the
    processor is faster in it and 99.9% of the labels in some of the scan's windows agree.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        device: str | torch.device | None = None,
        votes: int | None = None,
        overlap: float | None = None,
        unit: str | None = None,
        memory: float = 2.0,
        engine: str | None = None,
        dtype: str = "auto",
    ) -> None:
        require_positive(memory=memory)
        if dtype not in _DTYPES:
            raise unknown("dtype", dtype, _DTYPES)
        self.checkpoint = stored = read_checkpoint(checkpoint)
        self.classes, self.unit, self.memory, self.dtype = stored.classes, unit, memory, dtype
        model, device = stored.restore(**({"engine": engine} if engine else {})), _device(device)
        self.per_cloud: bool = getattr(model, "per_cloud", False)
        changes = {key: value for key, value in (("votes", votes), ("overlap", overlap)) if value is not None}
        settings = EvaluationSettings(**{**stored.config["evaluation"], "noise": 0.0, **changes})
        self.preprocess = build(stored.config["preprocess"], kind="preprocessing")
        augment = [build(step, kind="augmentation") for step in stored.config["augment"]]
        self.voter = Voter(optimize(model.to(device), _DTYPES[dtype]), self.preprocess, settings, augment, device)
        values = [*stored.label_values, stored.ignore_value]
        self._values = np.array(values, np.result_type(*map(np.min_scalar_type, values)))
        # What a point costs: its record twice over, its votes, and the index arithmetic of the block that it is in.
        self.tile_points = max(1, int(memory * 1e9 / (200 + 8 * len(self.preprocess.fields) + 12 * len(self.classes))))

    def __call__(self, scan: Any, rgb: Any = None, **fields: Any) -> Labels:
        """`scan` is a path, a `Scan`, an Open3D cloud or an array [N, 3 or more]; `rgb` and `fields` add to it."""
        source = f"'{scan}'" if isinstance(scan, str | Path) else "the scan"
        scan = as_scan(scan, rgb, fields)
        with self.label([scan], source) as result:
            return self.labels(result(slice(None)))

    def labels(self, result: np.ndarray) -> Labels:
        return Labels(self._values[result["number"]], np.array(result["confidence"]))

    @contextmanager
    def label(
        self,
        chunks: Iterable[Scan],
        source: str,
        scratch: Path | None = None,
        advance: Callable[[float], object] = lambda share: None,
    ) -> Iterator[Callable[[slice], np.ndarray]]:
        """Gives a function from a run of rows to their class `number`, -1 without coordinates, and `confidence`."""
        rows, trained, needs = 0, self.checkpoint.spacing, self.preprocess.needs
        check: UnitCheck | None = None

        def inputs() -> Iterator[ScanInputs]:
            nonlocal rows, check
            for scan in filter(len, chunks):
                own = scan_inputs(scan, source, needs, self.preprocess.fields, self.unit)
                if trained and len(own.rows) and not (check or self.unit or scan.unit):
                    check = UnitCheck(source, trained, own.coord)
                yield own._replace(rows=own.rows + rows)
                rows += len(scan)

        with tempfile.TemporaryDirectory(prefix=".sparsefuse-", dir=scratch) as folder:
            if isinstance(self.preprocess, Blocks):
                tiled = TiledScan(source, inputs(), self.preprocess, Path(folder))
                _require_points(tiled.size, rows, source)
                if check:
                    check.finish(tiled.size, tiled.extent)
                parts = self._tile_results(tiled, advance)
            else:
                parts = iter([self._shape_result(list(inputs()), rows, source)])
            results, size = Path(folder, "results"), 1 if self.per_cloud else rows
            with results.open("wb") as file:
                for start in range(0, size, 1 << 20):
                    file.write(np.array((-1, 0), _RESULT).tobytes() * min(1 << 20, size - start))
            for places, probabilities in parts:
                confidence, number = (values.numpy() for values in probabilities.max(1))
                mapped = np.memmap(results, _RESULT, "r+")  # mapped anew each time, so that its pages do not pile up
                mapped["number"][places], mapped["confidence"][places] = number, confidence
                del mapped
            yield lambda run: np.array(np.memmap(results, _RESULT, "r")[run])

    def _tile_results(self, tiled: TiledScan, advance: Callable[[float], object]) -> Iterator[tuple[Any, torch.Tensor]]:
        try:
            voter = self._voter_for(tiled)
            for room, own, region in tiled.tiles(self.tile_points):
                share = own.sum() / tiled.size
                probabilities = room_probabilities(voter, room, region, lambda done: advance(done * share))  # noqa: B023
                yield room.points["row"][own], probabilities if own.all() else probabilities[own]
                del room, probabilities
        except BudgetError as error:
            needed = 1.05 * self.memory * error.args[0]
            raise InputError(
                f"the densest of the model's windows on {tiled.name} needs --memory {needed:.2g}"
            ) from None

    def _voter_for(self, tiled: TiledScan) -> Voter:
        is_large = tiled.size >= LEAST_WINDOWS * self.preprocess.points
        if self.dtype == "auto" and is_large and (fast := self._in_bfloat16):
            return fast if labels_agree(self.voter, fast, tiled.probes(PROBES, self.tile_points)) else self.voter
        return self.voter

    @cached_property
    def _in_bfloat16(self) -> Voter | None:
        """Only where that is faster."""
        model = cast(Optimized, self.voter.model)
        has_it = all(torch.bfloat16 in engine.dtypes(torch.device("cpu")) for engine in engines_of(model))
        if not (torch.device(self.voter.device).type == "cpu" and has_it and has_fast_bfloat16()):
            return None
        return replace(self.voter, model=optimize(model.model, torch.bfloat16))

    def _shape_result(self, chunks: list[ScanInputs], rows: int, source: str) -> tuple[Any, torch.Tensor]:
        _require_points(sum(len(chunk.rows) for chunk in chunks), rows, source)
        coord = np.concatenate([chunk.coord for chunk in chunks])
        normal = None if chunks[0].normal is None else np.concatenate([chunk.normal for chunk in chunks])  # type: ignore[misc]
        probabilities = shape_probabilities(
            self.voter, {0: Shape.of(source.strip("'"), 0, coord, normal)}, not self.per_cloud
        )
        if self.per_cloud:
            return [0], probabilities
        parts: Mapping[str, range] = (
            getattr(lookup(self.checkpoint.config["data"]["type"], "dataset"), "parts", None) or {}
        )
        if parts:  # the category is not given, so it is the one whose parts are likeliest
            best = max(parts.values(), key=lambda own: float(probabilities[:, own.start : own.stop].sum()))
            probabilities[:, : best.start] = probabilities[:, best.stop :] = 0
        return np.concatenate([chunk.rows for chunk in chunks]), probabilities


def predict(
    checkpoint: str | Path, scan: Any, rgb: Any = None, fields: Mapping[str, Any] | None = None, **options: Any
) -> Labels:
    """Labels one scan. `options` are `Labeller`'s, which loads the checkpoint once for many scans."""
    return Labeller(checkpoint, **options)(scan, rgb, **(fields or {}))


def _require_points(usable: int, rows: int, source: str) -> None:
    if not usable:
        raise InputError(f"{source} has no points{' with finite coordinates' * bool(rows)} to label")


def _device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError):
        raise InputError(f"there is no device '{name}' here") from None
    return device
