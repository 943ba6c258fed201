"""Telling from its density that a scan with no stated unit is not in metres."""

import logging

import numpy as np

from sparsefuse.data.room import point_spacing
from sparsefuse.errors import InputError

_REFUSED, _DOUBTED = 8, 2.5  # times the spacing in training; feet for metres give 3.3
_HOPELESS = 400  # which no order of a file's points explains
_PATCH = 20_000
_ADVICE = "give its unit with --unit mm, cm, ft or km, or insist with --unit m"
_log = logging.getLogger(__name__)


class UnitCheck:
    """Measures the first points that arrive, [n, 3], against the spacing that the model trained on."""

    def __init__(self, source: str, trained: float, first: np.ndarray) -> None:
        self.source, self.trained, self.count = source, trained, len(first)
        reach = abs(first[:, :2] - first[len(first) // 2, :2]).max(1)
        self.spacing = point_spacing(first[np.argpartition(reach, _PATCH)[:_PATCH]] if len(first) > _PATCH else first)
        if self.spacing > _HOPELESS * trained:
            raise InputError(f"{self._finding()}: {_ADVICE}")

    def finish(self, count: int, extent: np.ndarray) -> None:
        """The first points may have been a thin sample of all `count`, as in a shuffled file."""
        ratio = self.spacing / self.trained * (self.count / count) ** 0.5
        if ratio > _REFUSED:
            raise InputError(f"{self._finding()}: {_ADVICE}")
        if count >= 1000 and extent[:2].max() < self.trained:
            raise InputError(f"{self.source} is only {extent[:2].max():.3g} across. Unless it is in degrees, {_ADVICE}")
        if ratio > _DOUBTED:
            _log.warning("Check the unit: %s. If it is in feet, pass --unit ft", self._finding())

    def _finding(self) -> str:
        return (
            f"the points of {self.source} lie {self.spacing:.3g} apart, and the model trained on {self.trained:.3g} m"
        )
