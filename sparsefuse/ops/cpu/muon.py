"""Muon's step for all weights in one launch. A task takes one weight from its gradient to its new values.

A weight goes by in slices that hold all of its shorter side: once for the Gram matrix, and once for the step.
"""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, helper, routine, scratch
from sparsefuse.ops.cpu.simd import LANES, fma, load, matrix_at, store
from sparsefuse.ops.cpu.small import add_product, clear, pitch, product, room_for, transpose_into
from sparsefuse.ops.muon import FLOOR, QUINTIC, ROUNDS

_SLICE = 192  # of the longer side


def step(
    _: Tensor,
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    momentum: float,
    decay: float,
    rate: float,
) -> None:
    given = sorted(zip(weights, grads, means, strict=True), key=lambda own: -_work(*_sides(own[0])))
    plain = [[tensor.detach().float().contiguous() for tensor in own] for own in given]
    table = np.array([[*(tensor.data_ptr() for tensor in own), *_sides(own[0])] for own in plain], np.int64)
    side = max(_SLICE, int(table[:, 3:].min(1).max()))
    _step_kernel[len(table), 1](table, scratch(4, room_for(side, side)), float(momentum), float(decay), float(rate))
    for (weight, _, mean), (new_weight, _, new_mean) in zip(given, plain, strict=True):
        if new_weight.data_ptr() != weight.data_ptr() or new_mean.data_ptr() != mean.data_ptr():
            weight.copy_(new_weight), mean.copy_(new_mean)
    torch.autograd.graph.increment_version(weights)


def _sides(weight: Tensor) -> tuple[int, int]:
    return weight.shape[0], weight.numel() // weight.shape[0]


def _work(rows: int, columns: int) -> int:
    short = min(rows, columns)
    return short**2 * (2 * max(rows, columns) + 4 * ROUNDS * short)


@routine
def _look_ahead(out, grad, mean, top, left, momentum, moves_mean):
    """The gradient moved towards its mean, from `[top, left]` on. The first pass moves that mean towards it first."""
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            now, running = load(grad, top + row, left + column), load(mean, top + row, left + column)
            if moves_mean:
                running = fma(now - running, 1 - momentum, running)
                store(mean, top + row, left + column, running)
            store(out, row, column, fma(running - now, momentum, now))


@routine
def _combine(out, top, left, kept, x, added):
    """`out = kept·out + added·x`, from `[top, left]` on."""
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            before = load(out, top + row, left + column) * kept
            store(out, top + row, left + column, fma(load(x, row, column), added, before))


@helper
def _rounds(gram, factor, total, spare):
    """Replaces the Gram matrix by the product of all rounds' factors."""
    origin, (a, b, c) = np.intp(0), QUINTIC
    for number in range(ROUNDS):
        product(factor, gram, gram)
        _combine(factor, origin, origin, c, gram, b)
        for row in range(len(factor)):
            factor[row, row] += a
        if number == ROUNDS - 1:
            product(gram, factor, total)
            return
        product(spare, factor, gram)
        product(gram, spare, factor)
        if number == 0:
            total, factor = factor, total
        else:
            product(spare, factor, total)
            total, spare = spare, total


@Kernel
def _step_kernel(task, table, room, momentum, decay, rate):
    """A row of `table` holds the addresses of a weight, its gradient and its mean, and their rows and columns."""
    own, room, origin = table[task.number], room[task.thread], np.intp(0)
    rows, columns = own[3], own[4]
    weight, grad = matrix_at(own[0], rows, columns, columns, 1), matrix_at(own[1], rows, columns, columns, 1)
    mean = matrix_at(own[2], rows, columns, columns, 1)
    size, length, is_tall = min(rows, columns), max(rows, columns), rows > columns
    gram = matrix_at(room[0], size, size, pitch(size), 1)
    clear(gram)
    for is_first_pass in (True, False):
        for start in range(0, length, _SLICE):
            count, top, left = min(_SLICE, length - start), start * is_tall, start * (not is_tall)
            wide, moved = (
                matrix_at(room[1], size, count, pitch(count), 1),
                matrix_at(room[2], size, count, pitch(count), 1),
            )
            tall = matrix_at(room[3], count, size, pitch(size), 1)
            _look_ahead(tall if is_tall else wide, grad, mean, top, left, momentum, is_first_pass)
            if is_tall:
                transpose_into(wide, tall)
            elif is_first_pass:
                transpose_into(tall, wide)
            if is_first_pass:
                add_product(gram, wide, tall)
                continue
            product(moved, gram, wide)
            if is_tall:
                transpose_into(tall, moved)
            _combine(weight, top, left, decay, tall if is_tall else moved, rate)

        if is_first_pass:
            trace = 0.0
            for row in range(size):
                trace += gram[row, row]
            scale = 1 / (np.sqrt(trace) + FLOOR)
            rate *= -np.sqrt(length) * scale
            _combine(gram, origin, origin, scale * scale, gram, 0.0)
            factor, total = (
                matrix_at(room[1], size, size, pitch(size), 1),
                matrix_at(room[2], size, size, pitch(size), 1),
            )
            _rounds(gram, factor, total, matrix_at(room[3], size, size, pitch(size), 1))
