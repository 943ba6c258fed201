"""The matrix that moves another's singular values near one, by Newton-Schulz rounds on its Gram matrix."""

import torch
from torch import Tensor

from sparsefuse.ops.dispatch import operator

QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5


@operator(lambda gram: gram.new_empty(gram.shape))
def orthogonalizer(gram: Tensor) -> Tensor:
    """From `x·xᵀ` [B, R, R], where `x` has a norm of at most one, what `x` is to be multiplied by from the left."""
    total = unit = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device).expand_as(gram)
    a, b, c = QUINTIC
    for _ in range(ROUNDS):
        factor = torch.baddbmm(a * unit + b * gram, gram, gram, alpha=c)
        total, gram = factor @ total, factor @ gram @ factor
    return total
