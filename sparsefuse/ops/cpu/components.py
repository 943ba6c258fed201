"""Connected components of voxels, by union-find."""

import numpy as np
from torch import Tensor

from sparsefuse.ops.cpu.runtime import Kernel, helper


def connected_components(table: Tensor) -> np.ndarray:
    """The first row of each voxel's component, int64 [V], from a submanifold neighbour table [V, K]."""
    parents = np.arange(len(table))
    _components_kernel.serial(parents, table)
    return parents


@helper
def _root(parents, row):
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row


@Kernel
def _components_kernel(task, parents, table):
    """The table is symmetric, so the first half of its offsets holds every edge."""
    for row in range(len(table)):
        for offset in range(table.shape[1] // 2):
            if table[row, offset] >= 0:
                a, b = _root(parents, row), _root(parents, np.int64(table[row, offset]))
                parents[max(a, b)] = min(a, b)
    for row in range(len(table)):
        parents[row] = _root(parents, row)
