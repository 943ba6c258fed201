"""Neighbour tables, and the forms of them that convolutions run on."""

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import operator

MASK_BITS = 31  # a kernel with more offsets than this is never sorted by mask, and skips none


class NeighborTable:
    """`rows`, int32 [V_out, K]: the input row that each output row reads at each kernel offset, or -1."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self._pairs: tuple[Tensor, Tensor] | None = None
        self._order: Tensor | None = None

    def pairs(self) -> tuple[Tensor, Tensor]:
        """(input row, output row) of every entry, offset by offset, int32 [2, K·V]; each offset's start, [K + 1]."""
        if self._pairs is None:
            self._pairs = _list_pairs(self.rows)
        return self._pairs

    def order(self) -> Tensor:
        """The order that the output rows are best visited in: int64 [V]."""
        if self._order is None:
            self._order = _row_order(self.rows)
        return self._order

    def reversed(self, inputs: int) -> "NeighborTable":
        """The table from `inputs` input rows back to the outputs."""
        return NeighborTable(_reverse_table(self.rows, inputs))


def _allocate_pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    return table.new_empty((2, table.numel())), table.new_empty(table.shape[1] + 1, dtype=torch.int64)


@operator(_allocate_pairs)
def _list_pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    pairs, starts = _allocate_pairs(table)
    offsets, targets = (table.T >= 0).nonzero(as_tuple=True)
    pairs[0, : len(targets)], pairs[1, : len(targets)] = table[targets, offsets], targets
    return pairs, torch.searchsorted(offsets.contiguous(), torch.arange(len(starts), device=table.device))


@operator(lambda table: table.new_empty(table.shape[0], dtype=torch.int64))
def _row_order(table: Tensor) -> Tensor:
    """Any order is right. Triton's tiles skip the offsets that none of their rows reads, so its kernel sorts them."""
    return torch.arange(len(table), device=table.device)


@operator(lambda table, inputs: table.new_empty((inputs, table.shape[1])))
def _reverse_table(table: Tensor, inputs: int) -> Tensor:
    numbers = torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None].expand_as(table)
    return table.new_full((inputs + 1, table.shape[1]), -1).scatter_(0, table.long().remainder(inputs + 1), numbers)[
        :-1
    ]
