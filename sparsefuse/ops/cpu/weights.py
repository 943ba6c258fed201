"""Weights [K, D, C] from the layout that they have into the kernels' panels, and their gradients back again.

A kernel wants vectors along D. Where memory runs along another axis, square blocks are transposed on the way.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.microkernel import panel_edges
from sparsefuse.ops.cpu.runtime import Kernel, Strided, as_array
from sparsefuse.ops.cpu.simd import (
    BLOCK,
    LANES,
    at,
    load,
    on_stack,
    paired,
    rounded,
    splat,
    store,
    transpose,
    whole_vectors,
)
from sparsefuse.ops.dispatch import cdiv

_VECTORS = 2048  # in a task, at least


class _Lines(NamedTuple):
    """A weight as matrices whose rows are contiguous: [M, D, J], or [M, J, D] if `is_along_d`."""

    values: np.ndarray
    is_along_d: bool
    is_by_offset: bool  # whether `m·J + j` counts as `k·C + c`, or else as `c·K + k`

    @property
    def blocks(self) -> int:
        """Of `LANES` values of J, in all the matrices."""
        return len(self.values) * cdiv(self.values.shape[2 - self.is_along_d], LANES)


def pack(weight: Tensor, in_pairs: bool, mirrored: bool) -> Tensor:
    """One panel after another, each of them [K, words, its columns]. `mirrored` puts the offsets last to first."""
    weight = weight if weight.dtype == torch.bfloat16 else weight.float()
    (offsets, d, c), lines = weight.shape, _lines(as_array(weight)) or _lines(as_array(weight).copy())
    assert lines is not None
    words, edges = cdiv(c, 2) if in_pairs else c, panel_edges(d)
    out = weight.new_empty(offsets * words * whole_vectors(d), dtype=torch.float32)
    run = 2 * max(1, offsets * cdiv(offsets, LANES))  # blocks that hold whole pairs of channels, in any layout
    _pack_kernel[lines.blocks, run * max(1, _VECTORS // max(1, run * d))](
        out, Strided(lines.values), lines.is_along_d, _places(offsets, c, lines.is_by_offset, mirrored, in_pairs),
        offsets * words, edges, in_pairs,
    )  # fmt: skip
    return out


def add_parts(out: Tensor, partial: np.ndarray) -> None:
    """Fills float32 [K, D, C], whose axes may lie in any order, with the sum of `partial` [parts, K·C, padded D]."""
    (offsets, d, c), lines = out.shape, _lines(as_array(out))
    assert lines is not None
    _add_parts_kernel[lines.blocks, max(1, _VECTORS // max(1, len(partial) * d))](
        Strided(lines.values), lines.is_along_d, _places(offsets, c, lines.is_by_offset, False, False), partial
    )


def _lines(weight: np.ndarray) -> _Lines | None:
    """None if memory runs along no axis."""
    (offsets, d, c), (by_offset, by_output, by_input), item = weight.shape, weight.strides, weight.itemsize
    if by_input == item or weight.size <= 1:
        return _Lines(weight, False, True)
    if by_output == item:
        return _Lines(weight.swapaxes(1, 2), True, True)
    if by_offset != item:
        return None
    if by_input == offsets * item:
        return _Lines(weight.transpose(1, 2, 0).reshape(1, d, c * offsets), False, False)
    return _Lines(weight.transpose(2, 1, 0), False, False)


@lru_cache(256)
def _places(offsets: int, channels: int, is_by_offset: bool, mirrored: bool, in_pairs: bool) -> np.ndarray:
    """For each `m·J + j`, its word among [K, words], and 1 or 2 if it is the first or the second value of a pair."""
    k, c = np.indices((offsets, channels))
    k = offsets - 1 - k if mirrored else k
    word = k * cdiv(channels, 2) + c // 2 if in_pairs else k * channels + c
    places = np.stack([word, (c % 2 + 1) * (c < channels // 2 * 2) * in_pairs], -1)
    return np.ascontiguousarray(places if is_by_offset else places.swapaxes(0, 1)).reshape(-1, 2)


@Kernel
def _pack_kernel(task, out, lines, is_along_d, places, words, edges, in_pairs):
    length, rows, block = lines.shape[2 - is_along_d], lines.shape[1], on_stack(BLOCK, np.float32)
    blocks = (length + LANES - 1) // LANES
    for panel in range(len(edges) - 1):
        start, vectors = edges[panel] * words // LANES, (edges[panel + 1] - edges[panel]) // LANES
        for item in range(task.start, task.stop):
            matrix, first = item // blocks, item % blocks * LANES
            for vector in range(vectors):
                column = edges[panel] + vector * LANES
                top, left = (first, column) if is_along_d else (column, first)
                for n in range(LANES):
                    store(block, 0, n * LANES, load(lines[matrix], min(top + n, rows - 1), left))
                if not is_along_d:
                    transpose(block)
                for n in range(min(LANES, length - first)):
                    entry, value = matrix * length + first + n, load(block, 0, n * LANES)
                    place, half = at(out, (start + places[entry, 0] * vectors + vector) * LANES), places[entry, 1]
                    if in_pairs:  # the first of a pair waits in its place for the second
                        value = rounded(value)
                        if half != 1:
                            value = paired(load(place, 0, 0), value) if half else paired(value, splat(0))
                    store(place, 0, 0, value)


@Kernel
def _add_parts_kernel(task, lines, is_along_d, places, partial):
    length, rows, block = lines.shape[2 - is_along_d], lines.shape[1], on_stack(BLOCK, np.float32)
    blocks = (length + LANES - 1) // LANES
    for item in range(task.start, task.stop):
        matrix, first = item // blocks, item % blocks * LANES
        for column in range(0, partial.shape[2], LANES):
            for n in range(LANES):
                total, word = splat(0), places[matrix * length + min(first + n, length - 1), 0]
                for part in range(len(partial)):
                    total += load(partial[part], word, column)
                store(block, 0, n * LANES, total)
            if not is_along_d:
                transpose(block)
            top, left = (first, column) if is_along_d else (column, first)
            for n in range(min(LANES, rows - top)):
                store(lines[matrix], top + n, left, load(block, 0, n * LANES))
