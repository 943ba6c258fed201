"""Probabilities for every original point of a room, from a network that sees sampled blocks."""

from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sparsefuse.data import Blocks, Room
from sparsefuse.inference.voter import Voter
from sparsefuse.ops.kdtree import nearest_rows


def room_probabilities(
    voter: Voter, room: Room, region: np.ndarray | None = None, advance: Callable[[float], object] = lambda share: None
) -> Tensor:
    """Float32 [N, classes], in the order of `room.points`. With a `region` [2, 2], only the rows inside it hold.

    The network sees each block at the density it trained on. Every point of the block's core takes the probabilities
    of the nearest sampled point of that core. Where cores overlap, each fades out towards its edge.
    `advance` is told what share of the work each batch was.
    """
    blocks, settings, votes, left = voter.preprocess, voter.settings, None, 1.0
    assert isinstance(blocks, Blocks)
    cover = (
        (block, core, voter.vary(blocks.sample(block), vote, np.random.default_rng(block.seed)))
        for vote in range(settings.votes)
        for block, core in blocks.cover(room, settings.overlap, vote, region)
    )
    while batch := list(islice(cover, settings.batch_size)):
        probabilities = voter.probabilities([sample for _, _, sample in batch], f"room {room.name}")
        votes = torch.zeros(len(room), probabilities.shape[1]) if votes is None else votes
        for (block, core, _), own in zip(batch, probabilities.split([len(b.rows) for b, _, _ in batch]), strict=True):
            coord, sampled = room.take(core)["coord"], np.flatnonzero(block.core)
            nearest = np.full(len(core), -1)
            nearest[np.searchsorted(core, block.rows[sampled])] = sampled
            if (unseen := nearest < 0).any():
                nearest[unseen] = sampled[nearest_rows(room.take(block.rows[sampled])["coord"], coord[unseen], 1)[:, 0]]
            own = own.index_select(0, torch.from_numpy(nearest))
            if settings.overlap:
                inset = (blocks.size / 2 - abs(coord[:, :2] - block.centre)) / (blocks.size * settings.overlap)
                inset = inset.clip(1e-3, 1).astype(np.float32)
                own *= torch.from_numpy(inset[:, :1] * inset[:, 1:])
            votes.index_add_(0, torch.from_numpy(core), own)
        covered = sum(len(core) for _, core, _ in batch) * (1 - settings.overlap) ** 2
        advance(step := min(left, covered / len(room) / settings.votes))
        left -= step
    advance(left)
    assert votes is not None
    return votes.div_(votes.sum(1, keepdim=True))
