"""Pieces that several kernels share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsefuse.ops.dispatch import cdiv

PROGRAMS = 512  # enough to fill a large GPU a few times over


def power_of_two(size: int) -> int:
    """Triton's own helpers take microseconds on the host, which is much of a small layer's time."""
    return 1 << (size - 1).bit_length()


def tile(size: int, largest: int) -> int:
    """A block length for a dimension of `size`; `tl.dot` takes none under 16."""
    return max(16, min(largest, power_of_two(size)))


def strides(rows: int, block: int, most: int) -> int:
    """How many programs, up to `most`, take turns at the blocks of `rows` rows."""
    return max(1, min(most, cdiv(rows, block)))


def splits(programs: int, most: int) -> int:
    """Into how many parts, up to `most`, to cut the work of each of `programs` so that the GPU is full."""
    return max(1, min(most, PROGRAMS // max(1, programs)))


def dot_precision(x: Tensor) -> str:
    """float32 products use TF32 only where torch's own do."""
    matmul = torch.backends.cuda.matmul
    allowed = matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32
    return "tf32" if allowed or x.dtype != torch.float32 else "ieee"


@contextmanager
def summed_into(out: Tensor) -> Iterator[Tensor]:
    """float32 zeros for a kernel to add to atomically, which then become `out`."""
    total = out.zero_() if out.dtype == torch.float32 else out.new_zeros(out.shape, dtype=torch.float32)
    yield total
    if total is not out:
        out.copy_(total)


@triton.jit
def load_tile(pointer, rows, row_ok, columns, WIDTH: tl.constexpr):
    """[rows, columns] of a matrix that is WIDTH wide, with zeros outside it. Offsets are 64-bit."""
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(pointer + offsets, mask=row_ok[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def store_tile(pointer, rows, row_ok, columns, WIDTH: tl.constexpr, values):
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.store(pointer + offsets, values.to(pointer.dtype.element_ty), mask=row_ok[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def add_tile(pointer, rows, row_ok, columns, WIDTH: tl.constexpr, values):
    """Adds atomically to a float32 matrix."""
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.atomic_add(pointer + offsets, values, mask=row_ok[:, None] & (columns < WIDTH)[None, :], sem="relaxed")


@triton.jit
def load_row(pointer, row, columns, WIDTH: tl.constexpr):
    return tl.load(pointer + tl.cast(row, tl.int64) * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def store_row(pointer, row, columns, WIDTH: tl.constexpr, values):
    place = pointer + tl.cast(row, tl.int64) * WIDTH + columns
    tl.store(place, values.to(pointer.dtype.element_ty), mask=columns < WIDTH)


@triton.jit
def cloud_rows(ptr, cloud):
    """The first row of a cloud and the one after its last."""
    return tl.load(ptr + cloud).to(tl.int32), tl.load(ptr + cloud + 1).to(tl.int32)


@triton.jit
def real_rows(num_valid, rows):
    """How many of `rows` are not padding."""
    if num_valid is not None:
        rows = tl.load(num_valid)
    return rows
