"""Square windows of a scan: drawing their points, and adding up their votes.

`coord` [N, 3] is a whole room's, in float32 or float64, and may be a field of a structured array.
"""

import numpy as np

from sparsefuse.ops.cpu.runtime import Kernel, Strided, helper

NUDGE = 1e-4  # metres. Scans are rounded to millimetres, so many points lie on a border; rounding must not decide.
RANK_BITS = np.uint64(24)  # of a key, below its cell

_MIXERS = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93)))
_POINTS = 4096  # in a task


def column_keys(coord: np.ndarray, corners: np.ndarray, columns: int) -> np.ndarray:
    """`x·columns + y` in a grid of columns between `corners` [2, 2], or in the nearest of them: uint16 [N]."""
    keys, low = np.empty(len(coord), np.uint16), corners[0].astype(coord.dtype)
    scale = (columns / np.maximum((corners[1] - corners[0]).astype(np.float64), 1e-3)).astype(coord.dtype)
    _columns_kernel[len(coord), _POINTS](keys, Strided(coord), low, scale, columns)
    return keys


def draw_lots(
    coord: np.ndarray, ids: np.ndarray, near: np.ndarray, centre: np.ndarray, core: float, reach: float, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of `near` within `reach` of `centre` along x and y, whether each is within `core`, and its uint64 lot.

    A lot depends on the point's id and the seed alone.
    """
    rows, is_core, lots = np.empty_like(near), np.empty(len(near), bool), np.empty(len(near), np.uint64)
    window, count = np.array([*centre, core, reach], np.float64), np.zeros(1, np.int64)
    _lots_kernel.serial(rows, is_core, lots, count, Strided(coord), Strided(ids), near, window, np.uint64(seed))
    return rows[: count[0]], is_core[: count[0]], lots[: count[0]]


def redrawn(lots: np.ndarray) -> np.ndarray:
    """New lots that do not depend on how the old ones rank."""
    _redraw_kernel.serial(out := np.empty_like(lots), lots)
    return out


def cell_keys(coord: np.ndarray, rows: np.ndarray, lots: np.ndarray, side: float, is_cube: bool) -> np.ndarray:
    """uint64 keys that sort points by their cube, or else their square, of that side, and within it by their lots.

    Cubes share a key only 8,192 apart across or 16,384 in height.
    """
    numbers = np.array([NUDGE, side, 1 / side], coord.dtype)
    _keys_kernel[len(rows), _POINTS](keys := np.empty_like(lots), Strided(coord), rows, lots, numbers, is_cube)
    return keys


def local_coordinates(coord: np.ndarray, rows: np.ndarray, centre: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Float32 [2, n, 3]: the place from `centre`, and the distances to the nearer x and y bounds and to the top."""
    out, origin = np.empty((2, len(rows), 3), np.float32), np.array([*centre, 0], coord.dtype)
    _local_kernel[len(rows), _POINTS](out, Strided(coord), rows, origin, extent.astype(coord.dtype))
    return out


def add_votes(
    votes: np.ndarray, coord: np.ndarray, rows: np.ndarray, probabilities: np.ndarray, sources: np.ndarray,
    centre: np.ndarray, half: float, fade: float,
) -> None:  # fmt: skip
    """`votes[rows] += probabilities[sources]`, fading over the last `fade` metres of a square of half-side `half`."""
    window = np.array([*centre, half, fade], np.float64)
    _votes_kernel[len(rows), _POINTS](votes, Strided(coord), rows, probabilities, sources, window)


def as_shares(votes: np.ndarray) -> np.ndarray:
    """Divides each row by its sum, in place."""
    _shares_kernel[len(votes), _POINTS](votes)
    return votes


@helper
def _hashed(value):
    for mixer in (_MIXERS[0], _MIXERS[1]):
        value = (value + _MIXERS[2]) * mixer
        value ^= value >> np.uint64(32)
    return value


@Kernel
def _columns_kernel(task, keys, coord, low, scale, columns):
    for row in range(task.start, task.stop):
        x, y = (coord[row, 0] - low[0]) * scale[0], (coord[row, 1] - low[1]) * scale[1]
        keys[row] = int(min(max(x, 0), columns - 1)) * columns + int(min(max(y, 0), columns - 1))


@Kernel
def _lots_kernel(task, rows, is_core, lots, count, coord, ids, near, window, seed):
    """Each point is written, and only one inside is kept, which needs no branch."""
    kept, salt = 0, _hashed(seed)
    for number in range(len(near)):
        row = near[number]
        distance = max(abs(coord[row, 0] - window[0]), abs(coord[row, 1] - window[1])) - NUDGE
        rows[kept], is_core[kept], lots[kept] = row, distance <= window[2], _hashed(np.uint64(ids[row]) + salt)
        kept += distance <= window[3]
    count[0] = kept


@Kernel
def _redraw_kernel(task, out, lots):
    for number in range(len(lots)):
        out[number] = _hashed(lots[number])


@Kernel
def _keys_kernel(task, keys, coord, rows, lots, numbers, is_cube):
    nudge, side, per_metre = numbers[0], numbers[1], numbers[2]
    for number in range(task.start, task.stop):
        x, y, z = coord[rows[number], 0], coord[rows[number], 1], coord[rows[number], 2]
        if is_cube:
            cell = (int((x + nudge) / side) & 8191) << 27 | (int((y + nudge) / side) & 8191) << 14
            cell, rank = cell | int((z + nudge) / side) & 16383, lots[number] >> np.uint64(64) - RANK_BITS
        else:
            cell = (int(x * per_metre) & 8191) << 27 | (int(y * per_metre) & 8191) << 14
            rank = lots[number] >> np.uint64(27)
        keys[number] = np.uint64(cell) << RANK_BITS ^ rank


@Kernel
def _local_kernel(task, out, coord, rows, origin, extent):
    for number in range(task.start, task.stop):
        for axis in range(3):
            value = coord[rows[number], axis]
            out[0, number, axis] = value - origin[axis]
            out[1, number, axis] = min(extent[axis] - value, value) if axis < 2 else extent[axis] - value


@Kernel
def _shares_kernel(task, votes):
    for row in range(task.start, task.stop):
        total = np.float32(0)
        for column in range(votes.shape[1]):
            total += votes[row, column]
        for column in range(votes.shape[1]):
            votes[row, column] /= total


@Kernel
def _votes_kernel(task, votes, coord, rows, probabilities, sources, window):
    half, fade = window[2], window[3]
    for number in range(task.start, task.stop):
        row, weight = rows[number], np.float32(1)
        for axis in range(2 if fade else 0):
            weight *= np.float32(min(max((half - abs(coord[row, axis] - window[axis])) / fade, 1e-3), 1))
        for column in range(votes.shape[1]):
            votes[row, column] += weight * probabilities[sources[number], column]
