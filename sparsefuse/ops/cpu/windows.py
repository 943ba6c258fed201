"""Square windows of a scan: drawing their points, and adding up their votes.

`coord` [N, 3] is a whole room's, in float32 or float64, and may be a field of a structured array.
"""

import numpy as np

from sparsefuse.ops.cpu.runtime import Kernel, Strided, helper

NUDGE = 1e-4  # metres. Scans are rounded to millimetres, so many points lie on a border; rounding must not decide.
RANK_BITS = np.uint64(24)  # of a key, below its cell

# Odd constants with well-spread bits, for a multiply-and-shift hash.
_MIXERS = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93)))
_TASK_POINTS = 4096


def points_in_window(
    coord: np.ndarray,
    index: np.ndarray,
    candidates: np.ndarray,
    centre: np.ndarray,
    core: float,
    reach: float,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `candidates` within `reach` of `centre` along x and y, whether each is within `core`, and its uint64 hash.

    A hash depends on the point's index and the seed alone.
    """
    rows, is_core, hashes = (
        np.empty_like(candidates),
        np.empty(len(candidates), bool),
        np.empty(len(candidates), np.uint64),
    )
    window, count = np.array([*centre, core, reach], np.float64), np.zeros(1, np.int64)
    _window_kernel.serial(
        rows, is_core, hashes, count, Strided(coord), Strided(index), candidates, window, np.uint64(seed)
    )
    return rows[: count[0]], is_core[: count[0]], hashes[: count[0]]


def rehashed(hashes: np.ndarray) -> np.ndarray:
    """New hashes that do not depend on how the old ones rank."""
    _rehash_kernel.serial(out := np.empty_like(hashes), hashes)
    return out


def cell_keys(coord: np.ndarray, rows: np.ndarray, hashes: np.ndarray, side: float, is_cube: bool) -> np.ndarray:
    """uint64 keys that sort points by their cube, or else their square, of that side, and within it by their hashes.

    Cubes share a key only 8,192 apart across or 16,384 in height.
    """
    grid = np.array([NUDGE, side, 1 / side], coord.dtype)
    _keys_kernel[len(rows), _TASK_POINTS](keys := np.empty_like(hashes), Strided(coord), rows, hashes, grid, is_cube)
    return keys


def local_coordinates(coord: np.ndarray, rows: np.ndarray, centre: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Float32 [2, n, 3]: the place from `centre`, and the distances to the nearer x and y bounds and to the top."""
    out, origin = np.empty((2, len(rows), 3), np.float32), np.array([*centre, 0], coord.dtype)
    _local_kernel[len(rows), _TASK_POINTS](out, Strided(coord), rows, origin, extent.astype(coord.dtype))
    return out


def add_votes(
    votes: np.ndarray, coord: np.ndarray, rows: np.ndarray, probabilities: np.ndarray, sources: np.ndarray,
    centre: np.ndarray, half: float, fade: float,
) -> None:  # fmt: skip
    """`votes[rows] += probabilities[sources]`, fading over the last `fade` metres of a square of half-side `half`."""
    window = np.array([*centre, half, fade], np.float64)
    _votes_kernel[len(rows), _TASK_POINTS](votes, Strided(coord), rows, probabilities, sources, window)


def normalize_rows(votes: np.ndarray) -> np.ndarray:
    """Divides each row by its sum, in place."""
    _normalize_kernel[len(votes), _TASK_POINTS](votes)
    return votes


@helper
def _hashed(value):
    for mixer in (_MIXERS[0], _MIXERS[1]):
        value = (value + _MIXERS[2]) * mixer
        value ^= value >> np.uint64(32)
    return value


@Kernel
def _window_kernel(task, rows, is_core, hashes, count, coord, index, candidates, window, seed):
    """Each point is written, and only one inside is kept, which needs no branch."""
    kept, salt = 0, _hashed(seed)
    for number in range(len(candidates)):
        row = candidates[number]
        distance = max(abs(coord[row, 0] - window[0]), abs(coord[row, 1] - window[1])) - NUDGE
        rows[kept], is_core[kept], hashes[kept] = row, distance <= window[2], _hashed(np.uint64(index[row]) + salt)
        kept += distance <= window[3]
    count[0] = kept


@Kernel
def _rehash_kernel(task, out, hashes):
    for number in range(len(hashes)):
        out[number] = _hashed(hashes[number])


@Kernel
def _keys_kernel(task, keys, coord, rows, hashes, grid, is_cube):
    nudge, side, per_metre = grid[0], grid[1], grid[2]
    for number in range(task.start, task.stop):
        x, y, z = coord[rows[number], 0], coord[rows[number], 1], coord[rows[number], 2]
        if is_cube:
            cell = (int((x + nudge) / side) & 8191) << 27 | (int((y + nudge) / side) & 8191) << 14
            cell, rank = cell | int((z + nudge) / side) & 16383, hashes[number] >> np.uint64(64) - RANK_BITS
        else:
            cell = (int(x * per_metre) & 8191) << 27 | (int(y * per_metre) & 8191) << 14
            rank = hashes[number] >> np.uint64(27)
        keys[number] = np.uint64(cell) << RANK_BITS ^ rank


@Kernel
def _local_kernel(task, out, coord, rows, origin, extent):
    for number in range(task.start, task.stop):
        for axis in range(3):
            value = coord[rows[number], axis]
            out[0, number, axis] = value - origin[axis]
            out[1, number, axis] = min(extent[axis] - value, value) if axis < 2 else extent[axis] - value


@Kernel
def _normalize_kernel(task, votes):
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
