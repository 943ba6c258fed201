"""The one table of every part that a config can name."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from sparsefuse.errors import InputError, unknown
from sparsefuse.validation import check_arguments

# Each kind of part, and the module whose import registers the built-in ones.
KINDS = {
    "engine": "sparsefuse.engines",
    "layer": "sparsefuse.nn",
    "model": "sparsefuse.models",
    "dataset": "sparsefuse.data",
    "preprocessing": "sparsefuse.data",
    "feature": "sparsefuse.data",
    "augmentation": "sparsefuse.data",
    "loss": "sparsefuse.training.losses",
    "optimizer": "sparsefuse.training.optimizers",
    "schedule": "sparsefuse.training.optimizers",
    "task": "sparsefuse.inference.tasks",
    "callback": "sparsefuse.training.lightning_parts",
    "logger": "sparsefuse.training.lightning_parts",
}


class Origin(NamedTuple):
    """The module that has registered a part."""

    module: str
    file: str | None


class _Part(NamedTuple):
    kind: str
    factory: Callable[..., Any]
    origin: Origin


_parts: dict[str, _Part] = {}


def register[Factory: Callable[..., Any]](kind: str, name: str | None = None) -> Callable[[Factory], Factory]:
    """Decorator that lets configs name a class or function, by default under its own name."""
    if kind not in KINDS:
        raise unknown("kind of part", kind, KINDS)

    def add(factory: Factory) -> Factory:
        key, caller = name or factory.__name__, sys._getframe(1).f_globals
        file = caller.get("__file__")
        origin = Origin(caller.get("__name__", "__main__"), file and os.path.realpath(file))
        known = _parts.get(key)
        is_same_file = known and file and known.origin.file == origin.file  # which may be both run and imported
        if known and known.factory.__module__ != factory.__module__ and not is_same_file:
            raise InputError(f"'{key}' is already registered by {known.factory.__module__}")
        _parts[key] = _Part(kind, factory, origin)
        return factory

    return add


def lookup(name: str, kind: str | None = None) -> Callable[..., Any]:
    """The class or function under `name`: a registered one, or else an installed package's entry point."""
    kinds = [kind] if kind else list(KINDS)
    for searched in kinds:
        import_module(KINDS[searched])
        if name in _parts and _parts[name].kind in kinds:
            return _parts[name].factory
    for searched in kinds:
        if entry := _entry_points(searched).get(name):
            try:
                return register(searched, name)(entry.load())
            except Exception as cause:
                raise InputError(f"the plugin '{name}' ({entry.value}) does not load: {cause!r}") from cause
    error = unknown(kind or "type", name, (known for searched in kinds for known in names(searched)))
    raise InputError(f"{error} (for a part of your own, import its module first or pass --import)")


def origin_of(name: str) -> Origin | None:
    """Where a user's own part was registered. It is None for a built-in one, and for any other text."""
    origin = _parts[name].origin if name in _parts else None
    return None if origin is None or origin.module.partition(".")[0] == "sparsefuse" else origin


def names(kind: str) -> list[str]:
    """Every part of that kind, without loading any plugin."""
    import_module(KINDS[kind])
    return sorted({name for name, part in _parts.items() if part.kind == kind} | set(_entry_points(kind)))


def _entry_points(kind: str) -> dict[str, Any]:
    metadata = import_module("importlib.metadata")  # it is slow to load, and built-in parts never need it
    return {entry.name: entry for entry in metadata.entry_points(group=f"sparsefuse.{kind}")}


def resolve(spec: Any, kind: str | None = None, where: str | None = None) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The factory that `dict(type="Name", ...)` names, and its checked arguments. `where` is its place in a config."""
    if not isinstance(spec, Mapping) or "type" not in spec:
        raise InputError(f"{where or kind or 'a part'} must be a dict with a 'type', not {spec!r}")
    arguments = dict(spec)
    name = str(arguments.pop("type"))
    factory = lookup(name, kind)
    return factory, check_arguments(factory, arguments, where or _parts[name].kind)


def takes(spec: Any, name: str, kind: str) -> bool:
    """Whether the part that `spec` names has that argument."""
    return name in inspect.signature(resolve(spec, kind)[0]).parameters


def build(spec: Any, *args: Any, kind: str | None = None) -> Any:
    """Makes the part that `dict(type="Name", ...)` describes. `args` go before the dict's own arguments."""
    factory, arguments = resolve(spec, kind)
    try:
        inspect.signature(factory).bind(*args, **arguments)
    except TypeError as error:
        raise InputError(f"{spec['type']}: {error}") from None
    return factory(*args, **arguments)
