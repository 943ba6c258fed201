"""The last layers of a network."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError, require_positive
from sparsefuse.models.prediction import Prediction
from sparsefuse.nn import LinearBlock


class Classifier(nn.Module):
    """An MLP through `widths`, dropout, and a linear layer onto the classes. Its rows may be points or clouds."""

    def __init__(self, widths: Sequence[int], num_classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        require_positive(num_classes=num_classes)
        if not 0 <= dropout < 1:
            raise InputError(f"dropout must be from 0 to below 1, not {dropout}")
        self.hidden = nn.Sequential(*(LinearBlock(*io) for io in pairwise(widths)), nn.Dropout(dropout))
        self.linear = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor | list[Tensor]) -> Prediction:  # [N, widths[0]], or column blocks of it
        return Prediction.single(ops.linear(self.hidden(x), self.linear.weight, self.linear.bias))
