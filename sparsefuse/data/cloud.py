"""The one record that carries points from a file to a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparsefuse.errors import InputError

IGNORE = -1  # the label of a point that is neither trained on nor scored
MAX_CLASSES = 4096

# How the attributes with a fixed meaning are stored. Any other is float32.
STORED_TYPES = {"coord": "<f8", "index": "<i4", "label": "<i2", "category": "<i2", "color": "u1", "normal": "<f2"}


class MissingAttribute(InputError, AttributeError):
    """A cloud was asked for an attribute that it lacks."""


class Cloud:
    """Points with named attributes: arrays with one row for each point, read as `cloud.color` or `cloud["color"]`.

    There is always `coord` [N, 3], in metres. `color` [N, 3], `normal` [N, 3] and `label` [N] are optional, and any
    other name may be added. A reader's cloud holds compact types. A sample, which is what augmentations and features
    get, holds float32, with `color` in 0-1.
    """

    attributes: dict[str, np.ndarray]

    def __init__(self, /, **attributes: np.ndarray) -> None:
        vars(self)["attributes"] = attributes

    @staticmethod
    def from_records(records: np.ndarray) -> "Cloud":
        """Views of a structured array's fields."""
        return Cloud(**{name: records[name] for name in records.dtype.names or ()})

    def to_records(self, **types: str) -> np.ndarray:
        """One structured array, in the stored types unless `types` names others."""
        types = STORED_TYPES | types
        fields = [(name, types.get(name, "<f4"), values.shape[1:]) for name, values in self.attributes.items()]
        records = np.empty(len(self), fields)
        for name, values in self.attributes.items():
            for column in np.ndindex(values.shape[1:]):  # NumPy would loop over a row's few values, which is slower
                records[name][:, *column] = values[:, *column]
        return records

    def take(self, rows: Any) -> "Cloud":
        """A new cloud of those rows, given as numbers, a mask or a slice."""
        return Cloud(**{name: take_rows(values, rows) for name, values in self.attributes.items()})

    def keep(self, rows: Any) -> None:
        """Removes all other rows."""
        self.attributes.update(self.take(rows).attributes)

    def extend(self, other: "Cloud") -> None:
        """Appends the points of another cloud. An attribute that only one of the two has is dropped."""
        vars(self)["attributes"] = concatenate([self, other]).attributes

    def transform(self, matrix: np.ndarray) -> None:
        """Maps each point `p` to `matrix·p`. Normals stay perpendicular to their surfaces."""
        self["coord"] = self.coord @ matrix.T.astype(np.float32)
        if "normal" in self:
            normal = self.normal @ np.linalg.inv(matrix).astype(np.float32)
            self["normal"] = normal / np.maximum(np.linalg.norm(normal, axis=1, keepdims=True), np.float32(1e-12))

    def as_sample(self) -> "Cloud":
        """A copy of a reader's cloud in a sample's types."""
        sample = Cloud(**{name: values.astype(_sample_type(name), "C") for name, values in self.attributes.items()})
        if "color" in sample:
            sample["color"] /= np.float32(255)
        return sample

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.attributes:
            raise MissingAttribute(f"the points have no '{name}', only: {', '.join(self.attributes)}")
        return self.attributes[name]

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self.attributes[name] = values

    def __getattr__(self, name: str) -> np.ndarray:
        if "attributes" not in vars(self):  # while it is unpickled
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, values: Any) -> None:
        self[name] = values

    def __contains__(self, name: str) -> bool:
        return name in self.attributes

    def __len__(self) -> int:
        return len(self.coord)


def take_rows(values: np.ndarray, rows: Any) -> np.ndarray:
    """`values[rows]`. For row numbers, `take` is far faster than indexing."""
    is_numbers = isinstance(rows, np.ndarray) and rows.dtype.kind == "i" and values.flags.c_contiguous
    return values.take(rows, axis=0) if is_numbers else values[rows]


def concatenate(clouds: Sequence[Cloud]) -> Cloud:
    """The points of them all, with the attributes that they all have."""
    names = [name for name in clouds[0].attributes if all(name in cloud for cloud in clouds)]
    return Cloud(**{name: np.concatenate([cloud[name] for cloud in clouds]) for name in names})


def field_attribute(field: str) -> str:
    """The attribute that holds a scan's field. It has the field's name, unless that already means something else."""
    return f"field:{field}" if field in (*STORED_TYPES, "to_bounds") else field


def field_name(attribute: str) -> str:
    """The scan's name for an attribute: the inverse of `field_attribute`."""
    return attribute.removeprefix("field:")


def partial_label(number: int) -> int:
    """The label of a point that is in one of several classes: those at that place in `partial_labels`."""
    return IGNORE - 1 - number


def target_labels(cloud: Cloud) -> np.ndarray:
    """What a model should predict: a label for each point [N], or the category [1] of a shape that has none."""
    return cloud.category[:1] if "category" in cloud and "label" not in cloud else cloud.label


def make_cloud(
    source: str, coord: Any, color: Any = None, label: Any = None, normal: Any = None,
    fields: Mapping[str, Any] | None = None,
) -> Cloud:  # fmt: skip
    """A checked cloud for a reader to return. `source` names it in errors.

    `color` [N, 3] runs to 255, or to 1 if it is floating point and no higher. `label` holds class numbers or -1: [N],
    or one for all points. `fields` are further attributes, [N] or [N, k] each.
    """
    coord = np.asarray(coord)
    count = len(coord) if coord.ndim else 0
    if label is not None and np.ndim(label) == 0:
        label = np.full(count, label)
    given = {"coord": coord, "color": color, "label": label, "normal": normal}
    given |= {field_attribute(name): values for name, values in (fields or {}).items()}
    # Checks and bounds run several times as fast on contiguous columns.
    cloud = Cloud(**{name: np.asarray(values, order="F") for name, values in given.items() if values is not None})
    for name, values in cloud.attributes.items():
        width = {"coord": (3,), "color": (3,), "normal": (3,), "label": ()}.get(name, values.shape[1:2])
        if values.shape != (count, *width) or values.dtype.kind not in "fiub":
            found = f"{values.dtype} {list(values.shape)}"
            raise InputError(f"the {name} of {source} must hold numbers, {[count, *width]}, not {found}")
    check_points(cloud.coord, color := cloud.attributes.get("color"), source)
    if color is not None and color.dtype.kind == "f":
        cloud["color"] = (color * 255 if color.max(initial=0) <= 1 else color).round()
    if label is not None:
        check_labels(cloud.label, MAX_CLASSES, source)
    if normal is not None:
        cloud["normal"] = np.nan_to_num(cloud.normal)
    return cloud


def check_points(coord: np.ndarray, color: np.ndarray | None, source: str) -> None:
    checks = {"a NaN or infinite coordinate": np.isfinite(coord)}
    if color is not None:
        checks["a colour outside 0-255"] = (color >= 0) & (color <= 255)
    for fault, is_valid in checks.items():
        if not is_valid.all():
            raise InputError(f"{source} has {fault} at point {is_valid.all(1).argmin() + 1}")


def check_labels(label: np.ndarray, num_classes: int, source: str) -> None:
    is_valid = (label >= IGNORE) & (label < num_classes)
    if label.dtype.kind == "f":
        is_valid &= label == label.round()
    if not is_valid.all():
        raise InputError(f"{source} has the label {label[~is_valid][0]:g}, outside 0-{num_classes - 1} and {IGNORE}")


def _sample_type(name: str) -> type:
    return np.int64 if name in ("index", "label", "category") else np.float32
