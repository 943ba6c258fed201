"""Writes docs/api.md from the public names' signatures and docstrings."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from sparsefuse import registry

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_MODULES = ("", ".io", ".nn", ".models", ".structures", ".ops", ".engines", ".data")
_KINDS = ("feature", "augmentation", "loss", "optimizer", "schedule")


def reference() -> str:
    parts, seen = ["# API reference\n\nMade from the docstrings by `tools/api_reference.py`."], set()
    groups = {f"`sf{name}`": _exported(import_module(f"sparsefuse{name}")) for name in _MODULES}
    groups["Other parts that a config can name"] = [
        (n, registry.lookup(n, kind)) for kind in _KINDS for n in registry.names(kind)
    ]
    for title, members in groups.items():
        parts.append(f"## {title}")
        for name, member in members:
            if getattr(member, "__module__", "").startswith("sparsefuse") and member not in seen:
                seen.add(member)
                parts += _entry(name, member)
    return "\n\n".join(parts) + "\n"


def _exported(module: Any) -> list[tuple[str, Any]]:
    return [(name, member) for name in module.__all__ if callable(member := getattr(module, name))]


def _entry(name: str, member: Any) -> Iterator[str]:
    yield f"### {name}\n\n`{name}{_signature(member)}`"
    if (doc := _doc(member)) and not doc.startswith(f"{name}("):
        yield doc
    methods = (
        {key: getattr(member, key) for key in vars(member) if not key.startswith("_")}
        if inspect.isclass(member)
        else {}
    )
    lines = [
        f"- `{key}{_signature(method)}`" + f": {' '.join(_doc(method).split())}" * bool(_doc(method))
        for key, method in methods.items()
        if inspect.isfunction(method) or inspect.ismethod(method)
        if key == "forward" or _doc(method)
    ]
    if lines:
        yield "\n".join(lines)


def _doc(member: Any) -> str:
    return inspect.cleandoc(member.__doc__ or "")


def _signature(member: Any) -> str:
    """Without annotations, whose text differs between versions of Python."""
    try:
        parameters = inspect.signature(member).parameters.values()
    except ValueError:
        return ""
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return re.sub(r"=Plan\(.*\)(?=, width)|=<function .*? at 0x\w+>|=<factory>", "=...", str(inspect.Signature(plain)))


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
