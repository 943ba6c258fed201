"""The weight of each class in the loss."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from sparsefuse.errors import InputError, unknown
from sparsefuse.validation import NonNegativeFloat


def class_weights(wanted: Any, classes: Sequence[str], counts: np.ndarray) -> list[float] | None:
    """`loss.weights` as a list. `balanced` is one over the root of a class's count, scaled to a mean of one a point."""
    if wanted is None:
        return None
    if wanted == "balanced":
        weights = np.maximum(counts, counts.sum() * 1e-4) ** -0.5
        return (weights * counts.sum() / (weights @ counts)).tolist()
    if isinstance(wanted, Mapping):
        if unknown_names := set(wanted) - set(classes):
            raise unknown("class in loss.weights", unknown_names.pop(), classes)
        wanted = [wanted.get(name, 1) for name in classes]
    with suppress(ValidationError):
        if len(given := TypeAdapter(list[NonNegativeFloat]).validate_python(wanted)) == len(classes):
            return given
    raise InputError(f"loss.weights must be 'balanced', a dict by class or {len(classes)} numbers, not {wanted!r}")
