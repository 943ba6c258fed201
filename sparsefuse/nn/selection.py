"""APCF's selection unit."""

import torch
from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.nn.blocks import LinearBlock
from sparsefuse.nn.checks import check_features
from sparsefuse.structures import Segments
from sparsefuse.validation import PositiveInt, validated


class SelectionUnit(nn.Module):
    """Concatenates two levels' features and gates their channels per cloud, by squeeze and excitation (APCF eq. 1-4).

    `channels` is the sum of the two widths. The gate's hidden layer has `channels // reduction` units, and at least 8.
    """

    @validated
    def __init__(self, channels: PositiveInt, reduction: PositiveInt = 16) -> None:
        super().__init__()
        self.channels = channels
        hidden = max(8, channels // reduction)
        self.squeeze, self.excite = nn.Linear(channels, hidden), nn.Linear(hidden, channels)
        self.mix = LinearBlock(channels, channels)

    def forward(self, own: Tensor, other: Tensor, clouds: Segments) -> Tensor:
        """Fuses a level's features `own` [N, C] with `other` [N, D], resampled from another level, into [N, C + D]."""
        joint = torch.cat([own, other], 1)  # eq. 1
        check_features(self, joint, self.channels, len(clouds.batch))
        pooled = ops.segment_mean(joint, clouds).to(self.squeeze.weight.dtype)  # eq. 2
        hidden = ops.linear(pooled, self.squeeze.weight, self.squeeze.bias, relu=True)
        logit = ops.linear(hidden, self.excite.weight, self.excite.bias)  # eq. 3, before its sigmoid
        return self.mix(ops.segment_gate(joint, logit, clouds)) + joint  # eq. 4
