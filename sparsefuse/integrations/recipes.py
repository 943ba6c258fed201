"""What the conversion of any host's layer consists of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn


class Unsupported(Exception):
    """The message is what is wrong with the layer, as the rest of a sentence that starts with its name."""


def _nothing(layer: Any) -> None:
    pass


class Recipe(NamedTuple):
    forward: Callable[..., Any]  # called with the layer, and then with what its own `forward` takes
    check: Callable[[Any], None] = _nothing  # raises Unsupported
    prepare: Callable[[Any], None] = _nothing


def recipe_for(layer: nn.Module, hosts: Mapping[str, Mapping[str, Recipe | None]]) -> Recipe | None:
    """`hosts` lists by package the classes that call its compiled code, with None for those that we lack.

    Any other layer only handles features, and needs no recipe.
    """
    for kind in type(layer).__mro__:
        package = kind.__module__.partition(".")[0]
        recipes = hosts.get("MinkowskiEngine" if package.startswith("Minkowski") else package, {})  # it has many roots
        if kind.__name__ in recipes:
            if (recipe := recipes[kind.__name__]) is None:
                raise Unsupported("has no counterpart")
            if type(layer).forward is not kind.forward:  # type: ignore[attr-defined]
                raise Unsupported("has a forward of its own")
            recipe.check(layer)
            return recipe
    return None


def three(values: Sequence[int], fill: int) -> list[int]:
    """A setting of a layer with up to three axes, for three."""
    if len(values) > 3:
        raise Unsupported(f"has {len(values)} axes, and we have three")
    return [*values, *[fill] * (3 - len(values))]
