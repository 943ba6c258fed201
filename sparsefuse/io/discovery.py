"""Finding the scans in folders, and naming what is passed over."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sparsefuse.errors import InputError
from sparsefuse.io.files import FORMATS, format_of, is_scan
from sparsefuse.io.scratch import SCRATCH_PREFIX

_NOTES = re.compile(r"(readme|licen[sc]e)\.txt", re.IGNORECASE)
_MAX_NAMED = 20
_log = logging.getLogger(__name__)


def find(paths: Iterable[str | Path], outside: Path | None = None) -> list[tuple[Path, Path]]:
    """Each file, and each scan under each folder, beside its path from that folder.

    Links are followed, but not into the folder `outside`. One line names the files that are skipped.
    """
    found = []
    for path in map(Path, paths):
        if not path.is_dir():
            found.append((path, Path(path.name)))
            continue
        scans, skipped = [], []
        for file in _files_under(path, {outside.resolve()} if outside else set()):
            is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(path).parts)
            if not is_hidden and _holds_points(file):
                scans.append((file, file.relative_to(path)))
            elif not _is_clutter(file, is_hidden):
                skipped.append(str(file.relative_to(path)))
        if skipped:
            more = f", and {len(skipped) - _MAX_NAMED:,} more" if len(skipped) > _MAX_NAMED else ""
            _log.warning("Hidden or not scans, and skipped in '%s': %s%s", path, ", ".join(skipped[:_MAX_NAMED]), more)
        if not scans:
            raise InputError(f"'{path}' holds no scans, which end in: {', '.join(FORMATS)}")
        found += scans
    return found


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """In order of their paths. A folder is visited once, however many links lead to it."""
    visited.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        return _log.warning("Skipped '%s': %s", folder, error.strerror)
    for entry in entries:
        if not os.path.isdir(entry):
            yield entry
        elif entry.resolve() not in visited and not entry.name.startswith(SCRATCH_PREFIX):
            yield from _files_under(entry, visited)


def _holds_points(file: Path) -> bool:
    if not is_scan(file) or _NOTES.fullmatch(file.name):
        return False
    is_other = format_of(file).is_other_content
    return not (is_other and file.is_file() and is_other(file))


def _is_clutter(file: Path, is_hidden: bool) -> bool:
    """What systems leave in folders, and what `predict` writes beside a scan."""
    if is_hidden:
        return not is_scan(file) or file.name.startswith("._")
    return file.suffix in (".png", ".fields") and is_scan(Path(file.stem.removesuffix(".scene")))
