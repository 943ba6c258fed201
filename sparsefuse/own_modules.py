"""A user's own modules, which register parts: finding them beside a config, and importing them again later."""

import runpy
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from sparsefuse.errors import InputError
from sparsefuse.registry import origin_of

_RUN_FILE = "<run_path>"  # what runpy calls the module of a file that it runs, such as a config


def allow_imports_from(folder: Path) -> None:
    """It stays on the path, after the installed packages, since a loader's workers import the modules again."""
    if (entry := str(folder.resolve())) not in sys.path:
        sys.path.append(entry)


def import_own(name: str) -> None:
    """Runs a .py file, or imports a module that is installed or lies in the current folder."""
    is_file = name.endswith(".py")
    allow_imports_from(Path(name).parent if is_file else Path.cwd())
    try:
        runpy.run_path(name) if is_file else import_module(name)
    except Exception as error:
        raise InputError(f"--import {name}: {type(error).__name__}: {error}") from error


def import_statements(config: Mapping[str, Any]) -> str:
    """Source code that registers the user's own parts that `config` names, from wherever it is run."""
    statements = []
    for module, file in dict.fromkeys(filter(None, map(origin_of, _texts(config)))):
        if file is None or module == "__main__":  # running that script again would train again
            continue
        path = Path(file)
        if module == _RUN_FILE:
            statements += [f"sys.path.append({str(path.parent)!r})", f"runpy.run_path({str(path)!r})"]
        else:
            root = path.parents[module.count(".") + (path.stem == "__init__")]
            statements += [f"sys.path.append({str(root)!r})", f"import {module}"]
    return "\n".join(["import runpy", "import sys", *dict.fromkeys(statements), "", ""]) if statements else ""


def _texts(values: Any) -> Iterator[str]:
    if isinstance(values, str):
        yield values
    elif isinstance(values, Mapping | list):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from _texts(value)
