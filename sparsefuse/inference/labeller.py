"""A checkpoint, ready to label scans."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsefuse.data import Cloud
from sparsefuse.data.from_scan import scan_to_cloud
from sparsefuse.errors import InputError, unknown
from sparsefuse.inference.sliding_window import Progress, no_progress
from sparsefuse.inference.tasks import ScanToLabel, build_task
from sparsefuse.inference.units import UnitCheck
from sparsefuse.io import Scan
from sparsefuse.io.objects import as_scan
from sparsefuse.models.checkpoint import read_checkpoint
from sparsefuse.validation import PositiveFloat, validated

_RESULT = np.dtype([("class_number", "<i2"), ("confidence", "<f4")])
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Labels(NamedTuple):
    prediction: np.ndarray  # integer [N], in the label values of the training data; [1] from a classifier
    confidence: np.ndarray  # float32 [N]: the predicted class's probability


class Labeller:
    """A predictor: it labels scans with a checkpoint's model.

    `memory`, in GB, bounds the points held at once and changes no label. `votes` and `overlap` replace the
    checkpoint's own. `unit` serves scans that state none. `dtype` is what the network computes in. `auto` is float16
    on a GPU; on a CPU it is float32, or bfloat16 for a large scan if the processor is faster in it and 99.9% of the
    labels in some of the scan's windows agree.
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
        self.checkpoint = stored = read_checkpoint(checkpoint)
        self.classes, self.unit, self.memory, self.dtype = stored.classes, unit, memory, dtype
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

    @contextmanager
    def label_chunks(
        self, chunks: Iterable[Scan], source: str, scratch: Path | None = None, advance: Progress = no_progress
    ) -> Iterator[Callable[[slice], np.ndarray]]:
        """Gives a function from a run of rows to their `class_number`, which is -1 for none, and `confidence`."""
        with TemporaryDirectory(prefix=".sparsefuse-", dir=scratch) as folder:
            path = Path(folder, "results")
            scan = ScanToLabel(self._clouds(chunks, source, path), source, Path(folder), self.memory, advance)
            for rows, probabilities in self.task.predict(self.predictor, scan):
                confidence, class_number = probabilities.max(1)
                class_number[confidence == 0] = -1
                results = np.memmap(path, _RESULT, "r+")  # mapped anew each time, so that its pages do not pile up
                results["class_number"][rows], results["confidence"][rows] = class_number.numpy(), confidence.numpy()
                del results, rows, probabilities
            shape = 1 if self.task.per_cloud else None
            yield lambda rows: np.array(np.memmap(path, _RESULT, "r", shape=shape)[rows])

    def _clouds(self, chunks: Iterable[Scan], source: str, results: Path) -> Iterator[Cloud]:
        """The chunks' usable points, with `index` as their rows in the scan. Each row gets a blank in `results`."""
        num_rows, num_usable, unit_check = 0, 0, UnitCheck(source, self.checkpoint)
        with results.open("wb") as file:
            for scan in filter(len, chunks):
                cloud = scan_to_cloud(scan, source, self.task.preprocess.inputs, self.unit)
                cloud["index"] += num_rows
                num_rows, num_usable = num_rows + len(scan), num_usable + len(cloud)
                file.write(np.array((-1, 0), _RESULT).tobytes() * len(scan))
                if len(cloud) and self.task.is_metric and not (self.unit or scan.unit):
                    unit_check.add(cloud.coord)
                yield cloud
        if not num_usable:
            raise InputError(f"{source} has no points {'with finite coordinates ' if num_rows else ''}to label")
        unit_check.finish()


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
