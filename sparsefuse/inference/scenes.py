"""Which files of a delivery form one scene, and how a large scene is shared out in parts."""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from math import hypot
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsefuse import io
from sparsefuse.data.cloud import field_name
from sparsefuse.data.coordinates import Frame, frame_of
from sparsefuse.data.features import Inputs
from sparsefuse.data.field_scales import is_uncalibrated
from sparsefuse.data.layout import bounds_of
from sparsefuse.io.files import read_stated
from sparsefuse.io.format import Chunking
from sparsefuse.io.scan import as_numbers

MAX_PART_POINTS = 250_000_000  # that are labelled together, which bounds the scratch space and what a stop loses
_FIRST_POINTS = 1000
_MAX_OVERLAP = 1 / 3  # of the smaller file's side. Tiles with buffers overlap by less, and rooms at one origin by more.
_MAX_GAP = 0.1  # of the larger file's length
_MAX_GAIN = 8  # between two files' intensities on one scale. Those of 8, 12 and 16 bits lie further apart.
_FRAME_REACH = 2e5  # metres from a local projection's origin, within which further files take it over


class Outline(NamedTuple):
    """Where a file's points lie."""

    path: Path
    frame: Frame
    bounds: np.ndarray  # [2, 3], in the frame's metres
    points: int
    optional_inputs: tuple[str, ...]  # those of the model that it has
    magnitudes: np.ndarray  # of the fields that the model reads and sensors give on any scale

    @property
    def box(self) -> np.ndarray:
        """The lowest and highest x and y, [2, 2]."""
        return self.bounds[:, :2]


class Scene:
    """Files that adjoin."""

    def __init__(self, files: list[Outline]) -> None:
        self.files, self._boxes = files, np.array([outline.box for outline in files])
        self.span = bounds_of(self._boxes.reshape(-1, 2))  # the lowest and highest x and y

    def neighbors(self, some: Sequence[Outline], reach: float) -> list[Outline]:
        """The other files that come within `reach` metres of one of `some`."""
        is_near = np.any([_overlaps(outline.box, self._boxes).min(1) >= -reach for outline in some], axis=0)
        paths = {outline.path for outline in some}
        return [self.files[number] for number in np.flatnonzero(is_near) if self.files[number].path not in paths]


class Part(NamedTuple):
    """Files of a scene that are labelled together."""

    files: list[Outline]
    scene: Scene


class Surveyor:
    """Outlines files: from its header where a file states true bounds, and else from a pass over its points."""

    def __init__(self, inputs: Inputs, unit: str | None) -> None:
        self.inputs, self.unit = inputs, unit
        self._frames: list[Frame] = []

    def outline(self, path: Path) -> Outline | None:
        """None for a file with no points."""
        fields = [field_name(name) for name in self.inputs.required if is_uncalibrated(name)]
        wanted, stated = [*fields, *map(field_name, self.inputs.optional)], read_stated(path)
        with closing(io.read_chunks(path, Chunking(_FIRST_POINTS if stated else Chunking().points, wanted))) as chunks:
            if (first := next(filter(len, chunks), None)) is None:
                return None
            frame = self._shared(frame_of(first, f"'{path}'", self.unit), first.xyz[:_FIRST_POINTS])
            if stated and not frame.origin and _holds(_bounds(frame, stated.bounds), _bounds(frame, first.xyz)):
                bounds, points = _bounds(frame, stated.bounds), stated.points
            else:
                scans = io.read_chunks(path, Chunking(wanted=())) if stated else chain([first], chunks)
                bounds, points = _measured(frame, scans)
        if not np.isfinite(bounds).all():
            return None
        has = {"color": first.rgb is not None, "normal": first.normals is not None}
        optional = tuple(name for name in self.inputs.optional if has.get(name, first.find(field_name(name))))
        return Outline(
            path, frame, bounds, points, optional, np.array([_magnitude(first.get(name)) for name in fields])
        )

    def _shared(self, frame: Frame, xyz: np.ndarray) -> Frame:
        """An earlier file's frame, if it is of the same system, however that is spelt, and serves these points too."""
        for other in self._frames:
            is_alike = np.allclose(frame[:2], other[:2], equal_nan=True) and bool(frame.origin) == bool(other.origin)
            if is_alike and _is_same_crs(frame.crs, other.crs) and _reaches(other, xyz):
                return other
        self._frames.append(frame)
        return frame


def find_scenes(outlines: Sequence[Outline], reach: float) -> list[Scene]:
    """Joins files that lie within `reach` metres of each other, as long as no two in a scene cover the same ground."""
    kinds: dict[Hashable, list[Outline]] = {}
    for outline in outlines:
        kinds.setdefault((id(outline.frame), outline.optional_inputs), []).append(outline)
    return [Scene(files) for alike in kinds.values() for files in _joined(alike, reach)]


def split_scenes(scenes: Sequence[Scene], ranks: int) -> list[Part]:
    """Parts of at most `MAX_PART_POINTS`, or of one file, and small enough for each of `ranks` processes to get one."""
    total = sum(outline.points for scene in scenes for outline in scene.files)

    def halves(files: list[Outline]) -> Iterator[list[Outline]]:
        if len(files) == 1 or sum(outline.points for outline in files) <= min(MAX_PART_POINTS, total / ranks):
            yield sorted(files, key=lambda outline: outline.path)
            return
        centres = np.array([outline.box.mean(0) for outline in files])
        order = centres[:, np.ptp(centres, axis=0).argmax()].argsort(kind="stable")
        for half in np.array_split(order, 2):
            yield from halves([files[number] for number in half])

    return [Part(files, scene) for scene in scenes for files in halves(scene.files)]


def _joined(outlines: list[Outline], reach: float) -> list[list[Outline]]:
    bounds, magnitudes = np.array([o.bounds for o in outlines]), np.array([o.magnitudes for o in outlines])
    boxes = bounds[:, :, :2]
    sizes, links = np.ptp(boxes, axis=1).max(1), []
    for first, (box, magnitude) in enumerate(zip(boxes, magnitudes, strict=True)):
        is_alike = (np.maximum(magnitudes, magnitude) <= _MAX_GAIN * np.minimum(magnitudes, magnitude)).all(1)
        max_gaps = np.minimum(reach, _MAX_GAP * np.maximum(sizes, sizes[first]))
        adjoins = (_overlaps(bounds[first], bounds).min(1) >= -max_gaps) & ~_covers_same_ground(box, boxes) & is_alike
        links += [(first, int(second)) for second in np.flatnonzero(adjoins[:first])]
    # Where two surveys of one place lie side by side, the files of each tend to share a folder or the start of a name.
    links.sort(key=lambda link: -len(os.path.commonprefix([str(outlines[number].path) for number in link])))  # noqa: RUF071
    scene_of, refused = [[number] for number in range(len(outlines))], set()
    for link in links:
        smaller, larger = sorted((scene_of[number] for number in link), key=len)
        if smaller is larger or (pair := frozenset((smaller[0], larger[0]))) in refused:
            continue
        if any(_covers_same_ground(boxes[number], boxes[larger]).any() for number in smaller):
            refused.add(pair)
            continue
        larger += smaller
        for number in smaller:
            scene_of[number] = larger
    return [[outlines[number] for number in sorted(scene)] for first, scene in enumerate(scene_of) if scene[0] == first]


def _overlaps(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Along each axis, and negative for a gap: [2, D], [M, 2, D] -> [M, D]."""
    return np.minimum(box[1], boxes[:, 1]) - np.maximum(box[0], boxes[:, 0])


def _covers_same_ground(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Bool [M]. Files that both lie around the origin do, as scans in their own scanner's coordinates all would."""
    overlaps, shorter_sides = _overlaps(box, boxes), np.minimum(box[1] - box[0], boxes[:, 1] - boxes[:, 0])
    share_origin = ((np.maximum(box[0], boxes[:, 0]) < 0) & (np.minimum(box[1], boxes[:, 1]) > 0)).all(1)
    return (overlaps >= _MAX_OVERLAP * shorter_sides).all(1) | share_origin


def _bounds(frame: Frame, xyz: np.ndarray) -> np.ndarray:
    coord = frame.to_metres(xyz)
    return bounds_of(coord if np.isfinite(coord).all() else coord[np.isfinite(coord).all(1)])


def _measured(frame: Frame, scans: Iterable[io.Scan]) -> tuple[np.ndarray, int]:
    """The bounds and the number of all their points."""
    bounds, counts = zip(*((_bounds(frame, scan.xyz), len(scan)) for scan in scans), strict=True)
    low, high = np.stack(bounds, axis=1)
    return np.array([low.min(0), high.max(0)]), sum(counts)


def _holds(outer: np.ndarray, inner: np.ndarray) -> bool:
    return bool((outer[0] <= inner[0] + 0.1).all() and (outer[1] >= inner[1] - 0.1).all())


def _magnitude(values: np.ndarray | None) -> float:
    if values is None or (values := as_numbers(values)).dtype.kind not in "fiu":
        return 0.0
    values = np.nan_to_num(values.astype(np.float64))
    return hypot(values.mean(), values.std())


def _reaches(frame: Frame, xyz: np.ndarray) -> bool:
    return not frame.origin or float(np.nanmedian(abs(frame.to_metres(xyz)[:, :2]), axis=0).max()) < _FRAME_REACH


def _is_same_crs(first: str | None, second: str | None) -> bool:
    if first == second or not (first and second):
        return first == second
    from sparsefuse.io.crs import is_same_crs

    return is_same_crs(first, second)
