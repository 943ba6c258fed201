"""The scale of a scan's own fields, and whether it is the one that a model trained on."""

import logging
import re
from collections.abc import Sequence
from math import hypot
from typing import NamedTuple

import numpy as np

from sparsefuse.data.cloud import STORED_TYPES, Cloud, field_name
from sparsefuse.errors import InputError

# Sensors and their software give these on any scale. Every other field is taken to have a unit, or to count something.
_UNCALIBRATED = re.compile("intensit|reflect|remission|amplitude", re.IGNORECASE)
_MIN_POINTS = 100  # with fewer, a scale says nothing
_MAX_GAIN = 2.0  # between two scans that are on the same scale, either way
_MAX_SHIFT = 3.0  # the same between their means, in standard deviations
_MAX_SPREAD = 3.0  # of a scan's deviation over the training data's. A uniform tile may have a far smaller one.
MAX_DEVIATIONS = 8.0  # a standardised field is clipped to this
_log = logging.getLogger(__name__)


class FieldScale(NamedTuple):
    """Of a field's finite values."""

    mean: float
    deviation: float
    points: int = 0


def field_scales(cloud: Cloud) -> dict[str, FieldScale]:
    """The scale of each field that has one value for each point."""
    scales = {}
    for name, values in cloud.attributes.items():
        if name not in STORED_TYPES and values.ndim == 1:
            finite = values[np.isfinite(values)].astype(np.float64)
            scales[name] = FieldScale(finite.mean(), finite.std(), len(finite)) if len(finite) else FieldScale(0, 0)
    return scales


def merged_scales(scales: Sequence[FieldScale]) -> FieldScale:
    """The scale of all their values together."""
    means, deviations, counts = np.array(scales, np.float64).T
    shares = counts / max(1, counts.sum())
    mean = means[counts.argmax()] + shares @ (means - means[counts.argmax()])  # exact for a constant field
    return FieldScale(float(mean), float(np.sqrt(shares @ (deviations**2 + (means - mean) ** 2))), int(counts.sum()))


def training_scale(name: str, scales: Sequence[FieldScale]) -> FieldScale:
    """The scale of the training rooms. Those that are on another than the median room are left out."""
    median = sorted(scales, key=lambda scale: hypot(scale.mean, scale.deviation))[len(scales) // 2]
    return merged_scales([scale for scale in scales if not needs_rescaling(name, scale, median)])


def is_uncalibrated(name: str) -> bool:
    return bool(_UNCALIBRATED.search(name))


def needs_rescaling(name: str, found: FieldScale, trained: FieldScale) -> bool:
    """Whether a field such as intensity is on another scale than in training: 8 bits for 16, say, or with an offset."""
    if not (is_uncalibrated(name) and found.points >= _MIN_POINTS and found.deviation and trained.deviation):
        return False
    gain = hypot(found.mean, found.deviation) / hypot(trained.mean, trained.deviation)
    shift, spread = abs(found.mean - trained.mean) / trained.deviation, found.deviation / trained.deviation
    return not 1 / _MAX_GAIN <= gain <= _MAX_GAIN or shift > _MAX_SHIFT or spread > _MAX_SPREAD


def check_scale(name: str, found: FieldScale, trained: FieldScale, source: str) -> None:
    """Refuses a field that holds nothing, or values unlike any in training. Reports one that will be rescaled."""
    if not trained.deviation or found.mean == trained.mean:  # the field never varied in training
        return
    field, seen = field_name(name), f"{trained.mean:.4g} ± {trained.deviation:.3g}"
    is_constant = not found.deviation and found.points >= _MIN_POINTS
    is_blank = is_constant and (is_uncalibrated(name) or (found.mean == 0 and trained.mean > trained.deviation))
    if is_blank or not found.points:
        raise InputError(
            f"the model needs the field '{field}', which is {f'{found.mean:g}' if found.points else 'NaN'} on every "
            f"point of {source} and was {seen} in training: use a model that does not read it"
        )
    held = f"The field '{field}' of {source} is {found.mean:.4g} ± {found.deviation:.3g}"
    if needs_rescaling(name, found, trained):
        _log.info("%s, and is rescaled to the %s of the training data", held, seen)
    elif found.points >= _MIN_POINTS and abs(found.mean - trained.mean) > MAX_DEVIATIONS * trained.deviation:
        raise InputError(f"{held[0].lower()}{held[1:]}, but was {seen} in training: convert it to that unit")
