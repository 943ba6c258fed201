"""Windows of a scan: drawing their points, and adding up their votes.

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
    heading: float = 0.0,
) -> tuple[np.ndarray, ...]:
    """The `candidates` within `reach` of `centre` along x and y, whether each is within `core`, its hash and its z.

    Those axes are turned by `heading` radians. A hash is uint64, and depends on the point's index and the seed alone.
    """
    out = [np.empty(len(candidates), dtype) for dtype in (np.int64, bool, np.uint64, np.float64)]
    window, count = (
        np.array([*centre, core, reach, np.cos(heading), np.sin(heading)], np.float64),
        np.zeros(1, np.int64),
    )
    _window_kernel.serial(*out, count, Strided(coord), Strided(index), candidates, window, np.uint64(seed))
    return tuple(values[: count[0]] for values in out)


def rehashed(hashes: np.ndarray) -> np.ndarray:
    """New hashes that do not depend on how the old ones rank."""
    _rehash_kernel.serial(out := np.empty_like(hashes), hashes)
    return out


def cell_keys(
    coord: np.ndarray, rows: np.ndarray, hashes: np.ndarray, corner: np.ndarray, side: float, is_cube: bool
) -> np.ndarray:
    """uint64 keys that sort points by their cube, or else their square, of that side, and within it by their hashes.

    The lattice starts at `corner` [3]. Cubes share a key only 8,192 apart across or 16,384 in height.
    """
    grid = np.array([NUDGE, side, 1 / side, *corner], coord.dtype)
    _keys_kernel[len(rows), _TASK_POINTS](keys := np.empty_like(hashes), Strided(coord), rows, hashes, grid, is_cube)
    return keys


def local_coordinates(coord: np.ndarray, rows: np.ndarray, origin: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Float32 [2, n, 3]: the place from `origin`, and the distances to the nearer x and y `bounds` and to the top."""
    out = np.empty((2, len(rows), 3), np.float32)
    _local_kernel[len(rows), _TASK_POINTS](out, Strided(coord), rows, np.array([origin, *bounds], coord.dtype))
    return out


def add_votes(
    votes: np.ndarray, coord: np.ndarray, rows: np.ndarray, probabilities: np.ndarray, sources: np.ndarray,
    box: np.ndarray,
) -> None:  # fmt: skip
    """`votes[rows] += probabilities[sources]`, fading out towards the sides of a box.

    `box` is float64 [3, 3]: its centre, its half-sides, and over what length it fades along each axis, or 0 for none.
    """
    _votes_kernel[len(rows), _TASK_POINTS](votes, Strided(coord), rows, probabilities, sources, box)


def normalize_rows(votes: np.ndarray) -> np.ndarray:
    """Divides each row by its sum, in place. A row without votes stays zero."""
    _normalize_kernel[len(votes), _TASK_POINTS](votes)
    return votes


@helper
def _hashed(value):
    for mixer in (_MIXERS[0], _MIXERS[1]):
        value = (value + _MIXERS[2]) * mixer
        value ^= value >> np.uint64(32)
    return value


@Kernel
def _window_kernel(task, rows, is_core, hashes, z, count, coord, index, candidates, window, seed):
    """Each point is written, and only one inside is kept, which needs no branch."""
    kept, salt = 0, _hashed(seed)
    cos, sin = window[4], window[5]
    for number in range(len(candidates)):
        row = candidates[number]
        x, y = coord[row, 0] - window[0], coord[row, 1] - window[1]
        distance = max(abs(x * cos + y * sin), abs(y * cos - x * sin)) - NUDGE
        rows[kept], is_core[kept], hashes[kept] = row, distance <= window[2], _hashed(np.uint64(index[row]) + salt)
        z[kept] = coord[row, 2]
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
        row = rows[number]
        x, y, z = coord[row, 0] - grid[3], coord[row, 1] - grid[4], coord[row, 2] - grid[5]
        if is_cube:
            cell = (int((x + nudge) / side) & 8191) << 27 | (int((y + nudge) / side) & 8191) << 14
            cell, rank = cell | int((z + nudge) / side) & 16383, hashes[number] >> np.uint64(64) - RANK_BITS
        else:
            cell = (int(x * per_metre) & 8191) << 27 | (int(y * per_metre) & 8191) << 14
            rank = hashes[number] >> np.uint64(27)
        keys[number] = np.uint64(cell) << RANK_BITS ^ rank


@Kernel
def _local_kernel(task, out, coord, rows, frame):
    """The rows of `frame` are the origin, and the lowest and highest bounds."""
    for number in range(task.start, task.stop):
        for axis in range(3):
            value = coord[rows[number], axis]
            to_high = frame[2, axis] - value
            out[0, number, axis] = value - frame[0, axis]
            out[1, number, axis] = min(to_high, value - frame[1, axis]) if axis < 2 else to_high


@Kernel
def _normalize_kernel(task, votes):
    for row in range(task.start, task.stop):
        total = np.float32(0)
        for column in range(votes.shape[1]):
            total += votes[row, column]
        for column in range(votes.shape[1]):
            votes[row, column] /= total if total else np.float32(1)


@Kernel
def _votes_kernel(task, votes, coord, rows, probabilities, sources, box):
    for number in range(task.start, task.stop):
        row, weight = rows[number], np.float32(1)
        for axis in range(3):
            if box[2, axis]:
                to_side = box[1, axis] - abs(coord[row, axis] - box[0, axis])
                weight *= np.float32(min(max(to_side / box[2, axis], 1e-3), 1))
        for column in range(votes.shape[1]):
            votes[row, column] += weight * probabilities[sources[number], column]
