"""Sums of outer products of rows: the gradient of a product's weights, and a Gram matrix.

A few rows of each factor are copied side by side at a time, and then multiplied with the sum running along them.
"""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.microkernel import AHEAD, add_products, is_paired, panel_edges, want
from sparsefuse.ops.cpu.runtime import Kernel, helper, or_empty, scratch
from sparsefuse.ops.cpu.simd import LANES, at, load, on_stack, paired, splat, store, whole_vectors
from sparsefuse.ops.cpu.small import pitch
from sparsefuse.ops.cpu.weights import add_parts
from sparsefuse.ops.dispatch import cdiv

_STEP = 64  # words, along the rows, that are copied at a time
_PAIRS = 2 * _STEP
_BLOCK_CHANNELS = 256  # input channels in one task
_PART_ROWS = 1024  # the least that is worth a partial sum of its own
_MOST_PARTS, _PARTIAL_ELEMENTS = 64, 1 << 21
_ENOUGH_PARTS = 4  # for each thread, from which one task takes all offsets of a part, whose rows stay in its cache
_NARROW = 64 * 64  # channels in and out, up to which a convolution finds its rows in the cache


def outer_sums(out: Tensor, grad: Tensor, x: Tensor, starts: Tensor | None = None, pairs: Tensor | None = None) -> None:
    """`out[k] = Σ grad[output]ᵀ·x[input]` over the `pairs` from `starts[k]` to `starts[k + 1]`: float32 [K, D, C].

    Without pairs, each row is paired with itself, and `out[k]` depends on its own rows alone, to the last bit.
    `out` may have any strides.
    """
    (offsets, d, c), ends = out.shape, np.array([0, x.shape[0]]) if starts is None else starts.numpy()
    width, blocks, longest = whole_vectors(d), cdiv(c, _BLOCK_CHANNELS), max((ends[1:] - ends[:-1]).tolist(), default=0)
    if pairs is None:
        least, most = max(_PART_ROWS, 8 * c), _PARTIAL_ELEMENTS // max(1, c * width)
    else:  # each offset is cut into equally many parts, which so cover much the same rows
        least, most = 1, _PARTIAL_ELEMENTS // max(1, offsets * c * width)
    parts = max(1, min(_MOST_PARTS, most, cdiv(longest, max(least, _PART_ROWS))))
    partial = out.new_empty((parts * offsets * c, width)).numpy()
    left, right = (scratch(_STEP, pitch.py_func(size)) for size in (min(c, _BLOCK_CHANNELS), d))
    is_long = pairs is not None and parts >= _ENOUGH_PARTS * torch.get_num_threads()
    _outer_kernel[parts * offsets * blocks, offsets * blocks if is_long else 1](
        partial, grad, x, ends, or_empty(pairs, 2, torch.int32), parts, least, panel_edges(d),
        left, left.view(np.int32) if is_paired(x) else left, right, 1 + is_paired(x),
    )  # fmt: skip
    add_parts(out, partial.reshape(parts, offsets * c, width))


@helper
def _copy_words(out, step, x, low, high, rows, count, per_word):
    """Columns `low` to `high` of `count` rows of `x`, with `per_word` of them in each row of `out`, `step` apart."""
    for column in range(low, high, LANES):
        if per_word == 1:
            for n in range(count):
                store(out, 0, n * step + column - low, load(x, rows[n], column))
        else:
            for n in range(count // 2):
                both = paired(load(x, rows[2 * n], column), load(x, rows[2 * n + 1], column))
                store(out, 0, n * step + column - low, both)
            if count % 2:
                store(out, 0, count // 2 * step + column - low, paired(load(x, rows[count - 1], column), splat(0)))


@Kernel
def _outer_kernel(task, partial, grad, x, starts, pairs, parts, least, edges, left, words, right, per_word):
    """An item is one part of one offset's pairs, for a block of input channels. `words` is `left`, typed as words."""
    offsets, channels, columns, width = len(starts) - 1, x.shape[1], grad.shape[1], partial.shape[1]
    blocks, panels = (channels + _BLOCK_CHANNELS - 1) // _BLOCK_CHANNELS, len(edges) - 1
    for item in range(task.start, task.stop):
        matrix, low = item // blocks, item % blocks * _BLOCK_CHANNELS
        part, k, high = matrix // offsets, matrix % offsets, min(channels, low + _BLOCK_CHANNELS)
        own_rows, own_columns = on_stack(_BLOCK_CHANNELS, np.int64), on_stack(_BLOCK_CHANNELS, np.int64)
        for n in range(high - low):
            own_rows[n], own_columns[n] = (matrix * channels + low + n) * width, n
            for column in range(0, width, LANES):
                store(at(partial, own_rows[n]), 0, column, splat(0))

        size = max(least, (starts[k + 1] - starts[k] + parts - 1) // parts)
        end, stride = min(starts[k + 1], starts[k] + (part + 1) * size), _STEP * per_word
        sources, targets, ahead = on_stack(_PAIRS, np.int64), on_stack(_PAIRS, np.int64), on_stack(AHEAD, np.int64)
        inputs, outputs = at(pairs, 0), at(pairs, pairs.shape[1])
        left_step, right_step, own = left.shape[2], right.shape[2], task.thread * _STEP
        for start in range(starts[k] + part * size, end, stride):
            count, lines = min(stride, end - start), 0
            for n in range(count):
                sources[n], targets[n] = (
                    (inputs[start + n], outputs[start + n]) if len(pairs) else (start + n, start + n)
                )
            _copy_words(at(left, own * left_step), left_step, x, low, high, sources, count, per_word)
            _copy_words(at(right, own * right_step), right_step, grad, np.intp(0), width, targets, count, per_word)

            following = range(start + count, min(end, start + 2 * stride))
            if not len(pairs) and blocks == 1:
                lines = want(ahead, lines, x, following.start * channels, following.stop * channels)
                lines = want(ahead, lines, grad, following.start * columns, following.stop * columns)
            elif channels * width > _NARROW:
                for pair in following:
                    source, target = (inputs[pair], outputs[pair]) if len(pairs) else (pair, pair)
                    lines = want(ahead, lines, x, source * channels + low, source * channels + high)
                    lines = want(ahead, lines, grad, target * columns, (target + 1) * columns)
            for panel in range(panels):
                add_products(
                    at(partial, edges[panel]), own_rows, at(words, own * left_step), own_columns, high - low, left_step,
                    at(right, own * right_step + edges[panel]), right_step, (count + per_word - 1) // per_word,
                    (edges[panel + 1] - edges[panel]) // LANES,
                    ahead, panel * lines // panels, (panel + 1) * lines // panels,
                )  # fmt: skip
