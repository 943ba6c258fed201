"""Where each labelled scan goes, and whether it is there already."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sparsefuse.errors import InputError
from sparsefuse.io import find
from sparsefuse.io.files import atomic, check_writable, companions, format_of, is_scan

_MAX_NAME_BYTES = 255


class Job(NamedTuple):
    """A hidden receipt beside each output says what it was made from, and what it held."""

    source: Path
    target: Path

    def is_finished(self, origin: Mapping[str, Any]) -> bool:
        """Whether the target is, byte for byte, what was made from `origin`. A file that is not ours is refused."""
        if not self.target.exists():
            return False
        receipt, digest = read_receipt(self.target), scan_digest(self.target)
        if digest not in (receipt.get("sha256"), receipt.get("replaces")):
            raise InputError(f"'{self.target}' exists, and is not an untouched result: move it, or pass --overwrite")
        return digest == receipt["sha256"] and receipt.get("from") == origin

    def write_receipt(self, written: Path, origin: Mapping[str, Any]) -> None:
        """Called before `written` becomes the target. If that never happens, the old result is still known as ours."""
        receipt, old = {"from": origin, "sha256": scan_digest(written)}, read_receipt(self.target)
        if old and self.target.exists() and (digest := scan_digest(self.target)) in old.values():
            receipt["replaces"] = digest
        with atomic(_receipt_file(self.target)) as partial:
            partial.write_text(json.dumps(receipt), encoding="utf-8")


def read_receipt(target: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(_receipt_file(target).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _receipt_file(target: Path) -> Path:
    return beside(target, ".", ".json")


def beside(path: Path, prefix: str, suffix: str) -> Path:
    """A file named after `path`. A name that would be too long is shortened with a digest."""
    name = os.fsencode(path.name)
    if len(name) + len(prefix) + len(suffix) > _MAX_NAME_BYTES:
        name = os.fsencode(path.name[:50] + hashlib.sha256(name).hexdigest()[:16] + path.suffix)
    return path.with_name(prefix + os.fsdecode(name) + suffix)


def plan_jobs(scans: Sequence[str | Path], out: Path, suffix: str | None) -> list[Job]:
    """`out` with a scan's suffix is a file. Any other is a folder that mirrors the inputs, as `suffix` if given."""
    found = find(scans, outside=out)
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
            os.path.exists(job.target) and os.path.exists(job.source) and job.target.samefile(job.source)
        ):
            raise InputError(f"'{job.target}' is an input, and is never written over: choose another -o")
        if (other := taken.setdefault(str(job.target).lower(), job.source)).resolve() != job.source.resolve():
            raise InputError(f"'{other}' and '{job.source}' would both become '{job.target}': label them one by one")
    return list({job.source: job for job in {job.target: job for job in jobs}.values()}.values())


def scan_digest(path: Path) -> str:
    """Of a file, and of any that belong to it."""
    total = hashlib.sha256()
    for own in (path, *filter(Path.exists, companions(path))):
        with own.open("rb") as file:
            hashlib.file_digest(file, lambda: total)
    return total.hexdigest()


def _renamed(path: Path, suffix: str | None, is_taken: bool = False) -> Path:
    """Where `a.e57` and `a.ply` would meet, the first becomes `a.e57.ply`. A copy of a COPC file has no index."""
    if suffix:
        suffix = f".{suffix.lstrip('.')}"
    elif path.suffix.lower() == ".pts":  # which has no column for a label
        suffix = ".xyz"
    else:
        suffix = ".ply" if is_scan(path) and format_of(path).write is None else path.suffix
    if path.stem.lower().endswith(".copc"):
        path = path.with_stem(path.stem[: -len(".copc")] + ("_copc" if is_taken else ""))
    return path.with_suffix(path.suffix + suffix if is_taken and suffix != path.suffix else suffix)
