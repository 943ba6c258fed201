"""Choosing a format by suffix, naming the file in every error, and writing atomically."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from zipfile import BadZipFile

from sparsefuse.errors import InputError
from sparsefuse.io.scan import Scan

# Each suffix, and the module here that has its `read(path)` and perhaps its `write(path, scan, suffix)`.
FORMATS = {
    ".las": "las", ".laz": "las", ".ply": "ply", ".pcd": "pcd", ".e57": "e57", ".off": "off", ".npy": "arrays",
    ".npz": "arrays", ".xyz": "text", ".pts": "text", ".csv": "text", ".tsv": "text", ".txt": "text", ".asc": "text",
}  # fmt: skip
READ_ONLY = (".e57", ".off")


def read(path: str | Path) -> Scan:
    """The whole scan. A missing, empty or damaged file is an `InputError` that names it."""
    with reading(Path(path)) as module:
        return module.read(Path(path))


def read_chunks(path: Path, size: int, names: Sequence[str] | None = None, spool: Path | None = None) -> Iterator[Scan]:
    """LAS and LAZ in runs of `size` points, with the inputs `names` or else everything. Other formats come whole.

    A LAZ file is decompressed into `spool`, so that it need not be again.
    """
    with reading(path) as module:
        yield from module.chunks(path, size, names, spool) if is_las(path) else [module.read(path)]


def write(path: str | Path, scan: Scan) -> None:
    """Writes in the format of the suffix. The file appears whole or not at all."""
    with writing(Path(path)) as (module, partial):
        module.write(partial, scan, Path(path).suffix.lower())


def is_scan(path: Path) -> bool:
    return path.suffix.lower() in FORMATS


def is_las(path: Path) -> bool:
    return FORMATS.get(path.suffix.lower()) == "las"


def find(paths: Iterable[str | Path]) -> list[tuple[Path, Path]]:
    """Each file, and each scan under each folder, beside its path from that folder. Hidden ones are passed over."""
    found = []
    for path in map(Path, paths):
        if not path.is_dir():
            found.append((path, Path(path.name)))
            continue
        inside = [
            (file, file.relative_to(path)) for file in sorted(path.rglob("*")) if is_scan(file) and file.is_file()
        ]
        inside = [
            (file, short)
            for file, short in inside
            if not any(part.startswith((".", "__")) for part in short.parts)
            and not file.stem.lower().startswith(("readme", "license", "licence"))
        ]
        if not inside:
            raise InputError(f"'{path}' holds no scans, which end in: {', '.join(FORMATS)}")
        found += inside
    return found


@contextmanager
def reading(path: Path) -> Iterator[ModuleType]:
    """The module that reads `path`. What goes wrong inside is blamed on the file."""
    if not path.is_file():
        raise InputError(f"'{path}' {'is not a file' if path.exists() else 'does not exist'}")
    module = _module(path)
    if path.stat().st_size == 0:
        raise InputError(f"'{path}' is empty")
    with _blamed(f"cannot read '{path}'", "it is cut off or damaged: "):
        yield module


@contextmanager
def writing(path: Path) -> Iterator[tuple[ModuleType, Path]]:
    """The module that writes `path`, and the place to write to."""
    check_writable(path)
    with atomic(path) as partial, _blamed(f"cannot write '{path}'", ""):
        yield _module(path), partial


def check_writable(path: Path) -> None:
    _module(path)
    if path.suffix.lower() in READ_ONLY:
        raise InputError(f"cannot write '{path}': {path.suffix} is only read. Use .ply or .laz")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden neighbour of `path`, which replaces it once the block has ended well and the data is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # a full disk does not say where
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def _module(path: Path) -> ModuleType:
    if not is_scan(path):
        raise InputError(f"'{path}' is not in a known format: its name must end in {', '.join(FORMATS)}")
    return import_module(f"sparsefuse.io.{FORMATS[path.suffix.lower()]}")


@contextmanager
def _blamed(subject: str, guess: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None
    except MemoryError:
        raise InputError(f"{subject}: it states or holds more than fits in memory") from None
    except Exception as error:
        plain = (ValueError, TypeError, LookupError, EOFError, OverflowError, RuntimeError, struct.error, BadZipFile)
        if not (isinstance(error, plain) or type(error).__module__.startswith(("laspy", "lazrs", "_csv", "zlib"))):
            raise
        raise InputError(f"{subject}: {guess}{' '.join(str(error).split())[:200]}") from error
