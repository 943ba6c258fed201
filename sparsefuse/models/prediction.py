"""What a model returns."""

from math import log
from typing import NamedTuple

from torch import Tensor

from sparsefuse.ops.dispatch import acc_dtype


class Prediction(NamedTuple):
    """The output of a model: `logits` [N, classes] to predict from, and `heads` [H, N, classes] for the loss.

    A classifier, which has `per_cloud = True`, gives a row for each cloud and not for each point.
    """

    logits: Tensor  # [N, classes] in input order; its softmax is the predicted probability
    heads: Tensor  # [H, N, classes]: the logits of each supervised head, for the loss

    @classmethod
    def single(cls, logits: Tensor) -> "Prediction":
        """Makes the prediction of a model with one head, from its logits [N, classes]."""
        logits = logits.to(acc_dtype(logits))
        return cls(logits, logits[None])

    @classmethod
    def average(cls, heads: Tensor) -> "Prediction":
        """Makes the prediction whose probabilities are the mean of those of `heads` [H, N, classes]."""
        log_mean_probability = by_class(heads).log_softmax(1).logsumexp(0) - log(len(heads))
        return cls(log_mean_probability.T.contiguous(), heads)


def by_class(logits: Tensor) -> Tensor:
    """Transposes [..., N, classes] to [..., classes, N], where torch's CPU softmax is several times as fast."""
    return logits.mT.contiguous()
