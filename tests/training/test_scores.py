import json

import pytest
import torch
import torch.nn.functional as F

from sparsefuse.cli import main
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


def lovasz_by_its_integral(probability, label):
    """For each class, the mean over all thresholds of the IoU lost if the points with a larger error are wrong."""
    losses = []
    for number in label.unique():
        truth = label == number
        error = (truth.double() - probability[:, number]).abs()
        levels = F.pad(error.sort().values, (1, 0))
        lost = [(error >= level).sum().double() / (truth | (error >= level)).sum() for level in levels[1:]]
        losses.append(levels.diff() @ torch.stack(lost))
    return torch.stack(losses).mean()


@pytest.mark.parametrize("size", [1, 60])
def test_the_lovasz_term_and_its_gradient(size):
    logits, label = torch.randn(size, 5, dtype=torch.float64, requires_grad=True), torch.randint(-1, 4, (size,))
    label[0] = 2
    ours = CrossEntropy(lovasz=1.0)(Prediction.single(logits), label) - F.cross_entropy(logits, label, ignore_index=-1)
    expected = lovasz_by_its_integral(logits.softmax(1)[label >= 0], label[label >= 0])
    close(ours, expected)
    close(*(torch.autograd.grad(value, logits)[0] for value in (ours, expected)))
    assert CrossEntropy(lovasz=1.0)(Prediction.single(logits), torch.full((size,), -1)) == 0


def test_folds_are_pooled_as_if_they_were_scored_together(tmp_path):
    """The second fold has no sofa, and the sofas that it predicts still count against that class."""
    folds = {"a": [[5, 1], [2, 2]], "b": [[6, 4], [0, 0]], "c": [[5, 1], [1, 3]]}
    for name, confusion in folds.items():
        metrics = class_scores(torch.tensor(confusion).numpy(), ["wall", "sofa"])
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.json").write_text(json.dumps(metrics | {"rooms": 2, "coverage": "Scored."}))
    main(["pool", str(tmp_path / "a"), str(tmp_path / "b"), "--json", str(tmp_path / "all.json")])
    pooled = json.loads((tmp_path / "all.json").read_text())
    assert (pooled["miou"], pooled["oa"], pooled["rooms"]) == pytest.approx(((11 / 18 + 2 / 9) / 2, 13 / 20, 4))
    for words, message in ((["a", "c"], "scored the same data"), (["a", "d"], "No such file")):
        with pytest.raises(SystemExit, match=message):
            main(["pool", *(str(tmp_path / word) for word in words)])
