"""Scan files in and out. A format's library is loaded when its first file is met."""

from sparsefuse.io.discovery import find
from sparsefuse.io.files import FORMATS, read, read_chunks, write
from sparsefuse.io.scan import Scan

__all__ = ["FORMATS", "Scan", "find", "read", "read_chunks", "write"]
