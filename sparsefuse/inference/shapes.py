"""Probabilities for whole shapes, or for each of their points."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from sparsefuse.data import Shape, Shapes
from sparsefuse.inference.voter import Voter


def shape_probabilities(voter: Voter, shapes: Mapping[int, Shape], per_point: bool) -> Tensor:
    """The mean over the votes: [shapes, classes], or [points, classes] for every original point.

    A shape's key seeds its sample, so its result does not depend on the others.
    """
    preprocess, votes = voter.preprocess, []
    assert isinstance(preprocess, Shapes)
    for vote in range(voter.settings.votes):
        seeded = [(shape, np.random.default_rng([key, vote])) for key, shape in shapes.items()]
        samples = [voter.vary(preprocess.sample(shape, None if per_point else rng), vote, rng) for shape, rng in seeded]
        votes.append(voter.probabilities(samples, f"shape {next(iter(shapes))} or one just after it"))
    return sum(votes[1:], votes[0]) / len(votes)
