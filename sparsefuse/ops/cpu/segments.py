"""Per-cloud (segment) reductions and blends.

A task takes one part of one cloud. The parts depend only on that cloud's size, and not on the rest of the batch.
"""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.groups import check_ptr, check_rows, group, reduce_groups
from sparsefuse.ops.cpu.runtime import Kernel, accumulators, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, at, fma, lane_bits, load, maximum, store
from sparsefuse.ops.segments import sizes

_PARTS_PER_CLOUD = 32
_MIN_PART_ROWS = 512
_ALL_LANES = (1 << LANES) - 1  # the `lane_bits` of a comparison that is true in every lane


def offset_to_batch(out: Tensor, offset: Tensor, _rows: int) -> None:
    _batch_kernel.serial(out, offset)


def cloud_mean(out: Tensor, x: Tensor, rows: Tensor | None, ptr: Tensor) -> None:
    parts = _partial_sums(out)
    _sum_kernel[len(parts), 1](parts, x, _checked_rows(rows, x, ptr), ptr)
    torch.div(_totals(parts)[:, : x.shape[1]], sizes(ptr)[:, None], out=out)


def cloud_argmax(out: Tensor, x: Tensor, ptr: Tensor) -> None:
    check_ptr(ptr, len(x))
    _argmax_kernel[len(out), 1](out.zero_(), torch.full(out.shape, -torch.inf, dtype=torch.float32), x, ptr)


def mix(out: Tensor, a: Tensor, b: Tensor | None, share: Tensor, rows: Tensor | None, ptr: Tensor) -> None:
    if share.shape != (len(ptr) - 1, a.shape[1]) or (b is not None and b.shape[1] != a.shape[1]):
        raise InputError(f"features of shape {list(a.shape)} do not fit what they are mixed with or by")
    sources = _checked_rows(rows, a if b is None else b, ptr)
    check_ptr(ptr, len(a))
    _mix_kernel[len(share) * _PARTS_PER_CLOUD, 1](out, a, or_empty(b, 2, a.dtype), share, sources, ptr)


def mix_backward(
    out: tuple[Tensor, ...], grad: Tensor, mixed: Tensor, b: Tensor | None, share: Tensor, rows: Tensor | None,
    ptr: Tensor,
) -> None:  # fmt: skip
    grad_a, grad_b, moment = out
    parts = _partial_sums(share)
    grad_b_per_row = grad_b if rows is None else torch.empty_like(grad)
    _mix_backward_kernel[len(parts), 1](
        grad_a, or_empty(None if b is None else grad_b_per_row, 2, grad.dtype), parts, grad, mixed,
        or_empty(b, 2, grad.dtype), share, or_empty(rows, 1, torch.int64), ptr,
    )  # fmt: skip
    moment.copy_(_totals(parts)[:, : grad.shape[1]])
    if rows is not None:
        reduce_groups(grad_b, grad_b_per_row, group(rows, len(grad_b)))


def _checked_rows(rows: Tensor | None, x: Tensor, ptr: Tensor) -> Tensor | np.ndarray:
    """Checks that the clouds read only rows that `x` has, and returns the optional `rows` as a kernel argument."""
    check_ptr(ptr, len(x if rows is None else rows))
    if rows is not None:
        check_rows(rows, len(x))
    return or_empty(rows, 1, torch.int64)


def _partial_sums(like: Tensor) -> np.ndarray:
    return accumulators(len(like) * _PARTS_PER_CLOUD, like.shape[1])


def _totals(parts: np.ndarray) -> Tensor:
    return torch.from_numpy(parts.reshape(len(parts) // _PARTS_PER_CLOUD, _PARTS_PER_CLOUD, parts.shape[1]).sum(1))


@helper
def _task_rows(task, ptr):
    """Returns the task's cloud, and the start and stop of its rows."""
    cloud = task.id // _PARTS_PER_CLOUD
    size = max(_MIN_PART_ROWS, (ptr[cloud + 1] - ptr[cloud] + _PARTS_PER_CLOUD - 1) // _PARTS_PER_CLOUD)
    start = ptr[cloud] + task.id % _PARTS_PER_CLOUD * size
    return cloud, start, min(start + size, ptr[cloud + 1])


@Kernel
def _batch_kernel(task, out, offset):
    start = 0
    batch = at(out, 0)
    for cloud in range(len(offset) + 1):
        end = min(offset[cloud], len(out)) if cloud < len(offset) else len(out)
        for row in range(start, end):
            batch[row] = cloud
        start = max(start, end)


@Kernel
def _sum_kernel(task, parts, x, rows, ptr):
    _, start, stop = _task_rows(task, ptr)
    for row in range(start, stop):
        source = rows[row] if len(rows) else row
        for column in range(0, x.shape[1], LANES):
            store(parts, task.id, column, load(parts, task.id, column) + load(x, source, column))


@Kernel
def _argmax_kernel(task, out, best, x, ptr):
    """One pass finds each channel's maximum, and a second, backwards, finds the first row that holds it.

    A NaN counts as the maximum, so that it reaches the output.
    """
    cloud = task.id
    width = x.shape[1]
    for row in range(ptr[cloud], ptr[cloud + 1]):
        for column in range(0, width, LANES):
            store(best, cloud, column, maximum(load(best, cloud, column), load(x, row, column)))
    for row in range(ptr[cloud + 1] - 1, ptr[cloud] - 1, -1):
        for column in range(0, width, LANES):
            value = load(x, row, column)
            is_max = lane_bits(value == load(best, cloud, column))
            is_nan = ~lane_bits(value == value) & _ALL_LANES
            wins = is_max | is_nan
            if wins:
                for lane in range(min(LANES, width - column)):
                    if wins >> lane & 1:
                        out[cloud, column + lane] = row


@Kernel
def _mix_kernel(task, out, a, b, share, rows, ptr):
    cloud, start, stop = _task_rows(task, ptr)
    for row in range(start, stop):
        source = rows[row] if len(rows) else row
        for column in range(0, a.shape[1], LANES):
            weight = load(share, cloud, column)
            mixed = weight * load(a, row, column)
            store(out, row, column, fma(1 - weight, load(b, source, column), mixed) if len(b) else mixed)


@Kernel
def _mix_backward_kernel(task, grad_a, grad_b, parts, grad, mixed, b, share, rows, ptr):
    """`grad_b` has one row for each row of `a`. If `b` was gathered through `rows`, the launcher scatters it back."""
    cloud, start, stop = _task_rows(task, ptr)
    for row in range(start, stop):
        source = rows[row] if len(rows) else row
        for column in range(0, grad.shape[1], LANES):
            weight = load(share, cloud, column)
            upstream = load(grad, row, column)
            difference = load(mixed, row, column)
            if len(b):
                difference -= load(b, source, column)
                store(grad_b, row, column, upstream * (1 - weight))
            store(grad_a, row, column, upstream * weight)
            store(parts, task.id, column, fma(upstream, difference, load(parts, task.id, column)))
