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
    coord: np.ndarray, candidates: np.ndarray, centre: np.ndarray, core: float, reach: float, heading: float = 0.0
) -> tuple[np.ndarray, ...]:
    """The `candidates` within `reach` of `centre` along x and y, whether each is within `core`, and its z.

    Those axes are turned by `heading` radians.
    """
    out = [np.empty(len(candidates), dtype) for dtype in (np.int64, bool, np.float64)]
    window = np.array([*centre, core, reach, np.cos(heading), np.sin(heading)], np.float64)
    _window_kernel.serial(*out, count := np.zeros(1, np.int64), Strided(coord), candidates, window)
    return tuple(values[: count[0]] for values in out)


def point_hashes(coord: np.ndarray, rows: np.ndarray, corner: np.ndarray, seed: int) -> np.ndarray:
    """A uint64 for each row that depends on the seed, and on its place from `corner` [3] to a tenth of a millimetre."""
    hashes = np.empty(len(rows), np.uint64)
    _hash_kernel[len(rows), _TASK_POINTS](hashes, Strided(coord), rows, corner.astype(np.float64), np.uint64(seed))
    return hashes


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
def _window_kernel(task, rows, is_core, z, count, coord, candidates, window):
    """Each point is written, and only one inside is kept, which needs no branch."""
    kept, cos, sin = 0, window[4], window[5]
    for number in range(len(candidates)):
        row = candidates[number]
        x, y = coord[row, 0] - window[0], coord[row, 1] - window[1]
        distance = max(abs(x * cos + y * sin), abs(y * cos - x * sin)) - NUDGE
        rows[kept], is_core[kept], z[kept] = row, distance <= window[2], coord[row, 2]
        kept += distance <= window[3]
    count[0] = kept


@Kernel
def _hash_kernel(task, hashes, coord, rows, corner, seed):
    salt = _hashed(seed)
    for number in range(task.start, task.stop):
        key = 0
        for axis in range(3):  # the odd offset keeps coordinates that were rounded to a decimal grid off the borders
            key = (key << 21) ^ int((coord[rows[number], axis] - corner[axis]) * 1e4 + 0.37)
        hashes[number] = _hashed(np.uint64(key) + salt)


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
