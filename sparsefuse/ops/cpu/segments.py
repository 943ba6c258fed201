"""Reductions and blends over clouds. A task takes one part of a cloud, cut by that cloud's own size."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops.cpu.groups import check_clouds, check_rows, group, reduce_groups
from sparsefuse.ops.cpu.runtime import Kernel, helper, or_empty
from sparsefuse.ops.cpu.simd import LANES, at, fma, lane_bits, load, maximum, store, whole_vectors
from sparsefuse.ops.segments import sizes

_PARTS, _LEAST_ROWS = 32, 512


def offset_to_batch(out: Tensor, offset: Tensor, _rows: int) -> None:
    _owners_kernel.serial(out, offset)


def cloud_mean(out: Tensor, x: Tensor, rows: Tensor | None, ptr: Tensor) -> None:
    parts = _partial_sums(out)
    _sum_kernel[len(parts), 1](parts, x, _sources(rows, x, ptr), ptr)
    torch.div(_totals(parts)[:, : x.shape[1]], sizes(ptr)[:, None], out=out)


def cloud_argmax(out: Tensor, x: Tensor, ptr: Tensor) -> None:
    check_clouds(ptr, len(x))
    _argmax_kernel[len(out), 1](out.zero_(), torch.full(out.shape, -torch.inf, dtype=torch.float32), x, ptr)


def mix(out: Tensor, a: Tensor, b: Tensor | None, share: Tensor, rows: Tensor | None, ptr: Tensor) -> None:
    if share.shape != (len(ptr) - 1, a.shape[1]) or (b is not None and b.shape[1] != a.shape[1]):
        raise InputError(f"features of shape {list(a.shape)} do not fit what they are mixed with or by")
    sources = _sources(rows, a if b is None else b, ptr)
    check_clouds(ptr, len(a))
    _mix_kernel[len(share) * _PARTS, 1](out, a, or_empty(b, 2, a.dtype), share, sources, ptr)


def mix_backward(
    out: tuple[Tensor, ...], grad: Tensor, mixed: Tensor, b: Tensor | None, share: Tensor, rows: Tensor | None,
    ptr: Tensor,
) -> None:  # fmt: skip
    (grad_a, grad_b, moment), parts = out, _partial_sums(share)
    for_b = grad_b if rows is None else torch.empty_like(grad)
    _mix_backward_kernel[len(parts), 1](
        grad_a, or_empty(None if b is None else for_b, 2, grad.dtype), parts, grad, mixed, or_empty(b, 2, grad.dtype),
        share, or_empty(rows, 1, torch.int64), ptr,
    )  # fmt: skip
    moment.copy_(_totals(parts)[:, : grad.shape[1]])
    if rows is not None:
        reduce_groups(grad_b, for_b, group(rows, len(grad_b)))


def _sources(rows: Tensor | None, x: Tensor, ptr: Tensor) -> Tensor | np.ndarray:
    """`rows` as a kernel takes them, once it is sure that the clouds read only rows of `x`."""
    check_clouds(ptr, len(x if rows is None else rows))
    if rows is not None:
        check_rows(rows, len(x))
    return or_empty(rows, 1, torch.int64)


def _partial_sums(like: Tensor) -> np.ndarray:
    return np.zeros((len(like) * _PARTS, whole_vectors(like.shape[1])), np.float32)


def _totals(parts: np.ndarray) -> Tensor:
    return torch.from_numpy(parts.reshape(len(parts) // _PARTS, _PARTS, parts.shape[1]).sum(1))


@helper
def _part(task, ptr):
    """The task's cloud, its first row and the one after its last."""
    cloud = task.number // _PARTS
    size = max(_LEAST_ROWS, (ptr[cloud + 1] - ptr[cloud] + _PARTS - 1) // _PARTS)
    start = ptr[cloud] + task.number % _PARTS * size
    return cloud, start, min(start + size, ptr[cloud + 1])


@Kernel
def _owners_kernel(task, out, offset):
    start, batch = 0, at(out, 0)
    for cloud in range(len(offset) + 1):
        end = min(offset[cloud], len(out)) if cloud < len(offset) else len(out)
        for row in range(start, end):
            batch[row] = cloud
        start = max(start, end)


@Kernel
def _sum_kernel(task, parts, x, rows, ptr):
    _, start, stop = _part(task, ptr)
    for row in range(start, stop):
        source = rows[row] if len(rows) else row
        for column in range(0, x.shape[1], LANES):
            store(parts, task.number, column, load(parts, task.number, column) + load(x, source, column))


@Kernel
def _argmax_kernel(task, out, best, x, ptr):
    """One pass finds the maxima, and another the first row that holds each. A NaN wins, so that it shows."""
    cloud, width = task.number, x.shape[1]
    for row in range(ptr[cloud], ptr[cloud + 1]):
        for column in range(0, width, LANES):
            store(best, cloud, column, maximum(load(best, cloud, column), load(x, row, column)))
    for row in range(ptr[cloud + 1] - 1, ptr[cloud] - 1, -1):
        for column in range(0, width, LANES):
            value = load(x, row, column)
            wins = lane_bits(value == load(best, cloud, column)) | ~lane_bits(value == value) & (1 << LANES) - 1
            if wins:
                for lane in range(min(LANES, width - column)):
                    if wins >> lane & 1:
                        out[cloud, column + lane] = row


@Kernel
def _mix_kernel(task, out, a, b, share, rows, ptr):
    cloud, start, stop = _part(task, ptr)
    for row in range(start, stop):
        source = rows[row] if len(rows) else row
        for column in range(0, a.shape[1], LANES):
            weight = load(share, cloud, column)
            mixed = weight * load(a, row, column)
            store(out, row, column, fma(1 - weight, load(b, source, column), mixed) if len(b) else mixed)


@Kernel
def _mix_backward_kernel(task, grad_a, grad_b, parts, grad, mixed, b, share, rows, ptr):
    """`grad_b` gets a row for each of `a`'s."""
    cloud, start, stop = _part(task, ptr)
    for row in range(start, stop):
        source = rows[row] if len(rows) else row
        for column in range(0, grad.shape[1], LANES):
            weight, upstream, gap = load(share, cloud, column), load(grad, row, column), load(mixed, row, column)
            if len(b):
                gap -= load(b, source, column)
                store(grad_b, row, column, upstream * (1 - weight))
            store(grad_a, row, column, upstream * weight)
            store(parts, task.number, column, fma(upstream, gap, load(parts, task.number, column)))
