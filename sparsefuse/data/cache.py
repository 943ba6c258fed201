"""Parses a data set's files once, into a cache that is keyed by those files and the settings they were read with."""

import hashlib
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track

from sparsefuse.data.cloud import Cloud
from sparsefuse.data.lazy import LazySequence
from sparsefuse.data.records import POINTS_FILE, describe_records, open_records, write_records
from sparsefuse.data.room import Room
from sparsefuse.errors import InputError
from sparsefuse.io.scratch import scratch_folder
from sparsefuse.ops.cpu.threads import parallel_map
from sparsefuse.process import cache_root
from sparsefuse.progress import heartbeat

_VERSION = 5  # raise it when parsing or the stored form changes
_CHECKSUM_FILE = "checksum"
_MAX_THREADS = 8
_SMALL_ROOM_BYTES = 4 << 20
_open_small_room = lru_cache(32)(Room.open)  # mapping one anew would add a tenth to the cost of a sample
_log = logging.getLogger(__name__)


class RoomSource(NamedTuple):
    """Where a room comes from. `read(*files)` returns its cloud, or yields it in chunks."""

    name: str
    files: Sequence[Path]
    read: Callable[..., Cloud | Iterable[Cloud]]


def cached_rooms(
    sources: Iterable[RoomSource], cache: str | Path | None = None, settings: object = None
) -> Sequence[Room]:
    """Parses the sources that `cache` lacks, and returns a lazy sequence that maps a room when it is indexed.

    A source is parsed again when the path, size or time of one of its files changes, or `repr(settings)` does, and
    when its entry is damaged.
    """
    root = cache_root(cache)
    jobs = [(source, _entry_name(source.name, source.files, settings)) for source in sources]
    is_intact = parallel_map(lambda job: _is_intact(root / job[1]), jobs, _MAX_THREADS)
    missing = [job for job, intact in zip(jobs, list(is_intact), strict=True) if not intact]
    for _ in _parse_all(partial(_store_room, root), missing, root):
        pass
    return LazySequence(partial(_open_room, root), [(source.name, entry) for source, entry in jobs])


def cached_shapes(
    files: Sequence[Path],
    read: Callable[[Path], Iterable[Cloud]],
    cache: str | Path | None = None,
    settings: object = None,
) -> Sequence[Cloud]:
    """Like `cached_rooms`, for a split of shapes. `read(file)` yields its shapes, each from `make_shape`."""
    root = cache_root(cache)
    folder = root / _entry_name("shapes", files, settings)
    if not _is_intact(folder):
        parsed = _parse_all(lambda file: [(f"'{file}'", shape) for shape in read(file)], files, root)
        with _staging(folder) as staged, (staged / POINTS_FILE).open("wb") as file:
            ends = [0]
            for records in write_records(file, (shape for shapes in parsed for shape in shapes), coord="<f4"):
                ends.append(ends[-1] + len(records))
            if len(ends) == 1:
                raise InputError(f"'{files[0]}' holds no shapes" if files else "there are no files of shapes")
            describe_records(staged, records.dtype)
            np.save(staged / "rows.npy", np.column_stack([ends[:-1], ends[1:]]))
    return LazySequence(
        partial(_read_shape, folder / POINTS_FILE, open_records(folder)[0].dtype), np.load(folder / "rows.npy")
    )


def _store_room(root: Path, job: tuple[RoomSource, str]) -> None:
    source, entry = job
    with _staging(root / entry) as staged:
        chunks = source.read(*source.files)
        Room.write(staged, f"room {source.name}", [chunks] if isinstance(chunks, Cloud) else chunks)


def _open_room(root: Path, key: tuple[str, str]) -> Room:
    name, entry = key
    is_small = os.path.getsize(root / entry / POINTS_FILE) <= _SMALL_ROOM_BYTES
    return (_open_small_room if is_small else Room.open)(name, root / entry)


def _read_shape(path: Path, dtype: np.dtype, rows: np.ndarray) -> Cloud:
    start, stop = (rows * dtype.itemsize).tolist()
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        return Cloud.from_records(np.frombuffer(file.read(stop - start), dtype))


def _entry_name(name: str, files: Iterable[Path], settings: object) -> str:
    stamps = [(os.path.realpath(file), (stat := os.stat(file)).st_size, stat.st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr((_VERSION, name, stamps, settings)).encode()).hexdigest()[:16]
    return f"{os.path.basename(name)[:50]}-{digest}"


def _is_intact(folder: Path) -> bool:
    """Whether the entry holds what was stored in it. One that does not is removed."""
    if not folder.is_dir():
        return False
    with suppress(FileNotFoundError):
        if (folder / _CHECKSUM_FILE).read_bytes() == _checksum(folder):
            return True
    _log.warning("The cache entry %s is damaged, and is parsed again", folder)
    shutil.rmtree(folder, ignore_errors=True)
    _open_small_room.cache_clear()
    return False


def _checksum(folder: Path) -> bytes:
    total = 0
    for name in sorted(set(os.listdir(folder)) - {_CHECKSUM_FILE}):
        with open(folder / name, "rb", buffering=0) as file:
            while block := file.read(1 << 18):
                total = zlib.crc32(block, total)
    return b"%08x" % total


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """An empty folder that becomes `folder` in one step."""
    with scratch_folder(folder.parent) as scratch:
        staged = scratch / "entry"
        staged.mkdir()
        yield staged
        (staged / _CHECKSUM_FILE).write_bytes(_checksum(staged))
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another run has just stored the same
                raise


def _parse_all[Item, Result](parse: Callable[[Item], Result], items: Sequence[Item], root: Path) -> Iterator[Result]:
    """On several threads, behind a progress bar. Only a few results are held at a time."""
    if not items:
        return
    _log.info("Caching %d items in %s", len(items), root)
    console, done = Console(stderr=True), 0
    with nullcontext() if console.is_terminal else heartbeat(lambda: f"Caching: {done:,} of {len(items):,}"):
        for result in track(parallel_map(parse, items, _MAX_THREADS), "Caching", len(items), console=console):
            done += 1
            yield result
