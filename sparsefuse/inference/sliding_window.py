"""Probabilities for every original point of a room, from a network that sees sampled windows."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from sparsefuse.data import Blocks, Room
from sparsefuse.data.blocks import VERTICAL_OVERLAP, Window
from sparsefuse.inference.predictor import Predictor
from sparsefuse.ops.cpu.neighbors import nearest_neighbors
from sparsefuse.ops.cpu.threads import parallel_map
from sparsefuse.ops.cpu.windows import add_votes, normalize_rows

Progress = Callable[[float], object]  # is told what share of the work has just been done


class _WindowResult(NamedTuple):
    window: Window
    probabilities: np.ndarray  # float32 [n, classes], of the points that the network saw
    nearest: np.ndarray  # int32 [m]: which of those each point of the core takes


def no_progress(share: float) -> None:
    pass


def room_probabilities(
    predictor: Predictor, room: Room, runs: np.ndarray | slice = slice(None), advance: Progress = no_progress
) -> Tensor:
    """Float32 [N, classes], in the room's order. With `runs` of its cell index, only their points' rows are valid.

    The network sees each window at the density it trained on. Every point of the window's core takes the probabilities
    of the nearest sampled point of that core. Where cores overlap, each fades out towards its edge. An isolated point
    gets zeros.
    """
    blocks, settings = cast(Blocks, predictor.preprocess), predictor.settings
    boxes = blocks.occupied_boxes(room, runs)
    windows = (
        (window, vote)
        for vote in range(settings.votes)
        for window in blocks.sliding_windows(room, settings.overlap, vote, boxes)
    )
    batches = batched(windows, settings.batch_size)
    sides = np.array([blocks.size, blocks.size, blocks.height])
    fades = sides * [settings.overlap, settings.overlap, VERTICAL_OVERLAP]
    votes, work_left = None, 1.0
    with closing(parallel_map(partial(_predict_batch, predictor, room), batches, predictor.max_threads)) as results:
        for batch in results:
            for window, probabilities, nearest in batch:
                if votes is None:
                    votes = np.zeros((len(room), probabilities.shape[1]), np.float32)
                box = np.array([[*window.centre, window.level], sides / 2, fades])
                add_votes(votes, room.coord, window.core, probabilities, nearest, box)
            newly_covered = sum(len(result.nearest) for result in batch) * (1 - settings.overlap) ** 2
            advance(share := min(work_left, newly_covered / len(room) / settings.votes))
            work_left -= share
    advance(work_left)
    assert votes is not None
    return torch.from_numpy(normalize_rows(votes))


def _predict_batch(predictor: Predictor, room: Room, batch: Sequence[tuple[Window, int]]) -> list[_WindowResult]:
    blocks = cast(Blocks, predictor.preprocess)
    samples = [
        predictor.test_time_augment(blocks.sample(room, window), vote, np.random.default_rng(window.seed))
        for window, vote in batch
    ]
    probabilities = predictor.probabilities(samples, room.name).split([len(sample) for sample in samples])
    return [
        _WindowResult(window, seen.numpy(), _nearest_seen(room, window))
        for (window, _), seen in zip(batch, probabilities, strict=True)
    ]


def _nearest_seen(room: Room, window: Window) -> np.ndarray:
    """For each point of the core, its own place in the sample, or else that of the nearest core point there."""
    seen = np.flatnonzero(window.place_in_core >= 0)
    nearest = np.full(len(window.core), -1, np.int32)
    nearest[window.place_in_core[seen]] = seen
    if len(unseen := np.flatnonzero(nearest < 0)):
        known, queries = (
            Blocks.local_coordinates(room, window, rows)[0] for rows in (window.rows[seen], window.core[unseen])
        )
        nearest[unseen] = seen[nearest_neighbors(known, queries, 1)[:, 0]]
    return nearest
