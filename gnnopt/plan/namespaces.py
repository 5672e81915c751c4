"""Remembers which class a namespace belongs to. It is apart from `objects` since the interpreter needs no torch."""

import gc
from types import MappingProxyType
from typing import Any
from weakref import WeakValueDictionary

owners: WeakValueDictionary[int, type] = WeakValueDictionary()


def namespace_of(kind: type) -> MappingProxyType[str, Any]:
    """`vars(kind)`, which a stored plan can find again."""
    owners[id(gc.get_referents(table := vars(kind))[0])] = kind
    return table
