"""Lets a compiled call see that it was given one rank's part of a graph, or rows that were computed on one."""

from collections.abc import Iterable
from itertools import islice
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

_MAX_DEPTH, _MAX_ITEMS = 5, 256
LIVE: WeakSet[Any] = WeakSet()
"""The parts in this process. Each has a `run`, which takes over a call, and the `results` of those."""


class Holder:
    """Stands for a whole graph."""

    _part: Any


def among(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The part behind an argument, a module's attribute, or anything in the containers and records that those are."""
    if not LIVE:
        return None
    given = _contents([*args, *kwargs.values()])
    if holder := [x for x in given if issubclass(type(x), Holder)]:
        return holder[0]._part
    if isinstance(owner := getattr(function, "__self__", None), nn.Module):
        kept = _contents([x for module in owner.modules() for x in vars(module).values()])
        if holder := [x for x in kept if issubclass(type(x), Holder)]:
            return holder[0]._part
    return next((part for x in given if type(x) is Tensor for part in LIVE if x in part.results), None)


def _contents(level: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    for _ in range(_MAX_DEPTH):
        new = {id(x): x for x in level if id(x) not in found}
        found |= new
        level = [item for x in new.values() for item in islice(_items(x), _MAX_ITEMS)]
    return list(found.values())


def _items(x: Any) -> Iterable[Any]:
    kind = type(x)
    if issubclass(kind, tuple | list):
        return x
    if issubclass(kind, dict):
        return dict.values(x)
    is_record = kind.__dictoffset__ and not issubclass(kind, (Tensor, nn.Module, type, Holder, type(nn)))
    return vars(x).values() if is_record else ()
