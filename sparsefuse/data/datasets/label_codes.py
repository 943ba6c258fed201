"""What the values of a scan's label field mean, in a data set as a whole and in each of its surveys."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from annotated_types import Interval

from sparsefuse.data.cloud import IGNORE, partial_label
from sparsefuse.errors import InputError, unknown

LabelValue = Annotated[int, Interval(gt=-(2**31), lt=2**31)]
Values = LabelValue | Sequence[LabelValue]
Ignored = LabelValue | Literal["rest"] | Sequence[LabelValue | Literal["rest"]]


class LabelCodes(NamedTuple):
    labels: dict[int, int]  # for each value: a class number, `IGNORE` or a partial label
    ignores_rest: bool

    @classmethod
    def of(cls, groups: Sequence[tuple[int, Ignored]], where: str) -> "LabelCodes":
        """From labels with their values. `where` names the config's keys in an error."""
        labels: dict[int, int] = {}
        ignores_rest = False
        for label, values in groups:
            for value in as_list(values):
                if value == "rest" and label != IGNORE:
                    raise InputError(f"in {where}, only `ignore` can take 'rest'")
                if value == "rest":
                    ignores_rest = True
                elif labels.setdefault(value, label) != label:
                    raise InputError(f"the value {value} is in two places among {where}")
        return cls(labels, ignores_rest)

    def is_unknown(self, value: float) -> bool:
        return not self.ignores_rest and value == value and value not in self.labels  # NaN is ignored

    def to_labels(self, values: np.ndarray) -> np.ndarray | None:
        """int16 [N], or None if a value is unknown."""
        distinct, inverse = np.unique(values, return_inverse=True)
        if any(map(self.is_unknown, distinct.tolist())):
            return None
        return np.array([self.labels.get(value, IGNORE) for value in distinct.tolist()], np.int16)[inverse]


def as_list(values: Ignored) -> list:
    return [values] if isinstance(values, int | str) else list(values)


def survey_codes(
    surveys: Mapping[str, Mapping[str, Ignored]], classes: Sequence[str]
) -> tuple[dict[str, LabelCodes], list[list[int]]]:
    """Each survey's codes, and the classes that each partial label among them allows."""
    partial_labels: list[list[int]] = []

    def label_of(key: str, where: str) -> int:
        if key == "ignore" and key not in classes:
            return IGNORE
        if len(allowed := _allowed_classes(key, classes, where)) == 1:
            return allowed[0]
        if allowed not in partial_labels:
            partial_labels.append(allowed)
        return partial_label(partial_labels.index(allowed))

    codes = {}
    for name, groups in surveys.items():
        where = f"data.surveys.{name}"
        codes[name] = LabelCodes.of([(label_of(key, where), values) for key, values in groups.items()], where)
    return codes, partial_labels


def _allowed_classes(key: str, classes: Sequence[str], where: str) -> list[int]:
    """For `a`, `a or b`, `not a` and `not a or b`, which is neither."""
    if key in classes:
        return [classes.index(key)]
    names = key.removeprefix("not ").split(" or ")
    if wrong := [name for name in names if name not in classes]:
        raise unknown(f"class in {where}", wrong[0], classes)
    if not (allowed := [n for n, name in enumerate(classes) if (name in names) != key.startswith("not ")]):
        raise InputError(f"'{key}' in {where} allows no class")
    return allowed
