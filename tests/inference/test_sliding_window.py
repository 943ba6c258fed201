from itertools import count

import numpy as np
import pytest
import torch

import sparsefuse as sf
from sparsefuse.config import EvaluationSettings
from sparsefuse.data import Blocks, Room
from sparsefuse.data.augment import RandomRotate, RandomScale
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.sliding_window import room_probabilities
from sparsefuse.models import Prediction
from tests.oracles import close


def layered_room():
    """Three well-separated sheets, labelled by height."""
    rng = np.random.default_rng(0)
    label = rng.integers(3, size=30_000)
    return Room.from_arrays("sheets", np.c_[rng.random((30_000, 2)) * [5, 7], label * 2], np.zeros((30_000, 3)), label)


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_every_original_point_is_labelled_from_cores_alone(overlap):
    room, seen = layered_room(), []

    def model(points):
        """Right in a block's core and wrong in its padding."""
        seen.extend(points.offset.diff(prepend=torch.zeros(1)).tolist())
        label = (points.coord[:, 2] / 2).round().long() + (points.coord[:, :2].abs().amax(1) > 1.001)
        return Prediction.average(9 * torch.eye(3)[label % 3][None])

    predicted = room_probabilities(Predictor(model, Blocks(points=600), EvaluationSettings(5, overlap)), room).argmax(1)
    assert predicted.tolist() == room.label.tolist()
    assert set(seen) == {600}


def test_a_diverged_model_is_not_scored():
    with pytest.raises(sf.InputError, match="on sheets is NaN"):
        room_probabilities(
            Predictor(lambda p: Prediction.single(torch.full((len(p), 3), torch.nan)), Blocks()), layered_room()
        )


def test_votes_are_turned_and_noise_is_added_but_labels_stay_in_place():
    room, seen = layered_room(), []

    def model(points):
        seen.append(points.coord)
        return Prediction.single(9 * torch.eye(3)[(points.coord[:, 2] / 2).round().long()])

    settings, augment = EvaluationSettings(votes=3, noise=0.05, batch_size=1), [RandomRotate(), RandomScale(3, 3)]
    probabilities = room_probabilities(Predictor(model, Blocks(size=10, points=900), settings, augment), room)
    assert probabilities.argmax(1).tolist() == room.label.tolist()
    close(probabilities.sum(1), torch.ones(len(room)))
    assert [(coord[:, 2] - (coord[:, 2] / 2).round() * 2).std().item() for coord in seen] == pytest.approx(
        [0.05] * 3, 0.1
    )
    assert seen[0][:, 0].abs().max() < 2.7 < min(coord[:, 0].abs().max() for coord in seen[1:])


def test_overlapping_blocks_leave_no_seam():
    """Every block gives all its points one answer, and neighbouring blocks disagree as far as they can."""
    x = np.linspace(0, 5, 2001)
    room, calls = Room.from_arrays("line", np.c_[x, 0 * x, 0 * x], np.zeros((2001, 3)), 0), count()
    voter = Predictor(
        lambda points: Prediction.single(20 * torch.eye(2)[next(calls) % 2].expand(len(points), 2)),
        Blocks(),
        EvaluationSettings(batch_size=1, overlap=0.25),
    )
    first = room_probabilities(voter, room)[room.index.argsort(), 0]
    assert first.max() > 0.99 and first.min() < 0.01 and first.diff().abs().max() < 0.01
