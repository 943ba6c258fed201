"""Packs weights [K, D, C] of any layout into the GEMM's panels, and writes their gradients back in that layout.

The GEMM reads vectors along D. If another axis is the contiguous one, square blocks are transposed on the way.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.microkernel import panel_edges
from sparsefuse.ops.cpu.runtime import Kernel, Strided, as_array
from sparsefuse.ops.cpu.simd import (
    LANES,
    TRANSPOSE_SIZE,
    at,
    load,
    on_stack,
    pack_bf16_pair,
    round_to_bf16,
    round_up_to_lanes,
    splat,
    store,
    transpose,
)
from sparsefuse.ops.dispatch import cdiv

_MIN_TASK_VECTORS = 2048


class _RowMajorView(NamedTuple):
    """A weight viewed as M matrices with contiguous rows: [M, D, J], or [M, J, D] if `is_along_d`."""

    values: np.ndarray
    is_along_d: bool
    is_offset_major: bool  # if true, `m·J + j` equals `k·C + c`; otherwise it equals `c·K + k`

    @property
    def blocks(self) -> int:
        """The number of blocks of `LANES` values along J, over all the matrices."""
        return len(self.values) * cdiv(self.values.shape[2 - self.is_along_d], LANES)


def pack(weight: Tensor, bf16_pairs: bool, mirrored: bool) -> Tensor:
    """Packs a weight as consecutive panels, each [K, words, panel width]. `mirrored` reverses the kernel offsets."""
    weight = weight if weight.dtype == torch.bfloat16 else weight.float()
    offsets, d, c = weight.shape
    view = _row_major_view(as_array(weight)) or _row_major_view(as_array(weight).copy())
    assert view is not None
    words = cdiv(c, 2) if bf16_pairs else c
    edges = panel_edges(d)
    out = weight.new_empty(offsets * words * round_up_to_lanes(d), dtype=torch.float32)
    # In any layout this many blocks hold whole pairs of channels, so no pair is split between two tasks.
    min_blocks = 2 * max(1, offsets * cdiv(offsets, LANES))
    grain = min_blocks * max(1, _MIN_TASK_VECTORS // max(1, min_blocks * d))
    positions = _packed_positions(offsets, c, view.is_offset_major, mirrored, bf16_pairs)
    _pack_kernel[view.blocks, grain](
        out, Strided(view.values), view.is_along_d, positions, offsets * words, edges, bf16_pairs
    )
    return out


def add_parts(out: Tensor, partial: np.ndarray) -> None:
    """Fills float32 [K, D, C], whose axes may lie in any order, with the sum of `partial` [parts, K·C, padded D]."""
    offsets, d, c = out.shape
    view = _row_major_view(as_array(out))
    assert view is not None
    grain = max(1, _MIN_TASK_VECTORS // max(1, len(partial) * d))
    positions = _packed_positions(offsets, c, view.is_offset_major, mirrored=False, bf16_pairs=False)
    _add_parts_kernel[view.blocks, grain](Strided(view.values), view.is_along_d, positions, partial)


def _row_major_view(weight: np.ndarray) -> _RowMajorView | None:
    """Views a weight [K, D, C] as matrices with contiguous rows, or returns None if no axis is contiguous."""
    offsets, d, c = weight.shape
    offset_stride, output_stride, input_stride = weight.strides
    itemsize = weight.itemsize
    if input_stride == itemsize or weight.size <= 1:
        return _RowMajorView(weight, False, True)
    if output_stride == itemsize:
        return _RowMajorView(weight.swapaxes(1, 2), True, True)
    if offset_stride != itemsize:
        return None
    if input_stride == offsets * itemsize:
        return _RowMajorView(weight.transpose(1, 2, 0).reshape(1, d, c * offsets), False, False)
    return _RowMajorView(weight.transpose(2, 1, 0), False, False)


@lru_cache(256)
def _packed_positions(
    offsets: int, channels: int, is_offset_major: bool, mirrored: bool, bf16_pairs: bool
) -> np.ndarray:
    """Maps each `m·J + j` of a `_RowMajorView` to its packed position: int64 [K·C, 2].

    Column 0 is the index of its word in [K, words]. Column 1 is its slot in a bfloat16 pair: 1 for the first value, 2
    for the second, and 0 for a value without a partner.
    """
    k, c = np.indices((offsets, channels))
    k = offsets - 1 - k if mirrored else k
    word = k * cdiv(channels, 2) + c // 2 if bf16_pairs else k * channels + c
    has_partner = c < channels // 2 * 2
    pair_slot = (c % 2 + 1) * has_partner * bf16_pairs
    positions = np.stack([word, pair_slot], -1)
    return np.ascontiguousarray(positions if is_offset_major else positions.swapaxes(0, 1)).reshape(-1, 2)


@Kernel
def _pack_kernel(task, out, matrices, is_along_d, positions, words, edges, bf16_pairs):
    length = matrices.shape[2 - is_along_d]
    rows = matrices.shape[1]
    block = on_stack(TRANSPOSE_SIZE, np.float32)
    blocks = (length + LANES - 1) // LANES
    for panel in range(len(edges) - 1):
        start = edges[panel] * words // LANES
        vectors = (edges[panel + 1] - edges[panel]) // LANES
        for item in range(task.start, task.stop):
            matrix = item // blocks
            first = item % blocks * LANES
            for vector in range(vectors):
                column = edges[panel] + vector * LANES
                top, left = (first, column) if is_along_d else (column, first)
                for n in range(LANES):
                    store(block, 0, n * LANES, load(matrices[matrix], min(top + n, rows - 1), left))
                if not is_along_d:
                    transpose(block)
                for n in range(min(LANES, length - first)):
                    entry = matrix * length + first + n
                    value = load(block, 0, n * LANES)
                    destination = at(out, (start + positions[entry, 0] * vectors + vector) * LANES)
                    pair_slot = positions[entry, 1]
                    if bf16_pairs:  # the first value of a pair is stored alone, and read back when the second arrives
                        value = round_to_bf16(value)
                        if pair_slot == 2:
                            value = pack_bf16_pair(load(destination, 0, 0), value)
                        elif pair_slot == 0:
                            value = pack_bf16_pair(value, splat(0))
                    store(destination, 0, 0, value)


@Kernel
def _add_parts_kernel(task, matrices, is_along_d, positions, partial):
    length = matrices.shape[2 - is_along_d]
    rows = matrices.shape[1]
    block = on_stack(TRANSPOSE_SIZE, np.float32)
    blocks = (length + LANES - 1) // LANES
    for item in range(task.start, task.stop):
        matrix = item // blocks
        first = item % blocks * LANES
        for column in range(0, partial.shape[2], LANES):
            for n in range(LANES):
                acc = splat(0)
                word = positions[matrix * length + min(first + n, length - 1), 0]
                for part in range(len(partial)):
                    acc += load(partial[part], word, column)
                store(block, 0, n * LANES, acc)
            if not is_along_d:
                transpose(block)
            top, left = (first, column) if is_along_d else (column, first)
            for n in range(min(LANES, rows - top)):
                store(matrices[matrix], top + n, left, load(block, 0, n * LANES))
