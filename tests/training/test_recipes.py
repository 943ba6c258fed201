import platform

import numpy as np
import pytest
import torch

import sparsefuse as sf
from sparsefuse.models import Prediction
from sparsefuse.ops.muon import muon_step
from sparsefuse.training.class_weights import class_weights
from sparsefuse.training.losses import CrossEntropy
from sparsefuse.training.muon import Muon
from tests.oracles import close
from tests.training.test_runs import STEADY, train, weights


def orthogonalized(x):
    """The direction of Muon's step for the gradients [B, R, C]."""
    weights = torch.zeros_like(x)
    muon_step([*weights], [*x], [*torch.zeros_like(x)], 0.0, 1.0, max(x.shape[1:]) ** -0.5)
    return -weights


@pytest.mark.parametrize("shape", [(20, 300), (70, 16)])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_the_values(shape, device):
    x = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    left, values, right = torch.linalg.svd(x.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert 0.6 < values.min() < values.max() < 1.25
    close(orthogonalized(x[None].to(device))[0], left * values @ right, 2e-3)


def test_a_gradient_of_low_rank_stays_bounded(device):
    x = torch.stack([torch.randn(96, 2) @ torch.randn(2, 2592), torch.zeros(96, 2592)]).to(device)
    assert torch.linalg.matrix_norm(orthogonalized(x), 2).tolist() == pytest.approx([0.9, 0], abs=0.3)


@pytest.mark.parametrize("size", [1e-15, 1e-24, 1e-40])
def test_a_momentum_that_has_faded_away_takes_no_step(size, device):
    assert orthogonalized(torch.randn(1, 16, 256, device=device) * size).abs().max() < 0.01


@pytest.mark.skipif(platform.machine() != "x86_64", reason="others are not slowed by subnormal numbers")
def test_a_fading_momentum_reaches_zero_and_the_threads_keep_their_subnormals(two_threads):
    """Rounding would hold it at a subnormal value for ever, where each step takes many times as long."""
    weights, grads, means = ([torch.full((16, 32), value) for _ in range(8)] for value in (1.0, 0.0, 1e-37))
    for _ in range(30):
        muon_step(weights, grads, means, 0.9, 1.0, 0.01)
    assert not torch.stack(means).view(torch.int32).any()
    assert (torch.full((1 << 20,), 1e-37) * 1e-3).view(torch.int32).all()


def test_muon_is_adamw_on_narrow_weights_and_ignores_the_layout_of_wide_ones():
    conv = torch.randn(24, 16, 3, 3, 3).to(memory_format=torch.channels_last_3d).requires_grad_()
    ours = [torch.randn(5, 40, requires_grad=True), conv, conv.detach().contiguous().requires_grad_()]
    theirs, start = ours[0].detach().clone().requires_grad_(), conv.detach().clone()
    optimizers = Muon(ours, 0.01, 0.0), torch.optim.AdamW([theirs], 0.01, weight_decay=0.0)
    for _ in range(3):
        ours[0].grad = theirs.grad = torch.randn(5, 40)
        ours[1].grad = ours[2].grad = torch.randn(conv.shape)
        for optimizer in optimizers:
            optimizer.step()
    close(ours[0], theirs), close(ours[1], ours[2])
    assert 0.002 < (conv - start).std() < 0.006


def test_muon_and_frozen_norms_resume_exactly(tmp_path):
    changes = {**STEADY, "optimizer.type": "Muon", "freeze_norms": 0.4, "model.width": 0.25}
    train(tmp_path / "whole", changes)
    train(tmp_path / "parts", {**changes, "trainer.max_steps": 6, "freeze_norms": 0})
    before = sf.load(tmp_path / "parts/last.ckpt")
    train(tmp_path / "parts", changes, resume=True)
    assert all(map(torch.equal, weights(tmp_path / "whole"), weights(tmp_path / "parts")))
    after = sf.load(tmp_path / "parts/last.ckpt")
    assert all(map(torch.equal, before.buffers(), after.buffers()))
    assert not all(map(torch.equal, before.parameters(), after.parameters()))


def test_class_weights():
    counts, classes = np.array([900, 100]), ["ground", "pole"]
    assert class_weights("balanced", classes, counts) == pytest.approx([1 / 1.2, 3 / 1.2])
    assert class_weights({"pole": 4}, classes, counts) == [1, 4]
    with pytest.raises(sf.InputError, match="did you mean 'pole'"):
        class_weights({"poles": 4}, classes, counts)
    with pytest.raises(sf.InputError, match="or 2 numbers"):
        class_weights([1], classes, counts)
    loss = CrossEntropy(weights=[1.0, 4.0])(Prediction.single(torch.zeros(4, 2)), torch.tensor([0, 1, 1, -1]))
    assert loss.item() == pytest.approx(np.log(2) * (1 + 4 + 4) / 3)
