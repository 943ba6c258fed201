"""What a model returns."""

from math import log
from typing import NamedTuple

from torch import Tensor

from sparsefuse.ops.dispatch import acc_dtype


class Prediction(NamedTuple):
    """A classifier, which has `per_cloud = True`, gives a row for each cloud and not for each point."""

    logits: Tensor  # [N, classes] in input order; its softmax is the predicted probability
    heads: Tensor  # [H, N, classes]: the logits of each supervised head, for the loss

    @classmethod
    def single(cls, logits: Tensor) -> "Prediction":
        logits = logits.to(acc_dtype(logits))
        return cls(logits, logits[None])

    @classmethod
    def average(cls, heads: Tensor) -> "Prediction":
        """The prediction whose probabilities are the mean of the heads'."""
        return cls((by_class(heads).log_softmax(1).logsumexp(0) - log(len(heads))).T.contiguous(), heads)


def by_class(logits: Tensor) -> Tensor:
    """[..., N, classes] as [..., classes, N]. On a CPU, torch's softmax is several times as fast along that axis."""
    return logits.mT.contiguous()
