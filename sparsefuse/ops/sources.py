"""Identifies the kernels' source code, so that what is cached about them ends when it changes."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def sources_digest(kernel_folder: str) -> str:
    """A hash of `cpu/` or `kernels/`, and of the definitions, from which a kernel may take constants."""
    ops = Path(__file__).parent
    files = sorted([*ops.glob("*.py"), *ops.glob(f"{kernel_folder}/*.py")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
