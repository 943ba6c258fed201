import pytest
import torch
import torch.nn.functional as F

from sparsefuse.inference.scores import class_scores
from sparsefuse.models import Prediction
from sparsefuse.training.losses import CrossEntropy
from sparsefuse.training.optimizers import WarmupCosine
from tests.oracles import close


def test_an_absent_class_is_named_and_left_out():
    metrics = class_scores(torch.tensor([[6, 1, 1], [0, 0, 0], [2, 0, 0]]).numpy(), ["wall", "sofa", "door"])
    assert metrics["absent_classes"] == ["sofa"]
    assert metrics["per_class"]["wall"] == {"iou": 0.6, "accuracy": 0.75, "points": 8}
    assert (metrics["miou"], metrics["oa"], metrics["macc"], metrics["points"]) == (0.3, 0.6, 0.375, 10)


def test_the_loss_is_the_sum_over_heads():
    heads, label = torch.randn(4, 50, 5), torch.randint(-1, 5, (50,))
    expected = sum(F.cross_entropy(head, label, ignore_index=-1) for head in heads)
    close(CrossEntropy()(Prediction.average(heads), label), expected)


def test_the_jaccard_term_is_one_minus_miou_for_hard_predictions():
    prediction = Prediction.average(40 * torch.eye(3)[[0, 0, 1, 1, 2]][None])
    label = torch.tensor([0, 0, 0, 1, -1])
    term = CrossEntropy(jaccard=1.0)(prediction, label) - CrossEntropy()(prediction, label)
    assert term.item() == pytest.approx(1 - (2 / 3 + 1 / 2) / 2, abs=1e-4)


def test_a_crop_with_every_label_ignored_has_zero_loss():
    heads = torch.randn(4, 9, 5, requires_grad=True)
    loss = CrossEntropy(jaccard=1.0)(Prediction.average(heads), torch.full((9,), -1))
    loss.backward()
    assert loss.item() == 0 and not heads.grad.any()


def test_warmup_cosine():
    factors = [WarmupCosine(0.1)(step, 10, 100) for step in (0, 50, 100)]
    assert factors == pytest.approx([0.1, 0.5, 0])
