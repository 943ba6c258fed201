"""Choosing a format by suffix, naming the file in every error, and writing atomically."""

import os
import struct
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from zipfile import BadZipFile

from sparsefuse.errors import InputError
from sparsefuse.io.format import Chunking, Format, NewFields, Stated
from sparsefuse.io.scan import Scan
from sparsefuse.io.scratch import scratch_folder

# Each suffix, and the module here that declares its `FORMAT`.
FORMATS = {
    ".las": "las", ".laz": "las", ".ply": "ply", ".pcd": "pcd", ".e57": "e57", ".off": "off", ".npy": "arrays",
    ".npz": "arrays", ".xyz": "text", ".pts": "text", ".csv": "text", ".tsv": "text", ".txt": "text", ".asc": "text",
}  # fmt: skip


def read(path: str | Path) -> Scan:
    """The whole scan. A missing, empty or damaged file is an `InputError` that names it."""
    with _reading(Path(path)) as format:
        return format.read(Path(path))


def read_chunks(path: str | Path, chunking: Chunking = Chunking()) -> Generator[Scan, None, None]:  # noqa: B008
    """The scan in pieces of about a million points. A format that cannot be read so comes in one piece."""
    with _reading(path := Path(path)) as format:
        if format.read_chunks is None:
            yield format.read(path)
        else:
            yield from format.read_chunks(path, chunking)


def read_surface(path: Path, count: int, seed: int) -> Scan:
    """`count` points drawn from a mesh's faces, with their normals. Any other file gives its own points."""
    with _reading(path) as format:
        return format.sample_surface(path, count, seed) if format.sample_surface else format.read(path)


def read_stated(path: Path) -> Stated | None:
    """None for a format whose header states no bounds."""
    with _reading(path) as format:
        return format.stated(path) if format.stated else None


def write(path: str | Path, scan: Scan) -> None:
    """Writes in the format of the suffix. The file appears whole or not at all."""
    with writing(Path(path)) as partial:
        write_as(partial, scan, Path(path).suffix)


def write_as(path: Path, scan: Scan, suffix: str) -> None:
    """Writes straight to `path`, in the format of `suffix`."""
    writer = format_of(Path(f"scan{suffix}")).write
    assert writer is not None
    writer(path, scan, suffix.lower())


def can_annotate(source: Path, target: Path) -> bool:
    """Whether a labelled copy can be made in pieces, with neither file ever whole in memory."""
    return format_of(source) is format_of(target) and format_of(source).annotate is not None


def annotate(source: Path, path: Path, suffix: str, chunking: Chunking, new_fields: NewFields) -> None:
    """Copies `source` straight to `path` with more fields, where `can_annotate` allows it."""
    copier = format_of(source).annotate
    assert copier is not None
    copier(source, path, suffix.lower(), chunking, new_fields)


def is_scan(path: Path) -> bool:
    return path.suffix.lower() in FORMATS


@contextmanager
def _reading(path: Path) -> Iterator[Format]:
    """The format of `path`. What goes wrong inside is blamed on the file."""
    if not path.is_file():
        raise InputError(f"'{path}' {'is not a file' if path.exists() else 'does not exist'}")
    format = format_of(path)
    if path.stat().st_size == 0:
        raise InputError(f"'{path}' is empty")
    with _blamed(f"cannot read '{path}'", "it is cut off or damaged: "):
        yield format


@contextmanager
def writing(path: Path, name: Path | None = None) -> Iterator[Path]:
    """The place to write a scan to, which then becomes `path`. What goes wrong inside is blamed on it, or `name`."""
    check_writable(path)
    with atomic(path) as partial:
        with _blamed(f"cannot write '{name or path}'", ""):
            yield partial
        for written, companion in zip(companions(partial), companions(path), strict=True):
            _publish(written, companion) if written.exists() else companion.unlink(missing_ok=True)


def companions(path: Path) -> list[Path]:
    """The files that belong to a scan beside its own. PTS has fixed columns, so its other fields are in one."""
    return [path.with_name(f"{path.name}.fields")] if path.suffix.lower() == ".pts" else []


def check_writable(path: Path) -> None:
    if format_of(path).write is None:
        raise InputError(f"cannot write '{path}': {path.suffix} is only read. Use .ply or .laz")
    if path.name.lower().endswith(".copc.laz"):
        raise InputError(f"cannot write '{path}': the copy has no COPC index, so leave '.copc' out of its name")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden file of the same name, which replaces `path` once the block has ended well and the data is on disk."""
    with scratch_folder(path.parent) as folder:
        partial = folder / path.name
        try:
            yield partial
            _publish(partial, path)
        except OSError as error:
            if error.errno and error.filename in (None, str(partial)):  # a full disk does not say where
                raise OSError(error.errno, error.strerror, str(path)) from None
            raise


def _publish(written: Path, path: Path) -> None:
    with written.open("rb+") as file:
        os.fsync(file.fileno())
    written.replace(path)


def format_of(path: Path) -> Format:
    if not is_scan(path):
        raise InputError(f"'{path}' is not in a known format: its name must end in {', '.join(FORMATS)}")
    return import_module(f"sparsefuse.io.{FORMATS[path.suffix.lower()]}").FORMAT


@contextmanager
def _blamed(subject: str, guess: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None
    except MemoryError:
        raise InputError(f"{subject}: it states or holds more than fits in memory") from None
    except BaseException as error:  # a panic in lazrs is no `Exception`
        plain = (ValueError, TypeError, LookupError, EOFError, OverflowError, RuntimeError, struct.error, BadZipFile)
        libraries = ("laspy", "lazrs", "pyo3", "_csv", "zlib")
        if not (isinstance(error, plain) or type(error).__module__.startswith(libraries)):
            raise
        raise InputError(f"{subject}: {guess}{' '.join(str(error).split())[:200]}") from error
