"""Parsed data on disk, keyed by the files and settings that it came from."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from sparsefuse.data.room import Room

_VERSION = 2  # raise it when parsing or the stored form changes
_log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")


class RoomSource(NamedTuple):
    name: str
    files: tuple[Path, ...]
    read: Callable[[str, tuple[Path, ...]], Room]


def cache_root(chosen: str | Path | None) -> Path:
    """`chosen`, or else $SPARSEFUSE_CACHE, or else the user's cache folder."""
    return Path(chosen or os.environ.get("SPARSEFUSE_CACHE") or user_cache_path("sparsefuse")).expanduser()


def cached_rooms(sources: Sequence[RoomSource], cache: Path, settings: object = None) -> list[Room]:
    """Each source as a memory-mapped room."""
    folders = [entry(cache, source.name, source.files, settings) for source in sources]
    missing = [(source, folder) for source, folder in zip(sources, folders, strict=True) if not folder.is_dir()]

    def store(job: tuple[RoomSource, Path]) -> None:
        source, folder = job
        with staging(folder) as staged:
            source.read(source.name, source.files).save(staged)

    if missing:
        parse_all(store, missing, cache)
    return [Room.open(source.name, folder) for source, folder in zip(sources, folders, strict=True)]


def entry(cache: Path, name: str, files: Iterable[Path], settings: object) -> Path:
    """The folder for what is parsed from `files`. It changes with their paths, sizes and times, and with `settings`."""
    stamps = [(str(file.resolve()), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr((_VERSION, stamps, settings)).encode()).hexdigest()[:16]
    return cache / f"{Path(name).name[:50]}-{digest}"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder that becomes `folder` in one step."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        staged = Path(scratch, "entry")
        staged.mkdir()
        yield staged
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another run has just stored the same
                raise


def parse_all(parse: Callable[[Item], Result], items: Sequence[Item], cache: Path) -> list[Result]:
    """On several threads, behind a progress bar."""
    _log.info("Caching %d items in %s", len(items), cache)
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        return list(track(pool.map(parse, items), "Caching", len(items), console=Console(stderr=True)))
