"""Telling from its density that a scan with no stated unit is not in metres."""

import logging

import numpy as np

from sparsefuse.data.statistics import point_spacing
from sparsefuse.errors import InputError
from sparsefuse.models.checkpoint import Checkpoint

# How many times the training data's usual spacing a scan's may be. Feet that are read as metres give 3.3.
_WARN_RATIO, _REFUSE_RATIO = 2.5, 8
_REFUSE_SPARSEST_RATIO = 2  # the same for its sparsest, where thinning makes that the higher limit
_REFUSE_AT_ONCE_RATIO = 400  # in the first chunk alone, which no order of a file's points explains
_PATCH_POINTS = 20_000
_ADVICE = "give its unit with --unit mm, cm, ft, km or deg, or insist with --unit m"
_log = logging.getLogger(__name__)


class UnitCheck:
    """Compares a scan's spacing, as its chunks arrive, with the one that the model trained on, if that is known."""

    def __init__(self, source: str, checkpoint: Checkpoint) -> None:
        self.source, self.trained = source, checkpoint.spacing or 0.0
        self.sparsest = checkpoint.sparsest_spacing or self.trained
        self.spacing, self.first_count, self.count, self.width = 0.0, 0, 0, 0.0
        self._corners = np.empty((0, 2))

    def add(self, coord: np.ndarray) -> None:
        if not self.count:
            distance = abs(coord[:, :2] - coord[len(coord) // 2, :2]).max(1)
            patch = np.argpartition(distance, _PATCH_POINTS)[:_PATCH_POINTS] if len(coord) > _PATCH_POINTS else ...
            self.spacing, self.first_count = point_spacing(coord[patch]), len(coord)
            if self.trained and self.spacing > _REFUSE_AT_ONCE_RATIO * self.trained:
                raise InputError(f"{self._finding()}: {_ADVICE}")
        self.count += len(coord)
        if self.width < self.trained:  # past that, it no longer matters
            x, y = coord[:, 0], coord[:, 1]
            self._corners = np.r_[self._corners, [[x.min(), y.min()], [x.max(), y.max()]]]
            self.width = float(np.ptp(self._corners, axis=0).max())

    def finish(self) -> None:
        """The first chunk may have been a thin sample of the whole, as in a shuffled file."""
        if not self.count:
            return
        spacing = self.spacing * (self.first_count / self.count) ** 0.5
        if self.trained and spacing > max(_REFUSE_RATIO * self.trained, _REFUSE_SPARSEST_RATIO * self.sparsest):
            raise InputError(f"{self._finding()}: {_ADVICE}")
        if self.count >= 1000 and self.width < self.trained:
            raise InputError(f"{self.source} is only {self.width:.3g} across: {_ADVICE}")
        if self.trained and spacing > max(_WARN_RATIO * self.trained, self.sparsest):
            _log.warning("Expect poorer labels: %s. Either it is that sparse, or it needs a --unit", self._finding())
        else:
            _log.warning("%s states no unit, so metres are assumed", self.source[0].upper() + self.source[1:])

    def _finding(self) -> str:
        return (
            f"the points of {self.source} lie {self.spacing:.3g} apart, and the model trained on {self.trained:.3g} m"
        )
