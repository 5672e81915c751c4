"""Instructions that no built-in function spells, so that they too can be made for real. Each has a model."""

import sys
from types import CellType
from typing import Any


def load_cell(cell: CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        raise NameError(f"cannot access free variable {name!r} before it has a value") from None


def store_cell(cell: CellType, item: Any) -> None:
    cell.cell_contents = item


def import_from(module: Any, name: str) -> Any:
    try:
        return getattr(module, name)
    except AttributeError:
        if f"{module.__name__}.{name}" in sys.modules:
            return sys.modules[f"{module.__name__}.{name}"]
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}") from None


def merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    for name in more.keys():  # noqa: SIM118  Not every mapping iterates over its keys.
        if name in keywords:
            raise TypeError(f"got multiple values for keyword argument {name!r}")
        keywords[name] = more[name]


def special_method(owner: Any, name: str) -> Any:
    if not hasattr(type(owner), name):
        raise TypeError(f"{type(owner).__name__!r} object does not support the context manager protocol")
    return getattr(owner, name)


def identity(x: Any) -> Any:
    return x
