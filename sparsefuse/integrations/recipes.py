"""Recipes, which tell `sf.convert` how to run one class of another package's layers on the native engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn


class Unsupported(Exception):
    """Raised for a layer that cannot be converted. The message continues a sentence that starts with its name."""


def _no_op(layer: Any) -> None:
    pass


class Recipe(NamedTuple):
    """The functions that convert one class of layers."""

    forward: Callable[..., Any]  # replaces the layer's `forward`, and takes the layer as its first argument
    check: Callable[[Any], None] = _no_op  # raises Unsupported if the layer cannot be converted
    prepare: Callable[[Any], None] = _no_op  # runs once on the layer, after all layers have passed their checks


def recipe_for(layer: nn.Module, recipes_by_package: Mapping[str, Mapping[str, Recipe | None]]) -> Recipe | None:
    """Returns the recipe for `layer`, or None if it only handles features and so needs no conversion.

    `recipes_by_package` lists each package's classes that call its compiled code. A class that maps to None has no
    counterpart here, and raises `Unsupported`.
    """
    for base in type(layer).__mro__:
        package = base.__module__.partition(".")[0]
        if package.startswith("Minkowski"):  # MinkowskiEngine imports its files as top-level modules
            package = "MinkowskiEngine"
        recipes = recipes_by_package.get(package, {})
        if base.__name__ in recipes:
            if (recipe := recipes[base.__name__]) is None:
                raise Unsupported("has no counterpart")
            if type(layer).forward is not base.forward:  # type: ignore[attr-defined]
                raise Unsupported("has a forward of its own")
            recipe.check(layer)
            return recipe
    return None


def padded_to_3d(values: Sequence[int], fill: int) -> list[int]:
    """Pads a per-axis setting, such as the kernel size of a 2-D layer, to three axes with `fill`."""
    if len(values) > 3:
        raise Unsupported(f"has {len(values)} axes, and we have three")
    return list(values) + [fill] * (3 - len(values))
