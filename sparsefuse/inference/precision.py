"""Choosing bfloat16 for a large scan on a CPU, where it gives the labels that float32 does."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch

from sparsefuse.data import Blocks, Room
from sparsefuse.engines import engines_of
from sparsefuse.inference.optimize import Optimized, optimize
from sparsefuse.inference.predictor import Predictor
from sparsefuse.ops.dispatch import has_fast_bfloat16

_PROBES = 8  # windows that are labelled in both types
# What a scan must cover and hold, for the probes to repay their time.
_MIN_WINDOWS, _MIN_POINTS = 100, 1_000_000
_ALLOWED = 0.001  # share of the labels that may differ


def fastest_that_agrees(predictor: Predictor, room: Room) -> Predictor:
    """The predictor in bfloat16 if that is allowed, faster and gives this room the same labels, or else as it is."""
    blocks = cast(Blocks, predictor.preprocess)
    covered_area = len(np.unique(room.cells.runs[0])) * room.cells.cell_size**2
    is_large = covered_area >= _MIN_WINDOWS * blocks.size**2 and len(room) >= _MIN_POINTS
    if not (predictor.may_use_bfloat16 and is_large and torch.device(predictor.device).type == "cpu"):
        return predictor
    model = cast(Optimized, predictor.model).model
    if not (has_fast_bfloat16() and all(torch.bfloat16 in e.dtypes(torch.device("cpu")) for e in engines_of(model))):
        return predictor
    fast = replace(predictor, model=optimize(model, torch.bfloat16))
    return fast if labels_agree(predictor, fast, room) else predictor


def labels_agree(exact: Predictor, fast: Predictor, room: Room) -> bool:
    """On the windows around a few points from across the room, with two standard errors to spare."""
    blocks, differing = cast(Blocks, exact.preprocess), []
    point_ends = room.cells.counts.cumsum()
    for probe in range(_PROBES):
        room = room.remapped()
        spot = room.coord[room.cells.runs[1, point_ends.searchsorted((probe + 0.5) * point_ends[-1] / _PROBES)], :2]
        window = next(blocks.sliding_windows(room, exact.settings.overlap, boxes=np.array([[spot], [spot]])))
        sample = blocks.sample(room, window)
        a, b = (predictor.probabilities([sample], room.name).numpy().argmax(1) for predictor in (exact, fast))
        differing.append((a != b)[window.place_in_core >= 0].mean())
    return bool(np.mean(differing) + 2 * np.std(differing) / _PROBES**0.5 <= _ALLOWED)
