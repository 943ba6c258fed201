"""Neighbour tables (kernel maps), and the forms of them that convolutions run on."""

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import operator

# A row's neighbour mask is an int32 with a bit for each kernel offset. A convolution with more offsets than this is
# never sorted by mask, and skips no offset.
MASK_BITS = 31


class NeighborTable:
    """A kernel map. `rows`, int32 [V_out, K], is the input row that each output row reads at each offset, or -1."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self._pairs: tuple[Tensor, Tensor] | None = None
        self._order: Tensor | None = None

    def pairs(self) -> tuple[Tensor, Tensor]:
        """The (input row, output row) pairs, int32 [2, K·V], and where each offset's pairs start, int64 [K + 1].

        The pairs are grouped by offset. Columns past the last offset's end are not initialised.
        """
        if self._pairs is None:
            self._pairs = _list_pairs(self.rows)
        return self._pairs

    def order(self) -> Tensor:
        """The order in which a convolution visits the output rows fastest: int64 [V]."""
        if self._order is None:
            self._order = _row_order(self.rows)
        return self._order

    def reversed(self, inputs: int) -> "NeighborTable":
        """The transposed table: for each of `inputs` input rows, the output row that reads it at each offset."""
        return NeighborTable(_reverse_table(self.rows, inputs))


def _allocate_pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    return table.new_empty((2, table.numel())), table.new_empty(table.shape[1] + 1, dtype=torch.int64)


@operator(_allocate_pairs)
def _list_pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    pairs, starts = _allocate_pairs(table)
    offsets, out_rows = (table.T >= 0).nonzero(as_tuple=True)
    pairs[0, : len(out_rows)], pairs[1, : len(out_rows)] = table[out_rows, offsets], out_rows
    return pairs, torch.searchsorted(offsets.contiguous(), torch.arange(len(starts), device=table.device))


@operator(lambda table: table.new_empty(table.shape[0], dtype=torch.int64))
def _row_order(table: Tensor) -> Tensor:
    """Any order gives the same result, so this definition is the identity.

    The Triton kernel sorts rows by neighbour mask, because a tile skips the offsets that none of its rows reads.
    """
    return torch.arange(len(table), device=table.device)


@operator(lambda table, inputs: table.new_empty((inputs, table.shape[1])))
def _reverse_table(table: Tensor, inputs: int) -> Tensor:
    out_rows = torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None].expand_as(table)
    transposed = table.new_full((inputs + 1, table.shape[1]), -1)
    # The remainder sends the missing neighbours (-1) to an extra last row, which is dropped.
    transposed.scatter_(0, table.long().remainder(inputs + 1), out_rows)
    return transposed[:-1]
