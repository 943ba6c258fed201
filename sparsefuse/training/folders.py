"""Work folders. A new run never writes into an earlier one."""

import re
from pathlib import Path

from filelock import FileLock, Timeout

from sparsefuse.errors import InputError

_LOCK = ".lock"
_RESULTS = ("config.py", "last.ckpt", "best.ckpt", "metrics.json")


def new_folder(chosen: str | Path | None, default: Path) -> Path:
    """`chosen` if it holds no run; without a choice, `default`, or `default-2`, `default-3` and so on."""
    if chosen is None:
        return _numbered(default, max(_numbers(default), default=0) + 1)
    if _holds_run(Path(chosen)):
        raise InputError(f"'{chosen}' already holds a run: choose another --work-dir, or train on with --resume")
    return Path(chosen)


def folder_to_resume(chosen: str | Path | None, default: Path, may_start: bool = False) -> Path:
    """`chosen`, or the latest numbered `default`. Unless the run `may_start` there, it must have been started."""
    folder = _numbered(default, max(_numbers(default), default=1)) if chosen is None else Path(chosen)
    is_started = _holds_run(folder) or (folder / _LOCK).exists()  # a run killed before its first step has only that
    if not (is_started or may_start):
        raise InputError(f"--resume: '{folder}' holds no run")
    return folder


def claim(folder: Path, resume: bool) -> FileLock:
    """Keeps other processes out of `folder` until the lock is released or this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"'{folder}' is in use by another run: choose another --work-dir") from None
    if not resume:
        new_folder(folder, folder)  # a run may have come and gone since the folder was chosen
    for partial in folder.glob(".*.ckpt.*.partial"):  # of a run that was killed while it saved
        partial.unlink()
    return lock


def _holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RESULTS)


def _numbered(default: Path, number: int) -> Path:
    return default if number == 1 else default.with_name(f"{default.name}-{number}")


def _numbers(default: Path) -> list[int]:
    pattern = re.compile(re.escape(default.name) + r"(?:-(\d+))?")
    matches = (pattern.fullmatch(folder.name) for folder in default.parent.glob("*") if _holds_run(folder))
    return [int(match[1] or 1) for match in matches if match]
