"""Losses."""

from collections.abc import Sequence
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
    With data that has partial labels, it also gets their `partial_labels`, as `LabelledData` describes them.
    """

    def __call__(self, prediction: Prediction, label: Tensor) -> Tensor: ...


@register("loss")
class CrossEntropy(nn.Module):
    """The sum of every head's cross-entropy (PVC section 3.2).

    `jaccard` weighs an added term, one minus the soft IoU of the classes in the batch, which favours rare classes.
    `lovasz` weighs the Lovász-softmax loss (Berman et al.), which has the same aim and is taken on each rank alone.
    `weights` holds one for each class, and `smoothing` moves that share of each label to all classes.
    A point with a partial label adds minus the logarithm of its classes' total probability, unweighted.
    In a distributed run it is the loss of all ranks' batches as one.
    """

    weights: Tensor | None
    allowed: Tensor | None

    def __init__(
        self,
        jaccard: float = 0.0,
        weights: Any = None,
        smoothing: float = 0.0,
        partial_labels: Sequence[Sequence[int]] = (),
        lovasz: float = 0.0,
    ) -> None:
        super().__init__()
        self.jaccard, self.lovasz, self.smoothing = jaccard, lovasz, smoothing
        self.register_buffer("weights", None if weights is None else torch.tensor(weights), persistent=False)
        # For each partial label, its classes, and the first of them again to fill the row.
        width = max(map(len, partial_labels), default=0)
        rows = [[*classes, *[classes[0]] * (width - len(classes))] for classes in partial_labels]
        self.register_buffer("allowed", torch.tensor(rows) if rows else None, persistent=False)

    def forward(self, prediction: Prediction, label: Tensor) -> Tensor:
        heads, is_labelled = by_class(prediction.heads), label != IGNORE
        loss = nn.functional.cross_entropy(
            heads,
            label.clamp(min=IGNORE).expand(len(heads), -1),
            self.weights,
            ignore_index=IGNORE,
            reduction="sum",
            label_smoothing=self.smoothing,
        )
        is_known = is_labelled  # whether a point is known to be in a class or not to be: [N], or [classes, N]
        if self.allowed is not None:
            is_partial, is_allowed = label < IGNORE, self._is_allowed(label, heads.shape[1])
            log_total = heads.log_softmax(1).masked_fill(~is_allowed, -torch.inf).logsumexp(1)
            loss, is_known = loss - (log_total * is_partial).sum(), is_labelled & ~(is_partial & is_allowed)
        loss, count = sum_over_ranks(torch.stack([loss, is_labelled.sum().to(loss.dtype)]))
        loss = loss / count.clamp(min=1)
        if not (self.jaccard or self.lovasz):
            return loss
        probability = by_class(prediction.logits).softmax(0) * is_known
        truth = label == torch.arange(heads.shape[1], device=label.device)[:, None]
        for weight, term in ((self.jaccard, _soft_jaccard), (self.lovasz, _lovasz)):
            loss = loss + weight * term(probability, truth) if weight else loss
        return loss

    def _is_allowed(self, label: Tensor, num_classes: int) -> Tensor:
        """Bool [classes, N]. A point without a partial label gets the classes of the first."""
        assert self.allowed is not None
        table = self.allowed.new_zeros((len(self.allowed), num_classes), dtype=torch.bool).scatter_(
            1, self.allowed, True
        )
        return table.T[:, (IGNORE - 1 - label).clamp(min=0)]


def _soft_jaccard(probability: Tensor, truth: Tensor) -> Tensor:  # [classes, N], bool [classes, N] -> []
    sums = (probability * truth).sum(1), probability.sum(1), truth.sum(1).to(probability.dtype)
    overlap, guessed, true = sum_over_ranks(torch.stack(sums))
    return _mean_of_present(1 - overlap / (guessed + true - overlap).clamp(min=1), true)


def _lovasz(probability: Tensor, truth: Tensor) -> Tensor:  # [classes, N], bool [classes, N] -> []
    """Takes a class's points from the largest error down, and weighs each by the IoU lost if it too is wrong."""
    errors, order = (truth.to(probability.dtype) - probability).abs().sort(dim=1, descending=True, stable=True)
    is_true, true = truth.gather(1, order), truth.sum(1, keepdim=True)
    overlap, union = true - is_true.cumsum(1), true + (~is_true).cumsum(1)
    iou = overlap.to(errors.dtype) / union.clamp(min=1)
    return _mean_of_present((errors * -iou.diff(prepend=iou.new_ones((len(iou), 1)))).sum(1), true[:, 0])


def _mean_of_present(losses: Tensor, counts: Tensor) -> Tensor:  # [classes], [classes] -> []
    is_present = counts > 0
    return (losses * is_present).sum() / is_present.sum().clamp(min=1)
