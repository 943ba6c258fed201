"""A checkpoint, ready to label scans."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsefuse.data import Cloud
from sparsefuse.data.coordinates import Frame, frame_of, parse_unit
from sparsefuse.data.from_scan import scan_to_cloud
from sparsefuse.errors import InputError, unknown
from sparsefuse.inference.sliding_window import Progress, no_progress
from sparsefuse.inference.tasks import ScanToLabel, build_task
from sparsefuse.inference.units import UnitCheck
from sparsefuse.io import Scan
from sparsefuse.io.asprs import NOISE, is_flagged
from sparsefuse.io.objects import as_scan
from sparsefuse.io.scan import MAX_POINTS
from sparsefuse.io.scratch import scratch_folder
from sparsefuse.models.checkpoint import read_checkpoint
from sparsefuse.validation import PositiveFloat, validated

_RESULT = np.dtype([("class_number", "<i2"), ("confidence", "<f4")])
NO_LABEL = np.array((-1, 0), _RESULT)
_log = logging.getLogger(__name__)
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


type Results = Callable[[slice | np.ndarray], np.ndarray]  # some rows' `class_number`, or -1, and `confidence`


class _NoPointsError(Exception):
    """No row is a point that the network can be given."""


class Piece(NamedTuple):
    """A chunk of a scan, ready for the network."""

    scan: Scan
    cloud: Cloud  # its usable points, with `index` as their rows in the chunk
    num_rows: int


class Labels(NamedTuple):
    prediction: np.ndarray  # integer [N], in the label values of the training data; [1] from a classifier
    confidence: np.ndarray  # float32 [N]: the predicted class's probability


class Labeller:
    """A predictor: it labels scans with a checkpoint's model.

    `memory`, in GB, bounds the points held at once. It changes no label, unless the scan is so dense that it must be
    thinned to fit. `votes` and `overlap` replace the checkpoint's own. `unit`, such as `ft` or `m,ft`, serves scans
    that state none.

    `dtype` is what the network computes in. `auto` is float16 on a GPU; on a CPU it is float32, or bfloat16 for a
    large scan if the processor is faster in it and 99.9% of the labels in some of the scan's windows agree.
    """

    @validated
    def __init__(
        self,
        checkpoint: str | Path,
        device: str | torch.device | None = None,
        votes: int | None = None,
        overlap: float | None = None,
        unit: str | None = None,
        memory: PositiveFloat = 2.0,
        engine: str | None = None,
        dtype: str = "auto",
    ) -> None:
        if dtype not in _DTYPES:
            raise unknown("dtype", dtype, _DTYPES)
        parse_unit(unit)
        self.checkpoint = stored = read_checkpoint(checkpoint)
        self.classes, self.unit, self.memory, self.dtype = stored.classes, unit, memory, dtype
        self.noise_codes = NOISE - stored.known_values  # points of these classes are not input
        model, device = stored.restore(**({"engine": engine} if engine else {})), _device(device)
        changes = {key: value for key, value in (("votes", votes), ("overlap", overlap)) if value is not None}
        evaluation = {**stored.config["evaluation"], "noise": 0.0, **changes}
        self.task = build_task({**stored.config, "evaluation": evaluation}, stored.classes, model)
        predictor = self.task.predictor(model.to(device), device, _DTYPES[dtype])
        self.predictor = replace(predictor, may_use_bfloat16=dtype == "auto")
        values = [*stored.label_values, stored.ignore_value]  # so that the class number -1 picks the last
        self._label_values = np.array(values, np.result_type(*map(np.min_scalar_type, values)))

    def __call__(self, scan: Any, rgb: Any = None, **fields: Any) -> Labels:
        """`scan` is a path, a `Scan`, an Open3D cloud or an array [N, 3 or more]; `rgb` and `fields` add to it."""
        source = f"'{scan}'" if isinstance(scan, str | Path) else "the scan"
        with self.label_chunks([as_scan(scan, rgb, fields)], source) as read_results:
            return self.to_labels(read_results(slice(None)))

    def to_labels(self, results: np.ndarray) -> Labels:
        return Labels(self._label_values[results["class_number"]], np.array(results["confidence"]))

    def label_chunks(
        self, chunks: Iterable[Scan], source: str, scratch: Path | None = None, advance: Progress = no_progress
    ) -> AbstractContextManager[Results]:
        """Gives a function from a run of rows to their `class_number`, which is -1 for none, and `confidence`."""

        def some_points() -> Iterator[Piece]:
            num_rows = num_usable = 0
            for piece in self.pieces(chunks, source):
                num_rows, num_usable = num_rows + piece.num_rows, num_usable + len(piece.cloud)
                yield piece
            if not num_usable:
                usable = "that have coordinates and are neither withheld nor noise" if num_rows else "to label"
                raise InputError(f"{source} has no points {usable}")

        return self.label_pieces(some_points(), source, scratch, advance)

    def pieces(
        self, chunks: Iterable[Scan], source: str, frame: Frame | None = None, checks_unit: bool = True
    ) -> Iterator[Piece]:
        """One file's chunks. Without a `frame`, its own is used. Only a unit that is assumed is ever checked."""
        num_flagged, unit_check = 0, UnitCheck(source, self.checkpoint)
        for scan in filter(len, chunks):
            frame = frame or frame_of(scan, source, self.unit)
            cloud = scan_to_cloud(scan, source, self.task.preprocess.inputs, frame, self.noise_codes)
            if len(cloud) < len(scan):
                num_flagged += int(is_flagged(scan, self.noise_codes).sum())
            if len(cloud) and checks_unit and self.task.is_metric and frame.is_assumed:
                unit_check.add(cloud.coord)
            yield Piece(scan, cloud, len(scan))
        unit_check.finish()
        if num_flagged:
            _log.info("Withheld or noise in %s, and left unlabelled: %s", source, f"{num_flagged:,}")

    @contextmanager
    def label_pieces(
        self,
        pieces: Iterable[Piece],
        source: str,
        scratch: Path | None = None,
        advance: Progress = no_progress,
        span: np.ndarray | None = None,
    ) -> Iterator[Results]:
        """Like `label_chunks`, for the pieces of a scene, whose rows are counted through. `span` is `Room.write`'s."""
        with scratch_folder(scratch) as folder:
            path = folder / "results"
            scan = ScanToLabel(_numbered(pieces, source, path), source, folder, self.memory, advance, span)
            with suppress(_NoPointsError):
                for rows, probabilities in self.task.predict(self.predictor, scan):
                    confidence, class_number = probabilities.max(1)
                    class_number[confidence == 0] = -1
                    results = np.memmap(path, _RESULT, "r+")  # mapped anew each time, so that its pages do not pile up
                    results["class_number"][rows] = class_number.numpy()
                    results["confidence"][rows] = confidence.numpy()
                    del results, rows, probabilities
            num_rows = 1 if self.task.per_cloud else path.stat().st_size // _RESULT.itemsize
            yield (
                lambda rows: (
                    np.array(np.memmap(path, _RESULT, "r", shape=num_rows)[rows]) if num_rows else NO_LABEL[None][:0]
                )
            )


def _numbered(pieces: Iterable[Piece], source: str, results: Path) -> Iterator[Cloud]:
    """The clouds, with `index` as their rows among all. Each row gets a blank in `results`."""
    num_rows = num_usable = 0
    with results.open("wb") as file:
        for _, cloud, own_rows in pieces:
            cloud["index"] += num_rows
            num_rows, num_usable = num_rows + own_rows, num_usable + len(cloud)
            if num_rows > MAX_POINTS:
                raise InputError(f"{source} has more points than the limit of {MAX_POINTS:,}")
            file.write(NO_LABEL.tobytes() * own_rows)
            yield cloud
    if not num_usable:
        raise _NoPointsError


def predict(
    checkpoint: str | Path, scan: Any, rgb: Any = None, fields: Mapping[str, Any] | None = None, **options: Any
) -> Labels:
    """Labels one scan. `options` are `Labeller`'s, which loads the checkpoint once for many scans."""
    return Labeller(checkpoint, **options)(scan, rgb, **(fields or {}))


def _device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError):
        raise InputError(f"there is no device '{name}' here") from None
    return device
