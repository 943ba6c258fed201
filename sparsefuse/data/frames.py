"""Robust estimates of the ground, the floors and the walls' heading in one sample."""

import numpy as np

from sparsefuse.ops.cpu.features import heights_above_lowest, projection_peaks

_TREND_CELL = 2.5  # metres. The trend is fitted to the lowest point of each such square.
_TREND_QUANTILE = 0.2  # the share of those points that it leaves below itself
_TREND_ROUNDS = 6
_BENDING_COST = 0.1
_STOREY_BIN = 0.05  # metres
_EMPTY_SHARE = 0.05  # of the median bin's points, below which a bin counts as empty
_MIN_GAP_BINS = 2
_HEADING_POINTS = 2000
# Each round of the search: its reach either way and its step, in degrees, and the width of a bin in metres.
_HEADING_SEARCH = ((45, 1.5, 0.06), (6, 0.75, 0.02), (0.6, 0.15, 0.015))


def terrain_trend(coord: np.ndarray) -> np.ndarray:
    """The height [N] of a quadratic surface under the points [N, 3], by quantile regression.

    That lets neither roofs nor a few low points pull it far. Adding a plane to the points adds it to the surface.
    """
    lowest = np.flatnonzero(heights_above_lowest(coord, _TREND_CELL, 32, (0,))[:, 0] == 0)
    centre = coord[lowest, :2].mean(0)
    radius = max(_TREND_CELL, abs(coord[lowest, :2] - centre).max())
    x, y = (coord[:, 0] - centre[0]) / radius, (coord[:, 1] - centre[1]) / radius
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y])
    design, z = terms[:, lowest].astype(np.float64), coord[lowest, 2]
    penalty, weights = np.diag([0, 1e-6, 1e-6, *[_BENDING_COST] * 3]), np.ones(len(z))
    for _ in range(_TREND_ROUNDS):  # iteratively reweighted least squares
        weighted = design * weights
        coefficients = np.linalg.solve(weighted @ design.T + penalty, weighted @ z)
        residual = z - coefficients @ design
        weights = np.where(residual > 0, _TREND_QUANTILE, 1 - _TREND_QUANTILE) / abs(residual).clip(0.05)
    return coefficients.astype(np.float32) @ terms


def wall_heading(coord: np.ndarray) -> float:
    """The angle, in radians and within about 45° of the axes, that most walls among the points [N, 3] follow."""
    xy, heading = coord[:: 1 + len(coord) // _HEADING_POINTS, :2] - coord[0, :2], 0.0
    for reach, step, bin_size in _HEADING_SEARCH:
        headings = heading + np.radians(np.arange(-reach, reach + step / 2, step))
        heading = float(headings[projection_peaks(xy, headings, bin_size).argmax()])
    return heading


def within_storey(z: np.ndarray) -> np.ndarray:
    """Each point's distance to the bottom and to the top of its storey: [N] -> [N, 2].

    A storey is a stretch of heights between two that are all but empty, as the inside of a floor slab is.
    """
    bins, inverse, counts = np.unique(np.floor(z / _STOREY_BIN), return_inverse=True, return_counts=True)
    full = bins[counts >= _EMPTY_SHARE * np.median(counts)]
    breaks = np.flatnonzero(np.diff(full) > _MIN_GAP_BINS)
    bottoms, tops = full[np.r_[0, breaks + 1]], full[np.r_[breaks, -1]]
    storey = ((tops[:-1] + bottoms[1:]) / 2).searchsorted(bins)[inverse]
    middles = (np.column_stack([bottoms, tops]) + 0.5) * _STOREY_BIN
    return abs(z[:, None] - middles[storey]).astype(np.float32)
