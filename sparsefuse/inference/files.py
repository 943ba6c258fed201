"""`sparsefuse predict`: from scan files to labelled copies of them."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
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
from sparsefuse.inference.outputs import Job, digest, plan
from sparsefuse.inference.picture import MAX_POINTS, save_picture
from sparsefuse.io.files import is_las, read_chunks, reading, writing

_CHUNK = 1 << 20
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
    if labeller.per_cloud:
        files = [file for file, _ in io.find(scans)][rank::ranks]
        return _each(files, partial(_classify, labeller))
    if out is None:
        raise InputError("say where the labelled scans go, with -o FILE or -o FOLDER")
    codes = _codes(class_map or {}, labeller)
    settings: dict[str, Any] = {
        "checkpoint": digest(Path(checkpoint)),
        "unit": labeller.unit,
        "dtype": labeller.dtype,
        "class_map": dict(class_map or {}),
    }
    settings |= {"votes": labeller.voter.settings.votes, "overlap": labeller.voter.settings.overlap}

    def run(job: Job) -> None:
        if not overwrite and job.is_finished(settings):
            return _log.info("Skipped %s: %s is finished", job.source, job.target)
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=rank > 0 or not console.is_terminal) as progress:
            advance = partial(progress.advance, progress.add_task(escape(job.source.name), total=1))
            count = _label(labeller, job, codes, settings, advance)
        _log.info("Wrote %s (%s points) and %s", job.target, f"{count:,}", job.picture.name)

    _each(plan(scans, Path(out), suffix)[rank::ranks], run)


def _each(items: Sequence[Any], run: Callable[[Any], None]) -> None:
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
    with reading(file) as module:  # a mesh's vertices are not spread like the points that the model trained on
        scan = module.sample_surface(file, 4096, 0) if file.suffix.lower() == ".off" else module.read(file)
    with labeller.label([scan], f"'{file}'") as result:
        ((number, confidence),) = result(slice(None))
    print(f"{file}\t{labeller.classes[number]}\t{confidence:.3f}")


def _label(
    labeller: Labeller,
    job: Job,
    codes: np.ndarray | None,
    settings: Mapping[str, Any],
    advance: Callable[[float], None],
) -> int:
    size, preprocess = min(_CHUNK, labeller.tile_points), labeller.preprocess
    is_streamed = is_las(job.source) and is_las(job.target)
    whole, preview = None if is_streamed else io.read(job.source), _Preview()
    job.target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        spool = Path(stack.enter_context(TemporaryDirectory(prefix=".sparsefuse-", dir=job.target.parent)), "records")
        names = [*preprocess.fields, *preprocess.needs]
        chunks = read_chunks(job.source, size, names, spool) if whole is None else [whole]
        result = stack.enter_context(labeller.label(map(preview.add, chunks), f"'{job.source}'", spool.parent, advance))

        def added(rows: slice, old: Callable[[str], np.ndarray | None]) -> dict[str, np.ndarray]:
            own = result(rows)
            return _new_fields(labeller.labels(own)._asdict(), old, None if codes is None else codes[own["number"]])

        with writing(job.target) as (module, file):
            if whole is None:
                module.annotate(job.source, file, job.target.suffix.lower(), size, added, spool)
            else:
                fields = added(slice(None), lambda name: whole.values(name) if whole.find(name) else None)
                fields = {whole.find(name) or name: values for name, values in fields.items()}
                module.write(file, replace(whole, fields=whole.fields | fields), job.target.suffix.lower())
            preview.save(job, result(slice(None, None, preview.step))["number"], labeller.classes)
            job.sign(file, settings)
    return preview.count


def _new_fields(
    fields: dict[str, np.ndarray], old: Callable[[str], np.ndarray | None], codes: np.ndarray | None
) -> dict[str, np.ndarray]:
    """A field of the scan's that has the name of a new one moves to `original_NAME`."""
    for name in list(fields):
        if (values := old(name)) is not None:
            while old(name := f"original_{name}") is not None:
                pass
            fields[name] = values
    if codes is not None:
        before = old("classification")
        fields["classification"] = np.where(
            codes >= 0, codes.astype(np.uint8), np.uint8(0) if before is None else before
        )
    return fields


def _codes(class_map: Mapping[str, int], labeller: Labeller) -> np.ndarray | None:
    """The `classification` of each class number, and of -1 last; -1 leaves it as it is."""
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
