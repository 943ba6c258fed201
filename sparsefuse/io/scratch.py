"""Hidden working folders, which a later run removes if their own was killed."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import gettempdir, mkdtemp

from filelock import FileLock

SCRATCH_PREFIX, _LOCK = ".sparsefuse-", ".lock"
_GRACE_SECONDS = 60  # in which a folder that holds nothing may still be waiting for its lock


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder in `parent`, or else in the system's temporary one. It is locked for as long as it is in use."""
    parent = parent or Path(gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    _sweep_once(parent.absolute())
    folder = Path(mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
    try:
        with FileLock(folder / _LOCK):
            yield folder
    except OSError as error:
        if error.errno and error.filename is None:  # a full disk does not say where
            raise OSError(error.errno, error.strerror, str(parent)) from None
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sweep(parent: Path) -> None:
    """Removes the scratch folders in `parent` that no process holds."""
    for folder in parent.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):  # which includes the lock's timeout
            is_new = set(os.listdir(folder)) <= {_LOCK} and time.time() - folder.stat().st_mtime < _GRACE_SECONDS
            if not (is_new or folder.is_symlink()):
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)


_sweep_once = cache(sweep)
