"""Pooling along a neighbour table."""

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import acc_dtype
from sparsefuse.ops.reduce import gather
from sparsefuse.ops.tables import NeighborTable


def gather_pool(feat: Tensor, table: NeighborTable, reduce: str) -> Tensor:
    """The `max`, `sum` or `mean` of the voxels in each window: [V_in, C] -> [V_out, C]. An empty window gives zeros."""
    present = table.rows >= 0
    # A missing neighbour reads a dummy row and is then masked. The dummy rows differ from window to window, because
    # the backward pass adds up the repeats of one row serially.
    dummy_rows = torch.arange(len(present), device=feat.device)[:, None] % max(1, len(feat))
    windows = gather(feat, torch.where(present, table.rows, dummy_rows).flatten()).unflatten(0, present.shape)
    count = present.sum(1, keepdim=True)
    if reduce == "max":
        return torch.where(present[..., None], windows, -torch.inf).max(1).values.masked_fill(count == 0, 0)
    total = torch.where(present[..., None], windows, 0).sum(1, dtype=acc_dtype(feat))
    return (total if reduce == "sum" else total / count.clamp(min=1)).to(feat.dtype)
