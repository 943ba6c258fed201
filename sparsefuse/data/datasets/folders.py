"""Finding a data set's files, however its download was unpacked."""

from collections.abc import Callable
from pathlib import Path

from sparsefuse.errors import InputError


def read_names(file: Path) -> list[str]:
    """The names in a text file, separated by spaces or lines."""
    return file.read_text(encoding="utf-8-sig", errors="replace").split()


def list_folder(folder: Path) -> list[Path]:
    """The folder's entries in order, without hidden ones. It is empty for a path that is no folder."""
    if not folder.is_dir():
        return []
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))


def entries_by_name(folder: Path) -> dict[str, Path]:
    """The folder's entries by their lower-case names."""
    return {entry.name.lower(): entry for entry in list_folder(folder)}


def locate[Found](root: Path, find: Callable[[Path], Found | None], name: str, download: str) -> Found:
    """What `find` returns in `root`, or else in the one folder there that an archive has unpacked to."""
    if found := find(root):
        return found
    nested = {folder.name: found for folder in list_folder(root) if (found := find(folder))}
    if len(nested) > 1:
        raise InputError(f"'{root}' holds several copies of {name}; set data.root to one of: {', '.join(nested)}")
    if not nested:
        raise InputError(
            f"{name} not found: '{root}' {'holds none of its layouts' if root.is_dir() else 'is not a folder'}. "
            f"{download} into that folder, or pass --cfg-options data.root=FOLDER"
        )
    return nested.popitem()[1]
