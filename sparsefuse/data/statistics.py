"""Data set statistics: what is counted and measured in one pass over a split."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sparsefuse.data.cloud import IGNORE, Cloud, check_labels, field_name, partial_label, target_labels
from sparsefuse.data.field_scales import training_scale
from sparsefuse.data.preprocessing import Preprocessing
from sparsefuse.data.room import Room
from sparsefuse.ops.kdtree import nearest_rows


class Statistics(NamedTuple):
    sizes: np.ndarray  # int64 [clouds]: the points of each
    class_counts: np.ndarray  # int64 [classes]: of points, or of shapes that are classified
    scales: dict[str, list[float]]  # the mean and standard deviation of each input field


def measure(
    clouds: Sequence[Cloud],
    preprocess: Preprocessing,
    num_classes: int,
    name_of: Callable[[int], str],
    num_partial: int = 0,
) -> Statistics:
    """Also refuses a cloud that lacks one of the model's inputs, or has a label out of range."""
    sizes, class_counts = np.zeros(len(clouds), np.int64), np.zeros(num_classes, np.int64)
    room_scales = defaultdict(list)
    for number, cloud in enumerate(clouds):
        source = name_of(number)
        preprocess.check(cloud, source)
        sizes[number] = len(cloud)
        for chunk in cloud.chunks() if isinstance(cloud, Room) else [cloud]:
            label = np.ascontiguousarray(target_labels(chunk))
            if num_partial:
                label = np.where(label >= partial_label(num_partial - 1), label.clip(IGNORE), label)
            check_labels(label, num_classes, source)
            class_counts += np.bincount(label + 1, minlength=num_classes + 1)[1:]
        for name, scale in cloud.scales.items() if isinstance(cloud, Room) else ():
            if name in preprocess.inputs.required:
                room_scales[name].append(scale)
    scales = {field_name(name): list(training_scale(name, own)[:2]) for name, own in room_scales.items()}
    return Statistics(sizes, class_counts, scales)


def point_spacing(coord: np.ndarray) -> float:
    """The median distance from a point to its fourth nearest, among the points [N, 3] of one patch; NaN if too few."""
    coord = np.unique(coord - coord[:1], axis=0)
    if len(coord) < 50:
        return float("nan")
    queries = coord[:: max(1, len(coord) // 2000)]
    return float(np.median(np.linalg.norm(coord[nearest_rows(coord, queries, 5)[:, -1]] - queries, axis=1)))
