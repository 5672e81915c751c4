"""Models of the built-in functions. Those that take an iterable or a function reach them through the machine."""

import abc
import functools
import itertools
import math
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter import attributes, primitives
from gnnopt.capture.interpreter.objects import Items, Weak
from gnnopt.capture.interpreter.reads import Ref, looked_at
from gnnopt.capture.interpreter.signals import MISSING, Raised, Unsupported

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine


def _has_attribute(vm: "Machine", x: Any, name: Any) -> bool:
    absent = vm.own(object())
    return not vm.same(vm.call(getattr, x, name, absent), absent)


def _is_instance(vm: "Machine", x: Any, kinds: Any) -> Any:
    return _belongs(vm, isinstance, "__instancecheck__", x, kinds)


def _is_subclass(vm: "Machine", x: Any, kinds: Any) -> Any:
    return _belongs(vm, issubclass, "__subclasscheck__", x, kinds)


def _belongs(vm: "Machine", test: Any, method: str, x: Any, kinds: Any) -> Any:
    sort = vm.type_of(kinds)
    if sort is tuple or sort is types.UnionType:
        members = kinds if sort is tuple else vm.call(getattr, kinds, "__args__")
        return any(vm.truth(vm.call(test, x, kind)) for kind in vm.iterate(members))
    if test is isinstance and vm.class_attribute(vm.type_of(x), "__class__") is not vars(object)["__class__"]:
        if issubclass(sort, type) and vm.pin(kinds) in vm.type_of(x).__mro__:
            return True
        return vm.call(issubclass, vm.call(getattr, x, "__class__"), kinds)
    check = vm.class_attribute(sort, method)
    if check is vars(abc.ABCMeta)[method]:
        return issubclass(vm.type_of(x) if test is isinstance else vm.pin(x), vm.pin(kinds))
    if check is MISSING:
        raise Unsupported(f"{test.__name__} is given a {sort.__name__}")
    return vm.call(check, kinds, x)


def _type(vm: "Machine", *args: Any) -> type:
    if len(args) != 1:
        raise Unsupported("a class is made")
    return vm.type_of(args[0])


def _vars(vm: "Machine", *args: Any) -> Any:
    if not args:
        raise Unsupported("the model looks at its own frame", site=vm.frames[-1].site)
    return vm.call(getattr, args[0], "__dict__")


def _globals(vm: "Machine") -> Ref:
    vm.memo.spoil()
    return vm.namespace(vm.frames[-1].globals)


def _import(vm: "Machine", name: str, names: Any = None, own: Any = None, members: Any = (), level: int = 0) -> Any:
    """Importing happens once in any case, so it is done now."""
    name, members, level = vm.pin(name), vm.plain(members), vm.pin(level)
    try:
        module = vm.reader.once("{0}({1}, {2}, None, {3}, {4})", __import__, name, names, members or (), level)
    except Exception:
        raise Unsupported(f"importing {name} fails") from None
    if (found := vm.state.lookup(vm.namespace(sys.modules), getattr(module, "__name__", ""))) is MISSING:
        raise Unsupported(f"{name} is imported under another name")
    return found


def _load_cell(vm: "Machine", cell: Any, name: str) -> Any:
    ref = vm.outside(cell)
    try:
        return cell.cell_contents if ref is None else vm.reader.read("{0}.cell_contents", ref, path=name)
    except ValueError:
        raise Unsupported(f"{name} has no value") from None


def _store_cell(vm: "Machine", cell: Any, item: Any) -> None:
    if vm.outside(cell) is not None:
        raise Unsupported("a variable of an enclosing function is assigned")
    cell.cell_contents = item


def _merge_keywords(vm: "Machine", keywords: Any, more: Any) -> None:
    for name, item in vm.pairs(more):
        if name in keywords:
            raise Raised(TypeError(f"got multiple values for keyword argument {name!r}"))
        keywords[name] = item


def _special_method(vm: "Machine", x: Any, name: str) -> Any:
    if (method := vm.class_attribute(vm.type_of(x), name)) is MISSING:
        raise Unsupported(f"a {vm.type_of(x).__name__} has no {name}")
    return attributes.bind(vm, method, x, vm.type_of(x))


def _import_from(vm: "Machine", module: Any, name: str) -> Any:
    if not vm.call(hasattr, module, name):
        raise Unsupported(f"{name} cannot be imported")
    return vm.call(getattr, module, name)


def _zip(vm: "Machine", *iterables: Any, strict: Any = False) -> Items:
    iterators, strict = [vm.call(iter, x) for x in iterables], vm.truth(strict)

    def rows() -> Iterator[tuple[Any, ...]]:
        while iterators:
            row: list[Any] = []
            for iterator in iterators:
                if (item := vm.advance(iterator)) is MISSING:
                    if strict and (row or any(vm.advance(other) is not MISSING for other in iterators[1:])):
                        raise Raised(ValueError("zip() was given iterables of different lengths"))
                    return
                row.append(item)
            yield tuple(row)

    return Items(rows())


def _reduce(vm: "Machine", function: Any, iterable: Any, total: Any = MISSING) -> Any:
    for item in vm.iterate(iterable):
        total = item if total is MISSING else vm.call(function, total, item)
    if total is MISSING:
        raise Raised(TypeError("reduce() of empty iterable with no initial value"))
    return total


def _accumulate(vm: "Machine", iterable: Any, func: Any = operator.add, *, initial: Any = None) -> Items:
    def totals(total: Any, items: Iterator[Any]) -> Iterator[Any]:
        if total is not MISSING:
            yield total
        for item in items:
            yield (total := item if total is MISSING else vm.call(func, total, item))

    return Items(totals(MISSING if vm.same(initial, None) else initial, vm.iterate(iterable)))


def _extreme(beats: Any, vm: "Machine", /, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
    items = vm.collect(args[0]) if len(args) == 1 else list(args)
    if not items:
        return default if default is not MISSING else vm.native(max, ())
    if vm.same(key, None) and all(vm.is_atom(type(looked_at(x))) for x in items):
        return vm.compute(max if beats is operator.gt else min, (items,), {})
    best = score = MISSING
    for item in items:
        own = item if vm.same(key, None) else vm.call(key, item)
        if best is MISSING or vm.truth(vm.call(beats, own, score)):
            best, score = item, own
    return best


def _sorted(vm: "Machine", iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items, keys = vm.collect(iterable), []
    for item in items:
        keys.append(item if vm.same(key, None) else vm.call(key, item))
    order: Any = functools.cmp_to_key(lambda a, b: -vm.truth(vm.call(operator.lt, a, b)))
    places = sorted(range(len(items)), key=lambda i: order(keys[i]), reverse=vm.truth(reverse))
    return [items[i] for i in places]


def _over_lists(function: Any, count: int | None, vm: "Machine", /, *args: Any, **kwargs: Any) -> Items:
    """A function of itertools that reads its first `count` arguments whole."""
    lists = [vm.collect(x) for x in args[:count]]
    return Items(vm.native(function, *lists, *vm.plain(args[len(lists) :]), **vm.plain(kwargs)))


def _over_one(function: Any, vm: "Machine", iterable: Any, /, *args: Any) -> Items:
    return Items(vm.native(function, vm.iterate(iterable), *vm.plain(args)))


def _chain(vm: "Machine", iterables: Any) -> Items:
    return Items(item for x in vm.iterate(iterables) for item in vm.iterate(x))


def _partial(vm: "Machine", function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.own(vm.native(partial, function, *args, **kwargs))


def _weak(vm: "Machine", x: Any, *callback: Any) -> Weak:
    if callback or not vm.is_own(x) or not type(x).__weakrefoffset__:
        raise Unsupported("a weak reference is made")
    return Weak(x)


def _of_values(function: Any, vm: "Machine", /, *args: Any, **kwargs: Any) -> Any:
    return vm.compute(function, args, kwargs)


_OF_VALUES = (
    divmod,
    pow,
    ascii,
    chr,
    ord,
    hex,
    bin,
    *(re.search, re.match, re.fullmatch, re.sub, re.split, re.findall),
    *(x for x in vars(math).values() if callable(x) and x is not math.__loader__),
)

MODELS: dict[Any, Callable[..., Any]] = {
    **{function: partial(_of_values, function) for function in _OF_VALUES},
    getattr: attributes.get_attribute,
    setattr: attributes.set_attribute,
    delattr: attributes.set_attribute,
    hasattr: _has_attribute,
    super: attributes.make_super,
    isinstance: _is_instance,
    issubclass: _is_subclass,
    type: _type,
    vars: _vars,
    globals: _globals,
    callable: lambda vm, x: vm.class_attribute(vm.type_of(x), "__call__") is not MISSING,
    hash: lambda vm, x: vm.reader.expect("{0}({1})", hash, vm.as_key(x)),
    __import__: _import,
    slice: lambda vm, *args: slice(*args),
    range: lambda vm, *args: vm.native(range, *map(vm.index, args)),
    zip: _zip,
    enumerate: lambda vm, iterable, start=0: Items(enumerate(vm.iterate(iterable), vm.index(start))),
    map: lambda vm, function, *lists: Items(vm.call(function, *row) for row in vm.iterate(_zip(vm, *lists))),
    filter: lambda vm, f, items: Items(
        x for x in vm.iterate(items) if vm.truth(x if vm.same(f, None) else vm.call(f, x))
    ),
    any: lambda vm, items: any(map(vm.truth, vm.iterate(items))),
    all: lambda vm, items: all(map(vm.truth, vm.iterate(items))),
    sum: lambda vm, items, start=0: _reduce(vm, operator.add, items, start),
    math.prod: lambda vm, items, start=1: _reduce(vm, operator.mul, items, start),
    max: partial(_extreme, operator.gt),
    min: partial(_extreme, operator.lt),
    sorted: _sorted,
    functools.reduce: _reduce,
    partial: _partial,
    weakref.ref: _weak,
    types.MethodType: lambda vm, function, first: types.MethodType(function, first),
    itertools.chain: lambda vm, *iterables: _chain(vm, iterables),
    itertools.chain.from_iterable: _chain,
    itertools.accumulate: _accumulate,
    itertools.repeat: lambda vm, item, *times: Items(itertools.repeat(item, *map(vm.index, times))),
    itertools.count: partial(_over_lists, itertools.count, 0),
    **{function: partial(_over_one, function) for function in (itertools.islice, itertools.pairwise, itertools.cycle)},
    **{function: partial(_over_lists, function, None) for function in (itertools.product, itertools.zip_longest)},
    **{function: partial(_over_lists, function, 1) for function in (itertools.combinations, itertools.permutations)},
    primitives.load_cell: _load_cell,
    primitives.store_cell: _store_cell,
    primitives.merge_keywords: _merge_keywords,
    primitives.special_method: _special_method,
    primitives.import_from: _import_from,
}
