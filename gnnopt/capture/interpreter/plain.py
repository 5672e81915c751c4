"""Takes values apart for native code, which must never meet a `Ref` where it would look."""

import enum
import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter import containers
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import MISSING, Raised, Unsupported

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine

_CONSTANTS = (type, ModuleType, enum.Enum, BuiltinFunctionType)
_FEW_VALUES = (bool, type(None))


def bounds(vm: "Machine", x: Any) -> list[Any]:
    return [vm.call(getattr, x, part) if isinstance(x, Ref) else getattr(x, part) for part in ("start", "stop", "step")]


def plain(vm: "Machine", x: Any) -> Any:
    """A copy that holds only constants."""
    kind = vm.type_of(x)
    if vm.is_atom(kind) or issubclass(kind, _CONSTANTS):
        return vm.pin(x)
    if kind is slice:
        return slice(*plain(vm, bounds(vm, x)))
    if kind in (dict, OrderedDict):
        return kind((key, plain(vm, item)) for key, item in containers.contents(vm, x).items())
    if kind in (list, tuple, set, frozenset):
        return kind(plain(vm, item) for item in containers.contents(vm, x))
    return vm.special_value(x, may_vary=False)


def as_key(vm: "Machine", x: Any) -> Any:
    kind = vm.type_of(x)
    if kind is tuple:
        return tuple(as_key(vm, item) for item in containers.contents(vm, x))
    if vm.is_atom(kind) or issubclass(kind, _CONSTANTS) or kind is frozenset:
        return plain(vm, x)
    is_plain = all(vm.class_attribute(kind, name) is vars(object)[name] for name in ("__hash__", "__eq__"))
    if not is_plain and not vm.is_keyed_by_identity(x):
        raise Unsupported(f"a {kind.__name__} is used as a key")
    return vm.pin(x)


def compute(vm: "Machine", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], each_call: bool) -> Any:
    """A pure function of values. If some come from outside, the guards compute it and none of them is fixed."""
    leaves: list[Any] = [function]

    def spell(x: Any) -> str:
        kind = vm.type_of(x)
        if kind in (list, tuple) and not isinstance(x, Ref):
            return ("[{}]" if kind is list else "({})").format("".join(f"{spell(item)}, " for item in x))
        if not isinstance(x, Ref) or kind in _FEW_VALUES or not vm.is_atom(kind):
            is_ordinary = vm.special_type(x) is type(x) and (vm.is_atom(kind) or kind in containers.TYPES)
            x = (
                plain(vm, x)
                if is_ordinary or kind is slice or issubclass(kind, _CONSTANTS)
                else vm.special_value(x, may_vary=True)
            )
        leaves.append(x)
        return f"{{{len(leaves) - 1}}}"

    parts = [spell(x) for x in args] + [f"**{{{{{spell(name)}: {spell(x)}}}}}" for name, x in kwargs.items()]
    template, refs = f"{{0}}({', '.join(parts)})", [x for x in leaves if isinstance(x, Ref)]
    if not refs and not each_call:
        return vm.native(vm.reader.evaluate, template, tuple(leaves))
    vm.memo.spoil()  # Each result is an object of its own.
    try:
        return vm.reader.read(template, *leaves, key=("computed", vm.tick))
    except Exception as error:
        raise Unsupported(f"{getattr(function, '__name__', 'a function')} raised {type(error).__name__}") from None


def iterate(vm: "Machine", iterator: Any) -> Iterator[Any]:
    while (item := vm.advance(iterator)) is not MISSING:
        yield item


def collect(vm: "Machine", x: Any) -> list[Any]:
    """What has been collected must be in a variable, where the end of a plan finds it."""
    if type(x) in (list, tuple) and vm.outside(x) is None:
        return list(x)
    items = []
    for item in vm.iterate(x):
        items.append(item)
    return items


def pairs(vm: "Machine", x: Any) -> list[tuple[Any, Any]]:
    if type(x) in (dict, OrderedDict, defaultdict) and vm.outside(x) is None:
        return list(x.items())
    found = []
    if vm.class_attribute(vm.type_of(x), "keys") is MISSING:
        for pair in vm.iterate(x):
            key, item = unpack(vm, pair, 2, None)
            found.append((as_key(vm, key), item))
    else:
        for key in vm.iterate(vm.call(vm.call(getattr, x, "keys"))):
            found.append((as_key(vm, key), vm.call(operator.getitem, x, key)))
    return found


def unpack(vm: "Machine", x: Any, before: int, after: int | None) -> list[Any]:
    """With `after`, a list of the rest lies between the two ends."""
    items = []
    for item in itertools.islice(vm.iterate(x), before + 1 if after is None else None):
        items.append(item)
    if len(items) < before + (after or 0):
        raise Raised(ValueError(f"not enough values to unpack (expected {before + (after or 0)}, got {len(items)})"))
    if after is not None:
        return [*items[:before], items[before : len(items) - after], *items[len(items) - after :]]
    if len(items) > before:
        raise Raised(ValueError(f"too many values to unpack (expected {before})"))
    return items
