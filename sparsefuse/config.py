"""Python config files, with `_base_` inheritance and dotted overrides."""

import ast
import re
import runpy
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path
from pprint import pformat
from types import ModuleType
from typing import Annotated, Any, Literal, cast

from annotated_types import Interval, Len
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sparsefuse.errors import InputError, unknown
from sparsefuse.own_modules import allow_imports_from, import_statements
from sparsefuse.registry import build, resolve
from sparsefuse.validation import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    check_arguments,
    validated,
)


@validated
@dataclass(frozen=True)
class LoaderSettings:
    """The `loader` section: training batches."""

    batch_size: PositiveInt = 16
    steps_per_epoch: PositiveInt = 250
    workers: NonNegativeInt | Literal["auto"] = "auto"


@validated
@dataclass(frozen=True)
class EvaluationSettings:
    """The `evaluation` section: how held-out data and users' scans are put to the network."""

    batch_size: PositiveInt = 8
    overlap: Annotated[float, Interval(ge=0, le=0.9)] = 0.0
    votes: PositiveInt = 1
    noise: NonNegativeFloat = 0.0
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"


@validated
@dataclass(frozen=True)
class PostprocessSettings:
    """The `postprocess` section: ASPRS codes that `predict` derives from the ground that it has found.

    Vegetation is low (3) under the first of `vegetation_heights`, in metres, high (5) from the second, and otherwise
    medium (4). With `noise`, an isolated point is low noise (7) under the ground and high noise (18) over it.
    """

    vegetation_heights: Annotated[Sequence[PositiveFloat], Len(2, 2)] | None = None
    noise: bool = False

    def __post_init__(self) -> None:
        if (heights := self.vegetation_heights) and heights[0] > heights[1]:
            raise InputError(f"postprocess.vegetation_heights must rise, and are {list(heights)}")


@dataclass(frozen=True)
class _RunSettings:
    """The top-level keys that name no part. `trainer` is checked when a run starts, which spares loading Lightning."""

    seed: int = 0
    init_from: str = ""
    freeze_norms: Fraction = 0.0
    augment: Sequence[Any] = field(default_factory=list)
    loader: dict[Any, Any] = field(default_factory=dict)
    evaluation: dict[Any, Any] = field(default_factory=dict)
    postprocess: dict[Any, Any] = field(default_factory=dict)
    trainer: dict[Any, Any] = field(default_factory=dict)


# Sections that name one registered part, with its kind.
_PARTS = {
    "model": "model",
    "data": "dataset",
    "preprocess": "preprocessing",
    "loss": "loss",
    "optimizer": "optimizer",
    "schedule": "schedule",
    "task": "task",
}
_SETTINGS = {"loader": LoaderSettings, "evaluation": EvaluationSettings, "postprocess": PostprocessSettings}
_DEFAULTS = asdict(_RunSettings())
_PATH_KEY = re.compile(r"init_from|data\.(\w+_)?(root|cache|dir|folder|path|file)")
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def load_config(path: str | Path, overrides: Mapping[str, Any] | None = None) -> DictConfig:
    """Reads a config file, or a shipped config by name, applies `{"dotted.key": value}` and checks its keys."""
    return make_config(_read(_locate(Path(path)), ()), overrides)


def make_config(values: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> DictConfig:
    """The same for values already in memory."""
    try:
        config = OmegaConf.create({**_DEFAULTS, **values})
        for key, value in (overrides or {}).items():
            is_whole_part = isinstance(value, Mapping) and ("type" in value or key == "data.classes")
            OmegaConf.update(config, key, str(value) if isinstance(value, Path) else value, merge=not is_whole_part)
        _resolve_auto(config)
        _check(config)
    except OmegaConfBaseException as error:
        raise InputError(f"config key '{error.full_key}': {str(error).splitlines()[0]}") from None
    return config


def as_dict(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def as_literal(values: Any) -> Any:
    """Stored values with each `${` escaped, so that a stranger's text is never taken for a reference."""
    if isinstance(values, Mapping):
        return {key: as_literal(value) for key, value in values.items()}
    if isinstance(values, list | tuple):
        return [as_literal(value) for value in values]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", values) if isinstance(values, str) else values


def as_source(config: DictConfig) -> str:
    """A config file, free of bases, that imports the user's own parts and loads back to the same values."""
    values = as_dict(config)
    sections = (f"{key} = {pformat(value, sort_dicts=False)}\n" for key, value in as_literal(values).items())
    return import_statements(values) + "".join(sections)


def parse_options(options: Iterable[str], flag: str = "--cfg-options") -> dict[str, Any]:
    """`KEY=VALUE` words as overrides. A value is a Python literal, true, false or null, `[a,b]`, or else text."""
    overrides = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not (key and equals):
            raise InputError(f"{flag} takes KEY=VALUE, not '{option}'")
        value = _parse_value(text)
        is_path = _PATH_KEY.fullmatch(key) and type(value) in (int, float)  # such as a folder called 2024_01_15
        overrides[key] = text if is_path else value
    return overrides


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if text.startswith("[") and text.endswith("]"):
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return _WORDS.get(text.lower(), text)


def _locate(path: Path) -> Path:
    if path.is_file():
        return path
    if len(path.parts) != 1:
        raise InputError(f"config file '{path}' does not exist")
    shipped = {file.stem: file for file in Path(str(resources.files("sparsefuse.configs"))).glob("[!_]*.py")}
    name = path.name.removesuffix(".py")
    if name not in shipped:
        raise unknown("config", name, shipped)
    return shipped[name]


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"config '{path}' is its own _base_")
    allow_imports_from(path.parent)
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"config '{path}' does not run: {type(error).__name__}: {error}") from error
    bases = names.get("_base_", [])
    values: dict[str, Any] = {}
    for base in [bases] if isinstance(bases, str) else bases:
        beside = path.parent / base
        found = _locate(beside if beside.is_file() or len(Path(base).parts) > 1 else Path(base))
        values = _merge(values, _read(found, (*children, path.resolve())))
    defined = {
        name: value
        for name, value in names.items()
        if not (name.startswith("_") or callable(value) or isinstance(value, ModuleType))
    }
    return _merge(values, defined)


def _merge(base: Any, child: Any) -> Any:
    """Dicts merge key by key unless the child says `_delete_=True`; `classes` and anything else is replaced."""
    if not isinstance(child, dict):
        return child
    inherited = base if isinstance(base, dict) and not child.get("_delete_") else {}
    inherited = {key: value for key, value in inherited.items() if key != "classes" or key not in child}
    return {**inherited, **{key: _merge(inherited.get(key), child[key]) for key in child if key != "_delete_"}}


def _resolve_auto(config: DictConfig) -> None:
    """Works out a model's `in_channels` and `num_classes` where they are "auto"."""
    values = as_dict(config)
    model = values["model"] if isinstance(values.get("model"), dict) else {}
    if model.get("in_channels") == "auto":
        config.model.in_channels = build(values.get("preprocess"), kind="preprocessing").channels
    if model.get("num_classes") == "auto":
        dataset, arguments = resolve(values.get("data"), "dataset", "data")
        classes = arguments.get("classes", getattr(dataset, "classes", None))
        if not isinstance(classes, Sized):
            raise InputError("model.num_classes is 'auto', but data.classes does not name any")
        config.model.num_classes = len(classes)


def _check(config: DictConfig) -> None:
    values = as_dict(config)
    for key, value in values.items():
        if key == "optimizer" and isinstance(value, dict):
            _check_optimizer(value)
        elif key in _PARTS:
            resolve(value, _PARTS[key], key)
        elif key not in _DEFAULTS:
            raise unknown("config key", key, [*_PARTS, *_DEFAULTS])
    settings = check_arguments(_RunSettings, {key: values[key] for key in _DEFAULTS}, "")
    config.seed, config.freeze_norms = settings["seed"], settings["freeze_norms"]  # as numbers, if they came as text
    for position, step in enumerate(settings["augment"]):
        resolve(step, "augmentation", f"augment.{position}")
    for key, section in _SETTINGS.items():
        section(**check_arguments(section, settings[key], key))


def _check_optimizer(spec: dict[Any, Any]) -> None:
    groups = spec.pop("groups", [])
    resolve(spec, "optimizer", "optimizer")
    for position, group in enumerate(groups if isinstance(groups, list) else [None]):
        if not (isinstance(group, dict) and isinstance(group.pop("match", None), str)):
            raise InputError("optimizer.groups must list dicts with a `match` for parameters' names, such as 'head.*'")
        resolve(spec | group, "optimizer", f"optimizer.groups.{position}")
