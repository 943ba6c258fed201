"""Whether bfloat16 gives a scan the labels that float32 does."""

from collections.abc import Iterable

import numpy as np

from sparsefuse.data import Blocks
from sparsefuse.inference.tiles import Tile
from sparsefuse.inference.voter import Voter

PROBES = 8  # windows that are labelled in both types
LEAST_WINDOWS = 150  # that a scan's points must fill, for the probes to repay their time
_ALLOWED = 0.001  # share of the labels that may differ


def labels_agree(exact: Voter, fast: Voter, probes: Iterable[Tile]) -> bool:
    """On one window of each probe, with two standard errors to spare."""
    blocks, shares = exact.preprocess, []
    assert isinstance(blocks, Blocks)
    for room, _, region in probes:
        windows = (block for block, _ in blocks.cover(room, exact.settings.overlap, 0, region))
        block = max(windows, key=lambda block: block.core.sum())
        a, b = (voter.probabilities([blocks.sample(block)], room.name).numpy().argmax(1) for voter in (exact, fast))
        shares.append((a != b)[block.core].mean())
    return bool(np.mean(shares) + 2 * np.std(shares) / len(shares) ** 0.5 <= _ALLOWED)
