"""Models of the methods of the built-in containers. Their items are never looked at, except as keys or to compare."""

import operator
from collections import OrderedDict, defaultdict, deque
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter.objects import Items, View
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import MISSING, Raised, Unsupported

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine

SEQUENCES, SETS, MAPPINGS = (list, tuple, deque), (set, frozenset), (dict, OrderedDict, defaultdict, MappingProxyType)
VIEWS = {part: type(getattr({}, part)()) for part in ("keys", "values", "items")}
_ALL_VIEWS = (*VIEWS.values(), *(type(getattr(OrderedDict(), part)()) for part in VIEWS))
TYPES = frozenset((*SEQUENCES, *SETS, *MAPPINGS, *_ALL_VIEWS))

_CHANGE = frozenset(
    [
        "__init__",
        "__setitem__",
        "__delitem__",
        "__iadd__",
        "__imul__",
        "__ior__",
        "__iand__",
        "__isub__",
        "__ixor__",
        "__missing__",
        "append",
        "appendleft",
        "extend",
        "extendleft",
        "insert",
        "remove",
        "pop",
        "popleft",
        "popitem",
        "clear",
        "sort",
        "reverse",
        "rotate",
        "update",
        "setdefault",
        "move_to_end",
        "add",
        "discard",
        "difference_update",
        "intersection_update",
        "symmetric_difference_update",
    ]
)
_BLIND = frozenset(
    ["__len__", "copy", "clear", "reverse", "append", "appendleft", "popleft", "popitem", "keys", "values", "items"]
)
_BY_KEY = frozenset(
    ["__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault", "move_to_end"]
)
_BY_INDEX = frozenset(
    ["__getitem__", "__setitem__", "__delitem__", "__mul__", "__rmul__", "__imul__", "pop", "insert", "rotate"]
)
_TAKE_ITEMS = frozenset(["__init__", "__iadd__", "extend", "extendleft"])
_TAKE_MEMBER = frozenset(["__contains__", "add", "discard", "remove"])


def storage_type(kind: type) -> Any:
    return next((base for base in kind.__mro__ if base in TYPES), None)


def call_method(vm: "Machine", owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    container, *rest = args
    if isinstance(container, View):
        is_ordered = name == "__iter__" and vm.type_of(container.mapping) is OrderedDict
        if is_ordered and (pairs := vm.state.numbered_items(container.mapping)) is not None:
            return Items(iter([x if container.part == "items" else x[container.part == "values"] for x in pairs]))
        container = getattr(vm.state.snapshot(container.mapping, _storage(vm, container.mapping)), container.part)()
        owner = type(container)
    elif (ref := vm.outside(container)) is not None:
        if (result := _from_outside(vm, owner, name, ref, rest, kwargs)) is not MISSING:
            return result
        if name in _CHANGE:
            raise Unsupported(f"a {owner.__name__} from outside is changed")
        container = vm.state.snapshot(ref, owner)
        owner = type(container)
    if owner in SETS and name in ("__iter__", "pop", "__repr__") and len(members := [*owner.__iter__(container)]) > 1:
        for member in (x for x in members if type(x) is not int):
            vm.reader.expect("{0}({1})", hash, member)
            vm.note_walk_by_hash()
    if name in ("__iter__", "__reversed__"):
        return Items(getattr(owner, name)(container))
    if name in _BLIND:
        return vm.native(getattr(owner, name), container, *rest, **vm.plain(kwargs))
    if name in ("__eq__", "__ne__") and owner not in SETS and not _is_key_view(owner):
        equal = _equal(vm, owner, container, rest[0])
        return equal if equal is NotImplemented else equal == (name == "__eq__")
    if owner in MAPPINGS:
        return _of_mapping(vm, owner, name, container, rest, kwargs)
    if owner in SETS or (_is_key_view(owner) and name != "__repr__"):
        return _of_set(vm, owner, name, container, rest)
    return _of_sequence(vm, owner, name, container, rest, kwargs)


def _is_key_view(owner: Any) -> bool:
    return owner.__name__.endswith("_keys")


def _storage(vm: "Machine", x: Any) -> Any:
    return storage_type(vm.type_of(x))


def contents(vm: "Machine", x: Any) -> Any:
    """A private container with the contents of any built-in one, or of an instance of a subclass."""
    if isinstance(x, View):
        return getattr(contents(vm, x.mapping), x.part)()
    return x if (ref := vm.outside(x)) is None else vm.state.snapshot(ref, _storage(vm, ref))


def _from_outside(vm: "Machine", owner: Any, name: str, ref: Ref, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """What can be done without reading all of the container."""
    state = vm.state
    if name == "__len__":
        return state.length(ref)
    if owner in SETS:
        if name == "__contains__":
            return vm.reader.expect("{0}({1}, {2})", owner.__contains__, ref, vm.as_key(args[0]))
        if name in ("add", "discard") and len(args) == 1:
            # Assigning to a buffer does one of these, to no effect.
            is_member = _from_outside(vm, owner, "__contains__", ref, args, kwargs)
            return None if is_member == (name == "add") else MISSING
        return Items(iter(state.keys(ref, owner))) if name == "__iter__" else MISSING
    if owner in SEQUENCES:
        if name == "__getitem__" and vm.type_of(args[0]) is not slice:
            return state.element(ref, vm.index(args[0]))
        if name == "append":
            return state.append(owner, ref, *args)
        return Items(state.elements(ref)) if name == "__iter__" else MISSING
    if owner not in MAPPINGS:
        raise Unsupported("a view of a dictionary comes from outside")
    if name in VIEWS:
        return View(ref, name)
    if name == "update":
        for key, item in [*(vm.pairs(args[0]) if args else ()), *kwargs.items()]:
            state.write(ref, key, item)
        return None
    if name not in _BY_KEY or name == "move_to_end" or kwargs:
        return MISSING
    is_number = name == "__contains__" and type(args[0]) is Ref and vm.type_of(args[0]) is int
    if is_number and (found := state.has_number(ref, args[0])) is not None:
        return found
    key, *given = vm.as_key(args[0]), *args[1:]
    if name == "__contains__":
        return state.has(ref, key)
    if name == "__setitem__":
        return state.write(ref, key, *given)
    if (item := state.lookup(ref, key)) is not MISSING:
        if name in ("pop", "__delitem__"):
            state.write(ref, key, MISSING)
        return item
    if name == "setdefault":
        state.write(ref, key, (*given, None)[0])
    if name in ("get", "setdefault") or given:
        return (*given, None)[0]
    return _absent(vm, name, ref, key)


def _absent(vm: "Machine", name: str, mapping: Any, key: Any) -> Any:
    if name == "__getitem__" and (supply := vm.class_attribute(vm.type_of(mapping), "__missing__")) is not MISSING:
        return vm.call(supply, mapping, key)
    raise Raised(KeyError(key))


def _of_mapping(vm: "Machine", owner: Any, name: str, mapping: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    if name in _BY_KEY:
        key = vm.as_key(args[0])
        if name == "__getitem__" and not dict.__contains__(mapping, key):
            return _absent(vm, name, mapping, key)
        return vm.native(getattr(owner, name), mapping, key, *args[1:], **kwargs)
    if name == "__missing__":
        if mapping.default_factory is None:
            raise Raised(KeyError(args[0]))
        dict.__setitem__(mapping, args[0], item := vm.call(mapping.default_factory))
        return item
    if name == "__or__":
        if _storage(vm, args[0]) not in MAPPINGS:
            return NotImplemented
        mapping = base(base.items(mapping))
    elif name == "__init__" and owner is defaultdict and args:
        mapping.default_factory, *args = args
    elif name not in ("__init__", "update", "__ior__"):
        return vm.compute(getattr(owner, name), (mapping, *args), kwargs)
    # Only a dictionary's own methods ignore a subclass's `__setitem__`.
    store = operator.setitem if owner is OrderedDict else base.__setitem__
    for key, item in [*(vm.pairs(args[0]) if args else ()), *kwargs.items()]:
        vm.call(store, mapping, key, item)
    return mapping if name.endswith("or__") else None


def _of_set(vm: "Machine", owner: Any, name: str, members: Any, args: list[Any]) -> Any:
    if name in _TAKE_MEMBER:
        return vm.native(getattr(owner, name), members, vm.as_key(args[0]))
    is_operator = name.startswith("__") and name != "__init__"
    if is_operator and args and _storage(vm, args[0]) not in SETS:
        is_comparison = name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
        if owner in SETS or (is_comparison and not _is_key_view(vm.type_of(args[0]))):
            return NotImplemented
    return vm.native(getattr(owner, name), members, *(as_members(vm, x) for x in args))


def as_members(vm: "Machine", x: Any) -> Any:
    """For a set to take. It keeps its kind, which has a say in the order in which the members later come out."""
    if storage_type(kind := vm.type_of(x)) in SETS:
        return contents(vm, x)
    keys = [vm.as_key(item) for item in vm.collect(x)]
    return dict.fromkeys(keys) if kind is dict else dict.fromkeys(keys).keys() if _is_key_view(kind) else keys


def _of_sequence(vm: "Machine", owner: Any, name: str, sequence: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    method = getattr(owner, name)
    if name in _BY_INDEX and args:
        is_slice = vm.type_of(args[0]) is slice
        if name.endswith("mul__") and vm.class_attribute(vm.type_of(args[0]), "__index__") is MISSING:
            return NotImplemented
        rest = [vm.collect(x) for x in args[1:]] if is_slice else args[1:]
        return vm.native(method, sequence, vm.index(args[0]), *rest)
    if name == "pop":
        return vm.native(method, sequence)
    if name in _TAKE_ITEMS:
        return vm.native(method, sequence, *map(vm.collect, args[:1]), *vm.plain(args[1:]), **vm.plain(kwargs))
    if name == "__add__":
        return vm.native(method, sequence, contents(vm, args[0])) if _storage(vm, args[0]) is owner else NotImplemented
    if name == "sort":
        return list.__setitem__(sequence, slice(None), vm.collect(vm.call(sorted, list.copy(sequence), **kwargs)))
    if name == "__contains__" and all(type(x) is str for x in owner.__iter__(sequence)) and vm.type_of(args[0]) is str:
        return method(sequence, vm.pin(args[0]))
    if name in ("__contains__", "index", "remove") and len(args) == 1:
        place = next((i for i, x in enumerate(list(owner.__iter__(sequence))) if vm.equal(x, args[0])), None)
        if name == "__contains__":
            return place is not None
        if place is None:
            raise Raised(ValueError(f"the item is not in the {owner.__name__}"))
        return place if name == "index" else owner.__delitem__(sequence, place)
    if name in _CHANGE:
        raise Unsupported(f"{name} has no model")
    return vm.compute(method, (sequence, *args), kwargs)


def _equal(vm: "Machine", owner: Any, ours: Any, other: Any) -> Any:
    storage = _storage(vm, other)
    if storage is not owner and not (owner in MAPPINGS and storage in MAPPINGS):
        return NotImplemented
    theirs = contents(vm, other)
    if owner not in MAPPINGS:
        left, right = list(owner.__iter__(ours)), list(owner.__iter__(theirs))
    elif dict.keys(ours) != dict.keys(theirs) or (
        owner is storage is OrderedDict and list(owner.__iter__(ours)) != list(owner.__iter__(theirs))
    ):
        return False
    else:
        left, right = ([dict.__getitem__(x, key) for key in dict.keys(ours)] for x in (ours, theirs))
    return len(left) == len(right) and all(map(vm.equal, left, right))
