"""APCF's selection unit."""

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import require_positive
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.checks import check_features
from sparsefuse.structures import Segments


class SelectionUnit(nn.Module):
    """Gates the channels of two levels' features, for each cloud (APCF eq. 1-4). `channels` is their joint width."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        require_positive(channels=channels, reduction=reduction)
        self.channels, hidden = channels, max(8, channels // reduction)
        self.squeeze, self.excite = nn.Linear(channels, hidden), nn.Linear(hidden, channels)
        self.mix = LinearBlock(channels, channels)

    def forward(self, own: Tensor, other: Tensor, clouds: Segments) -> Tensor:  # [N, C], [N, D] -> [N, C + D]
        joint = torch.cat([own, other], 1)  # eq. 1
        check_features(self, joint, self.channels, len(clouds.batch))
        pooled = ops.segment_mean(joint, clouds).to(self.squeeze.weight.dtype)  # eq. 2
        hidden = ops.linear(pooled, self.squeeze.weight, self.squeeze.bias, relu=True)
        logit = ops.linear(hidden, self.excite.weight, self.excite.bias)  # eq. 3, ahead of its sigmoid
        return self.mix(ops.segment_gate(joint, logit, clouds)) + joint  # eq. 4
