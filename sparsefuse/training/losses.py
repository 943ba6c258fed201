"""Losses."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sparsefuse.data import IGNORE
from sparsefuse.models import Prediction
from sparsefuse.models.prediction import by_class
from sparsefuse.ops.ranks import sum_over_ranks
from sparsefuse.registry import register


class Loss(Protocol):
    """A loss is a `torch.nn.Module` that is built from the config's `loss` section, and returns a scalar.

    It is called with the model's `Prediction` and int64 labels: [N], or [B] for a classifier. The label -1 must not
    count, and a batch of nothing else must give zero. If the section has `weights`, it gets one number for each class.
    """

    def __call__(self, prediction: Prediction, label: Tensor) -> Tensor: ...


@register("loss")
class CrossEntropy(nn.Module):
    """The sum of every head's cross-entropy (PVC section 3.2).

    `jaccard` weighs an added term, one minus the soft IoU of the classes in the batch, which favours rare classes.
    `weights` holds one for each class, and `smoothing` moves that share of each label to all classes.
    In a distributed run it is the loss of all ranks' batches as one.
    """

    weights: Tensor | None

    def __init__(self, jaccard: float = 0.0, weights: Any = None, smoothing: float = 0.0) -> None:
        super().__init__()
        self.jaccard, self.smoothing = jaccard, smoothing
        self.register_buffer("weights", None if weights is None else torch.tensor(weights), persistent=False)

    def forward(self, prediction: Prediction, label: Tensor) -> Tensor:
        heads, is_labelled = by_class(prediction.heads), label != IGNORE
        loss = nn.functional.cross_entropy(
            heads,
            label.expand(len(heads), -1),
            self.weights,
            ignore_index=IGNORE,
            reduction="sum",
            label_smoothing=self.smoothing,
        )
        loss, count = sum_over_ranks(torch.stack([loss, is_labelled.sum().to(loss.dtype)]))
        loss = loss / count.clamp(min=1)
        if not self.jaccard:
            return loss
        probability = by_class(prediction.logits).softmax(0) * is_labelled
        truth = label == torch.arange(heads.shape[1], device=label.device)[:, None]
        sums = (probability * truth).sum(1), probability.sum(1), truth.sum(1).to(probability.dtype)
        overlap, guessed, true = sum_over_ranks(torch.stack(sums))
        iou, present = overlap / (guessed + true - overlap).clamp(min=1), true > 0
        return loss + self.jaccard * ((1 - iou) * present).sum() / present.sum().clamp(min=1)
