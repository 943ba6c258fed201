"""Probabilities for every original point of a room, from a network that sees sampled blocks."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefuse.data import Blocks, Room
from sparsefuse.data.blocks import Block
from sparsefuse.inference.voter import Voter
from sparsefuse.ops.cpu.neighbors import few_nearest
from sparsefuse.ops.cpu.threads import side_by_side
from sparsefuse.ops.cpu.windows import add_votes, as_shares, local_coordinates


class _Window(NamedTuple):
    block: Block
    core: np.ndarray  # int64 [m]: all of the room's rows in the block's core, rising
    vote: int


class _Ballot(NamedTuple):
    window: _Window
    probabilities: np.ndarray  # float32 [n, classes], of the block's points
    sources: np.ndarray  # int32 [m]: which of those each row of the core takes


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
        _Window(block, core, vote)
        for vote in range(settings.votes)
        for block, core in blocks.cover(room, settings.overlap, vote, region)
    )
    batches = iter(lambda: list(islice(cover, settings.batch_size)), [])
    coord, half, fade = room.points["coord"], blocks.size / 2, blocks.size * settings.overlap
    with closing(side_by_side(partial(_ballots, voter, blocks), batches, voter.passes_at_once)) as results:
        for ballots in results:
            for window, probabilities, sources in ballots:
                if votes is None:
                    votes = np.zeros((len(room), probabilities.shape[1]), np.float32)
                add_votes(votes, coord, window.core, probabilities, sources, window.block.centre, half, fade)
            covered = sum(len(ballot.sources) for ballot in ballots) * (1 - settings.overlap) ** 2
            advance(step := min(left, covered / len(room) / settings.votes))
            left -= step
    advance(left)
    assert votes is not None
    return torch.from_numpy(as_shares(votes))


def _ballots(voter: Voter, blocks: Blocks, batch: list[_Window]) -> list[_Ballot]:
    samples = [voter.vary(blocks.sample(block), vote, np.random.default_rng(block.seed)) for block, _, vote in batch]
    probabilities = voter.probabilities(samples, f"room {batch[0].block.room.name}")
    parts = probabilities.split([len(window.block.rows) for window in batch])
    return [_Ballot(window, own.numpy(), _sources(*window[:2])) for window, own in zip(batch, parts, strict=True)]


def _sources(block: Block, core: np.ndarray) -> np.ndarray:
    """For each row of `core`, its own place in the block, or else that of the nearest core point there."""
    sampled = np.flatnonzero(block.core)
    rows = block.rows[sampled]
    places = np.empty(core[-1] - core[0] + 1, np.int32)  # only the pages that hold the core's rows are touched
    places[core - core[0]] = -1
    places[rows - core[0]] = sampled
    sources = places[core - core[0]]
    if len(unseen := np.flatnonzero(sources < 0)):
        known, asked = (
            local_coordinates(block.room.points["coord"], own, block.centre, block.room.extent)[0]
            for own in (rows, core[unseen])
        )
        sources[unseen] = sampled[few_nearest(known, asked, 1)[:, 0]]
    return sources
