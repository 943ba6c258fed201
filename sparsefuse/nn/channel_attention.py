"""Attention between the channels of a cloud."""

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.structures import Segments


class ChannelAttention(nn.Module):
    """Self-attention between the channels of each cloud's features (PVC section 3.2).

    For the n rows X of a cloud it returns `X + γ·X·Aᵀ`, where `A = softmax(XᵀX / n)` by row. The learnt scalar γ starts
    at 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, clouds: Segments) -> Tensor:  # [N, C] -> [N, C]
        attention = ops.segment_gram(x, None, clouds).softmax(-1)
        return x + ops.segment_linear(x, self.gamma * attention, clouds)

    def fold_into(self, weight: Tensor, gram: Tensor) -> Tensor:
        """Returns each cloud's weight `W + γ·W·A`, which applies this module and then the linear layer W.

        `weight` is W [D, C], `gram` is each cloud's `XᵀX / n` [B, C, C], and the result is [B, D, C].
        """
        with torch.autocast(gram.device.type, enabled=False):
            weight = weight.to(gram.dtype).expand(len(gram), -1, -1)
            return torch.baddbmm(weight, self.gamma * weight, gram.softmax(-1))
