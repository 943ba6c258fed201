"""A scan in memory, whatever its format."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import nan
from typing import Any

import numpy as np

from sparsefuse.errors import InputError, unknown

MAX_POINTS = 2**31 - 1
UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048, "us-ft": 1200 / 3937, "in": 0.0254}
_COLORS = [("red", "green", "blue"), ("r", "g", "b"), ("diffusered", "diffusegreen", "diffuseblue"), ("rf", "gf", "bf")]
_NORMALS = [("nx", "ny", "nz"), ("normalx", "normaly", "normalz")]
_DEGREES = ("lon", "long", "lng", "longitude"), ("lat", "latitude")
_AXES = [
    (axis, *(form.format(axis) for form in ("p{}", "pos{}", "position{}", "point{}", "coord{}", "{}coord")), *words)
    for axis, *words in (
        ("x", "easting", "east", "e", *_DEGREES[0]),
        ("y", "northing", "north", "n", *_DEGREES[1]),
        ("z", "elevation", "height", "h", "altitude", "alt"),
    )
]
_WITH_UNIT = re.compile(r"(.*?)\s*[(\[](.+)[)\]]")


@dataclass
class Scan:
    """Points in the file's order and units. A row with a NaN coordinate keeps its place."""

    xyz: np.ndarray  # float64 [N, 3]
    rgb: np.ndarray | None = None  # uint8 [N, 3]
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # each [N] or [N, k]
    unit: tuple[float, float] | None = None  # metres in a horizontal and a vertical unit, if stated; NaN for degrees
    crs: str | None = None  # WKT
    stored_rgb: np.ndarray | None = None  # the file's own colour values, at their own depth
    layout: Any = None  # what else its format needs to write the file back as it was
    doubt: str = ""  # why unnamed columns were not taken for colour
    color_peak: float | None = None  # in a chunk of a file: the whole file's highest colour value, which sets its depth
    height_unit: float | None = None  # metres in a unit of z, if the file states that apart from the horizontal one

    def __post_init__(self) -> None:
        self.xyz = np.asarray(self.xyz, np.float64)
        if self.xyz.ndim != 2 or self.xyz.shape[1] != 3:
            raise InputError(f"xyz must be [N, 3], not {list(self.xyz.shape)}")
        if self.rgb is not None:
            if np.shape(self.rgb) != self.xyz.shape:
                raise InputError(f"rgb must be [{len(self)}, 3] to match xyz, not {list(np.shape(self.rgb))}")
            self.rgb = to_rgb(np.asarray(self.rgb), self.color_peak)
        self.fields = {name: np.asarray(values) for name, values in self.fields.items()}
        for name, values in self.fields.items():
            if values.shape[:1] != (len(self),):
                raise InputError(f"the field '{name}' must have {len(self)} rows, not the shape {list(values.shape)}")

    @classmethod
    def from_columns(cls, columns: Mapping[str, np.ndarray], **rest: Any) -> "Scan":
        """Finds the coordinates and the colour by name. The other columns are fields, less any `scalar_` prefix."""
        names = {_key(name): name for name in reversed(list(columns))}
        axes = [next((names[alias] for alias in aliases if alias in names), "") for aliases in _AXES]
        if not all(axes):
            raise InputError(f"it has no x, y and z columns, only: {', '.join(columns) or 'none'}")
        colors = next(([names[key] for key in keys] for keys in _COLORS if set(keys) <= set(names)), [])
        for name in (*axes, *colors):
            if columns[name].dtype.kind not in "fiu" or columns[name].ndim != 1:
                raise InputError(f"its column '{name}' must hold plain numbers, not {columns[name][:3].tolist()}")
        fields = {}
        for name, values in columns.items():
            if name not in (*axes, *colors):
                short = name.removeprefix("scalar_")
                fields[name if short in columns else short] = values
        stored = np.column_stack([columns[name] for name in colors]) if colors else None
        horizontal, _, height = (
            UNITS.get(found[2].lower()) if (found := _WITH_UNIT.fullmatch(name)) else None for name in axes
        )
        unit = (horizontal, height or horizontal) if horizontal else None
        rest = {"unit": (nan, height or 1.0) if _key(axes[0]) in _DEGREES[0] else unit, "height_unit": height} | rest
        return cls(np.column_stack([columns[name] for name in axes]), stored, fields, stored_rgb=stored, **rest)

    def find(self, name: str) -> str | None:
        """The scan's own spelling of a field's name, or None if it has no such field."""
        return match(name, self.fields)

    def get(self, name: str) -> np.ndarray | None:
        """The field of that name in any spelling, or None."""
        return self.values(name) if self.find(name) else None

    def with_fields(self, fields: Mapping[str, np.ndarray]) -> "Scan":
        """A copy with more fields. One that it has already, in any spelling, gets the new values."""
        return replace(self, fields=self.fields | {self.find(name) or name: values for name, values in fields.items()})

    def annotated(self, fields: Mapping[str, np.ndarray]) -> "Scan":
        """Like `with_fields`, but the fields that those would replace stay, under their `original_names`."""
        renames = original_names(fields, self.fields)
        kept = {renames.get(name, name): values for name, values in self.fields.items()}
        return replace(self, fields=kept).with_fields(fields)

    def take(self, rows: Any) -> "Scan":
        """A copy with only those rows."""
        rgb, stored = (None if color is None else color[rows] for color in (self.rgb, self.stored_rgb))
        peak = self.color_peak or (None if self.stored_rgb is None else float(np.nanmax(self.stored_rgb, initial=0)))
        fields = {name: values[rows] for name, values in self.fields.items()}
        return replace(self, xyz=self.xyz[rows], rgb=rgb, stored_rgb=stored, fields=fields, color_peak=peak or None)

    def values(self, name: str) -> np.ndarray:
        """The field of that name in any spelling. It is an error if there is none."""
        if (spelling := self.find(name)) is None:
            raise unknown("field", name, self.fields)
        return self.fields[spelling]

    @property
    def normals(self) -> np.ndarray | None:
        """[N, 3], from the fields `nx`, `ny`, `nz` or `normal_x` and so on."""
        names = next((names for names in _NORMALS if all(map(self.find, names))), None)
        return None if names is None else np.column_stack([self.values(name) for name in names])

    def own_rgb(self) -> np.ndarray | None:
        """The colour to write: `stored_rgb` while it still stands for `rgb`."""
        stored = self.stored_rgb
        if stored is not None and np.array_equal(to_rgb(stored, self.color_peak), self.rgb):  # type: ignore[arg-type]
            return stored
        return self.rgb

    def flat_fields(self) -> dict[str, np.ndarray]:
        """The fields with one column each: [N, k] becomes `name_0`, `name_1` and so on."""
        flat = {}
        for name, values in self.fields.items():
            if values.ndim == 1:
                flat[name] = values
            else:
                names = distinct_names((f"{name}_{n}" for n in range(values.shape[1])), {*self.fields, *flat})
                flat.update(zip(names, values.T, strict=True))
        return flat

    def __len__(self) -> int:
        return len(self.xyz)


def match(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that is `name`, in any letter case and with or without spaces and underscores."""
    return name if name in names else next((other for other in names if _key(other) == _key(name)), None)


def distinct_names(names: Iterable[str], taken: Collection[str] = ()) -> list[str]:
    """Each name, with `_2`, `_3` and so on after one that is taken or has come before."""
    names, chosen = list(names), dict[str, None]()
    for name in names:
        candidate, number = name, 1
        while candidate in taken or candidate in chosen or (number > 1 and candidate in names):
            candidate = f"{name}_{(number := number + 1)}"
        chosen[candidate] = None
    return list(chosen)


def original_names(new: Collection[str], existing: Collection[str]) -> dict[str, str]:
    """A name for each existing field that one of the `new` ones would replace. Only `classification` is replaced."""
    renames: dict[str, str] = {}
    for name in new:
        if name != "classification" and (spelling := match(name, existing)):
            while match(name, [*existing, *new, *renames.values()]):
                name = f"original_{name}"
            renames[spelling] = name
    return renames


def to_rgb(color: np.ndarray, peak: float | None = None) -> np.ndarray | None:
    """Colour [N, 3] of any depth as uint8, or None if it is all zero. `peak` is the highest value in the whole file."""
    if color.dtype.kind == "f":
        color = np.nan_to_num(color)
    peak = float(color.max(initial=0)) if peak is None else peak
    if peak == 0:
        return None
    if color.dtype == np.uint8:
        return color
    if peak > 65535 or color.min(initial=0) < 0:
        raise InputError(f"its colours run from {color.min():g} to {peak:g}, which is not 0-1, 0-255 or 0-65535")
    if peak > 255:
        return (color.astype(np.uint16) >> 8).astype(np.uint8)
    return (color * 255.0 if peak <= 1 and color.dtype.kind == "f" else color).round().astype(np.uint8)


def narrowed(values: np.ndarray, dtype: Any) -> np.ndarray:
    """`values` as `dtype` if that changes none of them, and otherwise as they are."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
    return cast if np.array_equal(cast, values, equal_nan=values.dtype.kind == "f") else values


def as_numbers(values: np.ndarray) -> np.ndarray:
    """Text that is all digits, as ids such as `007` are, as int64. Anything else stays as it is."""
    is_digits = values.dtype.kind == "U" and (np.char.isdecimal(values) & (np.char.str_len(values) < 19)).all()
    return values.astype(np.int64) if is_digits else values


def numeric(name: str, values: np.ndarray, kind: str) -> np.ndarray:
    """A field for a binary format, which holds no text, flags or halves."""
    if (values := as_numbers(values)).dtype.kind not in "fiub":
        raise InputError(f"{kind} cannot hold the text in the field '{name}': write text or NumPy instead")
    wider = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype.str[1:])
    return values.astype(wider, copy=False)


def check_count(found: int, stated: int) -> None:
    if found != stated:
        raise InputError(f"it is cut off or damaged: it states {stated:,} points and holds {found:,}")


def _key(name: str) -> str:
    """What two spellings of a name have in common."""
    found = _WITH_UNIT.fullmatch(name)
    return re.sub(r"[\s_]", "", (found[1] if found else name).lower().removeprefix("scalar_"))
