"""Rows times a stack of matrices, and the gradient of those matrices: what convolutions and linear layers share.

The output's columns are cut into panels of a few vectors. A word is a float32 value, or two bfloat16 ones where the
processor multiplies those.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.microkernel import PANEL_VECTORS, add_products
from sparsefuse.ops.cpu.runtime import Kernel, Strided, cdiv, helper, or_empty, scratch
from sparsefuse.ops.cpu.simd import (
    HAS_BFLOAT16_DOT,
    LANES,
    at,
    load,
    load_strided,
    on_stack,
    paired,
    relu,
    rounded,
    splat,
    store,
    store_strided,
    whole_vectors,
)
from sparsefuse.ops.packing import packed

_TILE = 256  # output rows whose sums stay in cache
_SMALL_TILE, _SMALL_WEIGHTS = 48, 1 << 14  # rows whose sums stay in L1, for a dense product with so few words
_LEAST_WORK = 1 << 18  # multiplications that are worth waking a thread for
_PANEL = PANEL_VECTORS * LANES
_SUMS = _TILE * _PANEL
_DEPTH = 96  # words of a panel of weights that stay in L1
_ENOUGH_TILES = 8  # for each thread. With fewer, each panel of a tile is a task of its own.

_AHEAD = 4096  # cache lines that are fetched ahead, at most
_LINE = 64  # bytes
_STEP = 64  # words, along the rows, that the gradient gathers at a time
_BLOCK_CHANNELS = 256  # input channels in one task of the gradient
_PART_ROWS = 1024  # the least that is worth a partial sum of its own
_MOST_PARTS, _PARTIAL_ELEMENTS = 64, 1 << 21


def multiply(
    out: Tensor, x: Tensor, weight: Tensor, *, table: Tensor | None = None, bounds: Tensor | None = None,
    mirrored: bool = False, bias: Tensor | None = None, residual: Tensor | None = None, relu: bool = False,
) -> None:  # fmt: skip
    """`out[v] = Σ_k weight[k]·x[table[v, k]]`, and then the epilogue: [V_in, C], [K, D, C] -> [V_out, D].

    Without a table, `weight[k]` serves the rows from `bounds[k]` to `bounds[k + 1]`, by default all of them.
    `mirrored` reads the weights from last to first. `residual` may be `out`.
    """
    if x.ndim != 2 or x.shape[1] != weight.shape[2]:
        raise InputError(f"features of shape {list(x.shape)} do not fit a weight with {weight.shape[2]} inputs")
    for term, shape in ((bias, out.shape[1:]), (residual, out.shape), (table, (len(out), len(weight)))):
        if term is not None and term.shape != shape:
            raise InputError(f"a bias, a residual or a table has the shape {list(term.shape)}, not {list(shape)}")
    is_paired = _is_paired(x)
    if is_paired and x.shape[1] % 2:
        x = torch.nn.functional.pad(x, (0, 1))
    words = x.view(-1).view(torch.int32).view(len(x), x.shape[1] // 2) if is_paired else x.float()
    weights, edges = packed(_pack, weight, is_paired, mirrored), _panel_edges(out.shape[1])
    tile = _TILE if table is not None or weights.numel() > _SMALL_WEIGHTS * len(weight) else _SMALL_TILE
    tiles, panels = cdiv(len(out), tile), len(edges) - 1
    run = min(8, tiles // (_ENOUGH_TILES * torch.get_num_threads()))
    is_small = len(out) * weights.numel() < _LEAST_WORK * len(weight) and table is None
    _multiply_kernel[tiles * panels, max(1, (tiles if is_small else run) * panels)](
        out, words, weights, edges, or_empty(table, 2, torch.int32), np.array([0, len(out)]) if bounds is None else bounds,
        or_empty(bias, 1, torch.float32), or_empty(residual, 2, out.dtype), relu, tile,
        strays := np.zeros(1, bool),
    )  # fmt: skip
    if strays[0]:
        raise InputError(f"the table names a row past the {len(x)} that the features have")


def outer_sums(out: Tensor, grad: Tensor, x: Tensor, starts: Tensor | None = None, pairs: Tensor | None = None) -> None:
    """`out[k] = Σ grad[output]ᵀ·x[input]` over the `pairs` from `starts[k]` to `starts[k + 1]`: float32 [K, D, C].

    Without pairs, each row is paired with itself, and `out[k]` depends on its own rows alone, to the last bit.
    `out` may have any strides.
    """
    (offsets, _, c), edges = out.shape, _panel_edges(out.shape[1])
    ends = np.array([0, len(x)]) if starts is None else starts.numpy()
    width, blocks, longest = int(edges[-1]), cdiv(c, _BLOCK_CHANNELS), int((ends[1:] - ends[:-1]).max(initial=0))
    if pairs is None:
        least, most = max(_PART_ROWS, 8 * c), _PARTIAL_ELEMENTS // max(1, c * width)
    else:  # each offset is cut into equally many parts, which so cover much the same rows
        least, most = 1, _PARTIAL_ELEMENTS // max(1, offsets * c * width)
    parts = max(1, min(_MOST_PARTS, most, cdiv(longest, max(least, _PART_ROWS))))
    partial = out.new_empty((parts * offsets * c, width))
    words = torch.int32 if _is_paired(x) else torch.float32
    left, right = (  # one more vector in each row keeps their columns out of each other's cache sets
        scratch(_STEP, size + LANES).view(-1, size + LANES) for size in (whole_vectors(min(c, _BLOCK_CHANNELS)), width)
    )
    _outer_kernel[parts * offsets * blocks, 1](
        partial, grad, x, ends, or_empty(pairs, 2, torch.int32), parts, least, edges, left, left.view(words), right,
        np.arange(_BLOCK_CHANNELS), np.arange(_BLOCK_CHANNELS) * width,
    )  # fmt: skip
    _add_parts_kernel[c, max(8, 4096 // max(1, parts * offsets * width))](Strided(out.mT), partial, parts)


def _is_paired(x: Tensor) -> bool:
    return HAS_BFLOAT16_DOT and x.dtype == torch.bfloat16


@cache
def _panel_edges(columns: int) -> np.ndarray:
    """The first column of each panel, and the end of the last. They are as few and as even as can be."""
    vectors = cdiv(columns, LANES)
    panels = cdiv(vectors, PANEL_VECTORS)
    return np.arange(panels + 1) * vectors // max(1, panels) * LANES


def _pack(weight: Tensor, is_paired: bool, mirrored: bool) -> Tensor:
    """[K, D, C] as one panel after another, each of them [K, words, its columns]."""
    weight = weight if weight.dtype == torch.bfloat16 else weight.float()
    (offsets, d, c), edges = weight.shape, _panel_edges(weight.shape[1])
    words = cdiv(c, 2) if is_paired else c
    out = weight.new_empty((offsets * words * int(edges[-1]) // LANES, LANES), dtype=torch.float32)
    _pack_kernel[cdiv(d, LANES), max(1, 2048 // max(1, offsets * c))](
        out, Strided(weight.mT), edges, is_paired, mirrored
    )
    return out


@Kernel
def _pack_kernel(task, out, weight, edges, is_paired, mirrored):
    offsets, channels, _ = weight.shape
    words = (channels + 1) // 2 if is_paired else channels
    panel = 0
    for column in range(task.start * LANES, task.stop * LANES, LANES):
        while edges[panel + 1] <= column:
            panel += 1
        vectors = (edges[panel + 1] - edges[panel]) // LANES
        first = (edges[panel] * offsets * words + column - edges[panel]) // LANES
        for word in range(words):
            for k in range(offsets):
                if is_paired:
                    value = rounded(load_strided(weight, k, 2 * word, column))
                    if 2 * word + 1 < channels:
                        value = paired(value, rounded(load_strided(weight, k, 2 * word + 1, column)))
                    else:
                        value = paired(value, splat(0))
                else:
                    value = load_strided(weight, k, word, column)
                store(out, first + ((offsets - 1 - k if mirrored else k) * words + word) * vectors, 0, value)


@helper
def _want(ahead, lines, x, start, stop):
    """Adds the cache lines of `x.flat[start:stop]` to the `lines` addresses in `ahead`, and returns their new count."""
    count = min(_AHEAD - lines, ((stop - start) * x.itemsize + _LINE - 1) // _LINE)
    for line in range(count):
        ahead[lines + line] = np.intp(x.ctypes.data) + start * x.itemsize + line * _LINE
    return lines + max(0, count)


@Kernel
def _multiply_kernel(task, out, x, weights, edges, table, bounds, bias, residual, has_relu, tile, strays):
    """An item is one panel of one tile. For each offset it lists the tile's pairs, and multiplies only those."""
    words, panels, sums = x.shape[1], len(edges) - 1, on_stack(_SUMS, np.float32)
    offsets, steps = table.shape[1] if len(table) else len(bounds) - 1, max(1, (words + _DEPTH - 1) // _DEPTH)
    sources, targets, ahead = on_stack(_TILE, np.int64), on_stack(_TILE, np.int64), on_stack(_AHEAD, np.int64)
    for item in range(task.start, task.stop):
        first, panel = item // panels * tile, item % panels
        rows, left = min(tile, len(out) - first), edges[panel]
        width, entries, highest, lines = edges[panel + 1] - left, at(table, first * offsets), -1, 0
        for entry in range(rows * offsets if len(table) else 0):
            highest = max(highest, entries[entry])
        if highest >= len(x):
            strays[0] = True
            return
        # This panel's share of the next tile's rows. Sorted sites go on to read those that follow the highest so far.
        low, high = panel * tile // panels, (panel + 1) * tile // panels
        unread, pace = highest + 1 if len(table) else first + tile, len(x) / len(out)
        lines = _want(
            ahead, lines, x, (unread + int(low * pace)) * words, min(len(x), unread + int(high * pace)) * words
        )
        low, high = first + tile + low, first + tile + high
        lines = _want(ahead, lines, out, low * out.shape[1], high * out.shape[1])
        lines = _want(ahead, lines, residual, low * residual.shape[1], high * residual.shape[1])
        lines_per_turn = lines // (steps * offsets if len(table) else steps) + 1
        for column in range(0, width, LANES):
            start_value = load(bias, 0, left + column)
            for row in range(rows):
                store(sums, 0, row * width + column, start_value)

        for k in range(offsets):
            count = 0
            if len(table):
                for row in range(rows):
                    source = entries[row * offsets + k]
                    sources[count], targets[count] = source * words, row * width
                    count += source >= 0
            else:
                for row in range(max(first, bounds[k]), min(first + rows, bounds[k + 1])):
                    sources[count], targets[count] = row * words, (row - first) * width
                    count += 1
            for step in range(steps if count else 0):
                start, stop = step * words // steps, (step + 1) * words // steps
                turn = k * steps + step if len(table) else step
                factors = at(weights, left * offsets * words + (k * words + start) * width)
                add_products(
                    sums, targets, at(x, start), sources, count, 1, factors, width, stop - start, width // LANES,
                    ahead, turn * lines_per_turn, min(lines, (turn + 1) * lines_per_turn),
                )  # fmt: skip

        for row in range(rows):
            for column in range(0, width, LANES):
                value = load(sums, 0, row * width + column)
                if len(residual):
                    value += load(residual, first + row, left + column)
                store(out, first + row, left + column, relu(value) if has_relu else value)


@helper
def _gather_words(out, first_word, x, left, right, pairs, side, start, stop, per_word):
    """Columns `left` to `right` of the rows that the pairs from `start` to `stop` name, `per_word` rows in each word."""
    word = first_word
    for pair in range(start, stop, per_word):
        following = min(pair + 1, stop - 1)
        row, other = (pairs[side, pair], pairs[side, following]) if len(pairs) else (pair, following)
        for column in range(left, right, LANES):
            value = load(x, row, column)
            if per_word == 2:
                value = paired(value, load(x, other, column) if following > pair else splat(0))
            store(out, word, column - left, value)
        word += 1


@Kernel
def _outer_kernel(task, partial, grad, x, starts, pairs, parts, least, edges, left, words, right, columns, places):
    """A task is one part of one offset's pairs, for a block of input channels. `words` is `left` as words."""
    offsets, channels, width = len(starts) - 1, x.shape[1], partial.shape[1]
    blocks = (channels + _BLOCK_CHANNELS - 1) // _BLOCK_CHANNELS
    matrix, low = task.number // blocks, task.number % blocks * _BLOCK_CHANNELS
    part, k, high = matrix // offsets, matrix % offsets, min(channels, low + _BLOCK_CHANNELS)
    for row in range(matrix * channels + low, matrix * channels + high):
        for column in range(0, width, LANES):
            store(partial, row, column, splat(0))

    size = max(least, (starts[k + 1] - starts[k] + parts - 1) // parts)
    end = min(starts[k + 1], starts[k] + (part + 1) * size)
    own, per_word = task.thread * _STEP, 2 if HAS_BFLOAT16_DOT and x.itemsize == 2 else 1
    looks_ahead = not len(pairs) or channels * width > 64 * 64  # a narrow convolution finds its rows in the cache
    for start in range(starts[k] + part * size, end, _STEP * per_word):
        stop = min(end, start + _STEP * per_word)
        _gather_words(left, own, x, low, high, pairs, np.intp(0), start, stop, per_word)
        _gather_words(right, own, grad, np.intp(0), width, pairs, np.intp(1), start, stop, per_word)
        ahead, lines, panels = on_stack(_AHEAD, np.int64), 0, len(edges) - 1
        for pair in range(stop, min(end, stop + _STEP * per_word) if looks_ahead else 0):
            source, target = (pairs[0, pair], pairs[1, pair]) if len(pairs) else (pair, pair)
            lines = _want(ahead, lines, x, source * channels + low, source * channels + high)
            lines = _want(ahead, lines, grad, target * grad.shape[1], (target + 1) * grad.shape[1])
        for panel in range(panels):
            add_products(
                at(partial, (matrix * channels + low) * width + edges[panel]), at(places, 0),
                at(words, own * left.shape[1]), at(columns, 0), high - low, left.shape[1],
                at(right, own * right.shape[1] + edges[panel]), right.shape[1],
                (stop - start + per_word - 1) // per_word, (edges[panel + 1] - edges[panel]) // LANES,
                ahead, panel * lines // panels, (panel + 1) * lines // panels,
            )  # fmt: skip


@Kernel
def _add_parts_kernel(task, out, partial, parts):
    offsets, channels, columns = out.shape
    for column in range(0, columns, LANES):
        for k in range(offsets):
            for channel in range(task.start, task.stop):
                total = splat(0)
                for part in range(parts):
                    total += load(partial, (part * offsets + k) * channels + channel, column)
                store_strided(out, k, channel, column, total)
