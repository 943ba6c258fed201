"""Where each labelled scan goes, and whether it is there already."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sparsefuse.errors import InputError
from sparsefuse.io.files import atomic, check_writable, find, format_of, is_scan


class Job(NamedTuple):
    """A hidden receipt beside each output says what it was made from, and what it held."""

    source: Path
    target: Path

    @property
    def picture(self) -> Path:
        return self.target.with_name(f"{self.target.name}.png")

    def is_finished(self, settings: Mapping[str, Any]) -> bool:
        """Whether the target was made from this source with these settings. A file that we did not write is refused."""
        if not self.target.exists():
            return False
        receipt = self._receipt()
        if receipt.get("from") == self._origin(settings) and receipt["size"] == self.target.stat().st_size:
            return True
        if receipt.get("sha256") != file_digest(self.target):
            raise InputError(f"'{self.target}' exists, and is not an untouched result: move it, or pass --overwrite")
        return False

    def write_receipt(self, written: Path, settings: Mapping[str, Any]) -> None:
        """Called before `written` becomes the target, so that no result is ever without its receipt."""
        receipt = {"from": self._origin(settings), "size": written.stat().st_size, "sha256": file_digest(written)}
        with atomic(self._receipt_file) as partial:
            partial.write_text(json.dumps(receipt), encoding="utf-8")

    @property
    def _receipt_file(self) -> Path:
        return self.target.with_name(f".{self.target.name}.json")

    def _receipt(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._receipt_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _origin(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        stat = self.source.stat()
        return {"name": self.source.name, "size": stat.st_size, "time": stat.st_mtime_ns, **settings}


def plan_jobs(scans: Sequence[str | Path], out: Path, suffix: str | None) -> list[Job]:
    """`out` with a scan's suffix is a file. Any other is a folder that mirrors the inputs, as `suffix` if given."""
    found, inside = [], out.resolve()
    for scan in map(Path, scans):  # an output folder within an input folder is not input
        is_around = scan.is_dir() and scan.resolve() in inside.parents
        found += [pair for pair in find([scan]) if not (is_around and pair[0].resolve().is_relative_to(inside))]
    if is_scan(out) and not out.is_dir():
        if len(found) != 1:
            raise InputError(f"-o '{out}' names one file, but there are {len(found)} scans: name a folder")
        jobs = [Job(found[0][0], out)]
    elif out.is_file():
        raise InputError(f"-o '{out}' is a file, and not in a scan format")
    else:
        names = Counter(_renamed(short, suffix) for _, short in set(found))
        jobs = [Job(file, out / _renamed(short, suffix, names[_renamed(short, suffix)] > 1)) for file, short in found]
    sources = {job.source.resolve() for job in jobs}
    taken: dict[str, Path] = {}
    for job in jobs:
        check_writable(job.target)
        if job.target.resolve() in sources or (
            job.target.exists() and job.source.exists() and job.target.samefile(job.source)
        ):
            raise InputError(f"'{job.target}' is an input, and is never written over: choose another -o")
        if (other := taken.setdefault(str(job.target).lower(), job.source)).resolve() != job.source.resolve():
            raise InputError(f"'{other}' and '{job.source}' would both become '{job.target}': label them one by one")
    return list({job.target: job for job in jobs}.values())


def file_digest(path: Path) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            total.update(block)
    return total.hexdigest()


def _renamed(path: Path, suffix: str | None, is_taken: bool = False) -> Path:
    """Where `a.e57` and `a.ply` would meet, the first becomes `a.e57.ply`."""
    if suffix:
        suffix = f".{suffix.lstrip('.')}"
    else:
        suffix = ".ply" if is_scan(path) and format_of(path).write is None else path.suffix
    return path.with_suffix(path.suffix + suffix if is_taken and suffix != path.suffix else suffix)
