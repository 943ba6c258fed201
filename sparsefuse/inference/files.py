"""`sparsefuse predict`: from scan files to labelled copies of them."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from sparsefuse import io
from sparsefuse.errors import InputError, unknown
from sparsefuse.inference.labeller import Labeller
from sparsefuse.inference.outputs import Job, file_digest, plan_jobs
from sparsefuse.inference.picture import MAX_POINTS, save_picture
from sparsefuse.io.files import annotate, can_annotate, read_surface, write_as, writing
from sparsefuse.io.format import Chunking, FieldLookup

_CHUNK_BYTES_PER_POINT = 250  # while a chunk is read and converted
_SURFACE_POINTS = 4096
_log = logging.getLogger(__name__)


def predict_files(
    checkpoint: str | Path,
    scans: Sequence[str | Path],
    out: str | Path | None,
    suffix: str | None = None,
    class_map: Mapping[str, int] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """`options` are `Labeller`'s. Under `torchrun` each process takes its share of the files, on a GPU of its own.

    A file that fails does not stop the others; the error comes at the end.
    """
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if not options.get("device") and torch.cuda.is_available():
        options["device"] = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    labeller = Labeller(checkpoint, **options)
    if labeller.task.per_cloud:
        files = [file for file, _ in io.find(scans)][rank::ranks]
        return _run_all(files, partial(_classify, labeller))
    if out is None:
        raise InputError("say where the labelled scans go, with -o FILE or -o FOLDER")
    codes = _classification_codes(class_map or {}, labeller)
    settings: dict[str, Any] = {
        "checkpoint": file_digest(Path(checkpoint)),
        "unit": labeller.unit,
        "dtype": labeller.dtype,
        "class_map": dict(class_map or {}),
        "votes": labeller.task.evaluation.votes,
        "overlap": labeller.task.evaluation.overlap,
    }

    def run(job: Job) -> None:
        if not overwrite and job.is_finished(settings):
            return _log.info("Skipped %s: %s is finished", job.source, job.target)
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=rank > 0 or not console.is_terminal) as progress:
            advance = partial(progress.advance, progress.add_task(escape(job.source.name), total=1))
            count = _label_file(labeller, job, codes, settings, advance)
        _log.info("Wrote %s (%s points) and %s", job.target, f"{count:,}", job.picture.name)

    _run_all(plan_jobs(scans, Path(out), suffix)[rank::ranks], run)


def _run_all(items: Sequence[Any], run: Callable[[Any], None]) -> None:
    errors = []
    for item in items:
        try:
            run(item)
        except InputError as error:
            if len(items) == 1:
                raise
            _log.error("Failed: %s", error)
            errors.append(error)
    if errors:
        raise InputError(f"{len(errors)} of {len(items)} scans failed, the first because {errors[0]}")


def _classify(labeller: Labeller, file: Path) -> None:
    scan = read_surface(file, _SURFACE_POINTS, seed=0)  # a mesh's vertices are not spread like the training points
    with labeller.label_chunks([scan], f"'{file}'") as read_results:
        ((class_number, confidence),) = read_results(slice(None))
    print(f"{file}\t{labeller.classes[class_number]}\t{confidence:.3f}")


def _label_file(
    labeller: Labeller,
    job: Job,
    codes: np.ndarray | None,
    settings: Mapping[str, Any],
    advance: Callable[[float], None],
) -> int:
    """Writes the labelled copy, its picture and its receipt. Returns the number of points."""
    whole = None if can_annotate(job.source, job.target) else io.read(job.source)
    job.target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".sparsefuse-", dir=job.target.parent) as scratch:
        chunk_points = int(np.clip(labeller.memory * 1e9 / _CHUNK_BYTES_PER_POINT, 1, Chunking().points))
        chunking = Chunking(chunk_points, labeller.task.preprocess.inputs.fields, Path(scratch, "spool"))
        preview = _Preview()
        chunks = map(preview.add, io.read_chunks(job.source, chunking) if whole is None else [whole])
        with (
            labeller.label_chunks(chunks, f"'{job.source}'", Path(scratch), advance) as read_results,
            writing(job.target) as partial_file,
        ):

            def new_fields(rows: slice, existing: FieldLookup) -> dict[str, np.ndarray]:
                results = read_results(rows)
                new_codes = None if codes is None else codes[results["class_number"]]
                return _output_fields(labeller.to_labels(results)._asdict(), existing, new_codes)

            if whole is None:
                annotate(job.source, partial_file, job.target.suffix, chunking, new_fields)
            else:
                write_as(partial_file, whole.with_fields(new_fields(slice(None), whole.get)), job.target.suffix)
            preview.save(job, read_results(slice(None, None, preview.step))["class_number"], labeller.classes)
            job.write_receipt(partial_file, settings)
    return preview.count


def _output_fields(
    labels: dict[str, np.ndarray], existing: FieldLookup, codes: np.ndarray | None
) -> dict[str, np.ndarray]:
    """A field of the scan's that has the name of a new one moves to `original_NAME`."""
    fields = dict(labels)
    for name in labels:
        if (values := existing(name)) is not None:
            while existing(name) is not None:
                name = f"original_{name}"
            fields[name] = values
    if codes is not None:
        before = existing("classification")
        kept = np.uint8(0) if before is None else before
        fields["classification"] = np.where(codes >= 0, codes.astype(np.uint8), kept)
    return fields


def _classification_codes(class_map: Mapping[str, int], labeller: Labeller) -> np.ndarray | None:
    """The code for each class number, with one more at the end for points that have none. -1 keeps a point's code."""
    numbers = {str(value): number for number, value in enumerate(labeller.checkpoint.label_values)}
    numbers |= {name: number for number, name in enumerate(labeller.classes)}
    codes = np.full(len(labeller.classes) + 1, -1)
    for name, code in class_map.items():
        if name not in numbers:
            raise unknown("class in --class-map", name, labeller.classes)
        if type(code) is not int or not 0 <= code <= 255:
            raise InputError(f"--class-map gives '{name}' the code {code!r}, but a code is from 0 to 255")
        codes[numbers[name]] = code
    return codes if class_map else None


class _Preview:
    """Every `step`-th point of the chunks that pass through. The step doubles whenever there are too many."""

    def __init__(self) -> None:
        self.count, self.step, self._points = 0, 1, np.empty((0, 6))

    def add(self, scan: io.Scan) -> io.Scan:
        while (self.count + len(scan)) // self.step > MAX_POINTS:
            self._points, self.step = self._points[::2], 2 * self.step
        rows = slice(-self.count % self.step, None, self.step)
        color = np.full_like(scan.xyz[rows], np.nan) if scan.rgb is None else scan.rgb[rows]
        self._points, self.count = np.r_[self._points, np.c_[scan.xyz[rows], color]], self.count + len(scan)
        return scan

    def save(self, job: Job, numbers: np.ndarray, classes: Sequence[str]) -> None:
        points, numbers = self._points[numbers >= 0], numbers[numbers >= 0]
        if len(points):
            color = None if np.isnan(points[:, 3]).any() else points[:, 3:]
            save_picture(job.picture, job.source.name, points[:, :3], color, numbers, classes)
