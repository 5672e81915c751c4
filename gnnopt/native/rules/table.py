"""The table of rules."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gnnopt.compat.operators import schema_of
from gnnopt.ir import ops
from gnnopt.native.maps import cast
from gnnopt.native.steps import NoForm

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
"""By function; by class, for a target that is an instance; and for ATen by name, with or without the overload's."""


def rule(*targets: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(targets, function))
        return function

    return register


@functools.cache
def _defaults(target: Any) -> dict[str, Any]:
    return {x.name: x.default_value for x in schema_of(target).arguments}


def in_order(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All the arguments of an ATen operator."""
    defaults = _defaults(target)
    return [*(defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)).values()]


def lowered(rules: Mapping[Any, Any], target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if is_in_place := target is ops.on_copy:
        target, *args = args
    if not schema_of(target):
        if type(target) in rules:
            return rules[type(target)](target, *args, **kwargs)
        if target not in rules:
            raise NoForm
        return rules[target](*args, **kwargs)
    name, _, overload = str(target).removeprefix("aten.").partition(".")
    name, given = name.removesuffix("_") if is_in_place else name, in_order(target, args, kwargs)
    found = rules.get(f"{name}.{overload}") or rules.get(name)
    y = found(*given) if found else rules["any pointwise"](name, target, given)
    return cast(y, args[0].dtype) if is_in_place else y
