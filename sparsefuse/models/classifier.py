"""The last layers of a network."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import LinearBlock
from sparsefuse.validation import FractionBelowOne, PositiveInt, validated


class Classifier(nn.Module):
    """An MLP with the given `widths`, dropout, and a linear layer that gives logits for each point or cloud."""

    @validated
    def __init__(self, widths: Sequence[int], num_classes: PositiveInt, dropout: FractionBelowOne = 0.0) -> None:
        super().__init__()
        blocks = [LinearBlock(c_in, c_out) for c_in, c_out in pairwise(widths)]
        self.hidden = nn.Sequential(*blocks, nn.Dropout(dropout))
        self.linear = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor | list[Tensor]) -> Prediction:  # [N, widths[0]], or tensors to concatenate into it
        return Prediction.single(ops.linear(self.hidden(x), self.linear.weight, self.linear.bias))
