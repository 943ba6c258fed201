"""Neighbour tables, and the forms of them that convolutions run on."""

import numpy as np
import torch
from torch import Tensor

from sparsefuse.ops.dispatch import operator, uses_kernels

MASK_BITS = 31  # a kernel with more offsets than this is never sorted by mask, and skips none


class NeighborTable:
    """`rows`, int32 [V_out, K]: the input row that each output row reads at each kernel offset, or -1."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self._pairs: tuple[Tensor, Tensor] | None = None
        self._order: Tensor | None = None

    def pairs(self) -> tuple[Tensor, Tensor]:
        """(input row, output row) of every entry, offset by offset, [2, K·V]; each offset's start, [K + 1]."""
        if self._pairs is None:
            self._pairs = _list_pairs(self.rows)
        return self._pairs

    def order(self) -> Tensor:
        """The output rows sorted by which offsets they read, so that a tile of them can skip the rest: int64 [V]."""
        if self._order is None:
            self._order = _offset_masks(self.rows).argsort(stable=True)
        return self._order

    def reversed(self, inputs: int) -> "NeighborTable":
        """The table from `inputs` input rows back to the outputs."""
        outputs, k = self.rows.shape
        numbers = torch.arange(outputs, dtype=torch.int32, device=self.rows.device)[:, None].expand(-1, k)
        return NeighborTable(self.rows.new_full((inputs + 1, k), -1).scatter_(0, self.rows.long() + 1, numbers)[1:])


def _allocate_pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.int32 if uses_kernels(table) else torch.int64  # index_add is three times as slow with int32
    return table.new_empty((2, table.numel()), dtype=dtype), table.new_empty(table.shape[1] + 1, dtype=torch.int64)


@operator(_allocate_pairs)
def _list_pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    pairs, starts = _allocate_pairs(table)
    host, ends = pairs.cpu().numpy(), [0]  # NumPy finds the entries of a mask far faster
    for column in table.T.cpu().numpy():
        targets = np.flatnonzero(column >= 0)
        ends.append(ends[-1] + len(targets))
        host[0, ends[-2] : ends[-1]], host[1, ends[-2] : ends[-1]] = column.take(targets), targets
    pairs, starts = torch.from_numpy(host).to(table.device), starts.new_tensor(ends)
    return pairs, starts


@operator(lambda table: table.new_empty(table.shape[0]))
def _offset_masks(table: Tensor) -> Tensor:
    return ((table >= 0) << torch.arange(table.shape[1], device=table.device)).sum(1).int()
