"""Checks arguments against their annotations, with pydantic, and reports a mistake in one line."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Annotated, Any, cast, get_args, get_origin

from annotated_types import Ge, Gt, Interval

from sparsefuse.errors import InputError, unknown

PositiveInt = Annotated[int, Gt(0)]
PositiveFloat = Annotated[float, Gt(0)]
NonNegativeInt = Annotated[int, Ge(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
FractionBelowOne = Annotated[float, Interval(ge=0, lt=1)]


def check_arguments(factory: Callable[..., Any], arguments: Mapping[Any, Any], where: str) -> dict[str, Any]:
    """A config section's values, converted to the types that `factory` declares. `where` names the section."""
    if not isinstance(arguments, Mapping):
        raise InputError(f"{where} must be a dict, not {arguments!r}")
    parameters = inspect.signature(factory).parameters
    takes_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    prefix, checked = f"{where}." if where else "", dict(arguments)
    for key, value in arguments.items():
        if key not in parameters:
            if not takes_any_key:
                raise unknown("config key", key, parameters, prefix)
        elif value is not parameters[key].default:
            checked[key] = _converted(value, parameters[key].annotation, prefix + key)
    return checked


def validated[Checked: Callable[..., Any]](target: Checked) -> Checked:
    """Decorator for a function or a dataclass. Each call is held to the constraints in its `Annotated` types."""
    if inspect.isclass(target):
        target.__init__ = validated(target.__init__)  # type: ignore[method-assign]
        return cast(Checked, target)
    signature = inspect.signature(target)
    constrained = {name: p.annotation for name, p in signature.parameters.items() if _has_constraint(p.annotation)}

    @wraps(target)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if name in constrained:
                bound.arguments[name] = _converted(value, constrained[name], name)
        return target(*bound.args, **bound.kwargs)

    return cast(Checked, call)


def _has_constraint(annotation: Any) -> bool:
    return get_origin(annotation) is Annotated or any(map(_has_constraint, get_args(annotation)))


def _converted(value: Any, annotation: Any, name: str) -> Any:
    from pydantic import ValidationError  # it takes a while to load, which `import sparsefuse.nn` should not

    try:
        return _validator(annotation)(value)
    except ValidationError as errors:
        error = errors.errors()[0]
    if error["type"] == "sequence_str" or error.get("ctx", {}).get("class") == "Sequence":
        raise InputError(f"{name} should be a list, such as [{value!r}], not {value!r}")
    requirement = error["msg"].partition(" ")[2]
    requirement = re.split(", unable to|, got | after validation", requirement)[0]  # the value itself says the rest
    raise InputError(f"{name} {requirement}, not {error['input']!r}")


@cache
def _validator(annotation: Any) -> Callable[[Any], Any]:
    """Anything passes without an annotation, with one in quotes, or with a class that pydantic does not know."""
    from pydantic import ConfigDict, PydanticUserError, TypeAdapter

    if annotation is not inspect.Parameter.empty and not isinstance(annotation, str):
        try:
            config = ConfigDict(coerce_numbers_to_str=True)
            adapter: TypeAdapter = TypeAdapter(annotation, config=config)
            if adapter.pydantic_complete:
                return adapter.validate_python
        except PydanticUserError:
            pass
    return lambda value: value
