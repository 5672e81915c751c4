"""Python's rules for operators, truth, length and iteration: each finds a special method, and calls it."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter.attributes import bind
from gnnopt.capture.interpreter.objects import Generator, Items
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import MISSING, Raised, Unsupported

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine

_ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
_MIRRORS = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
BINARY: dict[Any, str] = {getattr(operator, f"__{name}__"): name for name in (*_ARITHMETIC, *_MIRRORS)}
IN_PLACE: dict[Any, str] = {getattr(operator, f"__i{name}__"): name for name in _ARITHMETIC}
UNARY: dict[Any, str] = {
    **{operator.neg: "neg", operator.pos: "pos", operator.invert: "invert", abs: "abs", operator.abs: "abs"},
    **{operator.index: "index", int: "int", float: "float", round: "round"},
}
ITEMS: dict[Any, str] = {operator.getitem: "getitem", operator.setitem: "setitem", operator.delitem: "delitem"}


def special(vm: "Machine", x: Any, name: str, *args: Any) -> Any:
    """The result of a special method, or `MISSING` if the class has none."""
    kind = vm.type_of(x)
    method = vm.class_attribute(kind, f"__{name}__")
    return MISSING if method is MISSING or method is None else vm.call(bind(vm, method, x, kind), *args)


def _first_answer(vm: "Machine", *tries: tuple[Any, str, Any]) -> Any:
    for x, name, other in tries:
        if (result := special(vm, x, name, other)) is not MISSING and not vm.same(result, NotImplemented):
            return result
    return MISSING


def _binary(function: Callable[..., Any], name: str, vm: "Machine", a: Any, b: Any) -> Any:
    if type(a) is type(b) is int:
        return vm.native(function, a, b)
    kinds = vm.type_of(a), vm.type_of(b)
    if all(map(vm.is_atom, kinds)) or (kinds[0] is str and name == "mod"):
        if (
            name in ("eq", "ne")
            and kinds[0] is kinds[1]
            and kinds[0] in (str, int)
            and all(vm.special_type(x) is type(x) for x in (a, b))
        ):
            has_ref = isinstance(a, Ref) or isinstance(b, Ref)
            return (vm.reader.expect("{0} == {1}", a, b) if has_ref else a == b) == (name == "eq")
        result = vm.compute(function, (a, b), {})
        return vm.pin(result) if name in _MIRRORS else result
    tries = [(a, name, b), (b, _MIRRORS.get(name, f"r{name}"), a)]
    if kinds[1] is not kinds[0] and issubclass(kinds[1], kinds[0]):
        reflected = [vm.class_attribute(kind, f"__{tries[1][1]}__") for kind in kinds]
        tries = tries[::-1] if name in _MIRRORS or reflected[0] is not reflected[1] else tries
    if (result := _first_answer(vm, *[(a, f"i{name}", b)] * (function in IN_PLACE), *tries)) is not MISSING:
        return result
    if name in ("eq", "ne"):
        return vm.same(a, b) == (name == "eq")
    raise Raised(TypeError(f"unsupported operand types for {name}: {kinds[0].__name__!r} and {kinds[1].__name__!r}"))


def _by_special_method(function: Callable[..., Any], name: str, vm: "Machine", /, *args: Any, **kwargs: Any) -> Any:
    if not args or vm.is_atom(vm.type_of(args[0])):
        return vm.compute(function, args, kwargs)
    if function is operator.getitem and issubclass(vm.type_of(args[0]), type) and vm.type_of(args[0]) is type:
        raise Unsupported("a class is indexed")
    if kwargs or (result := special(vm, args[0], name, *args[1:])) is MISSING:
        raise Unsupported(f"a {vm.type_of(args[0]).__name__} has no __{name}__")
    return result


def _truth(vm: "Machine", x: Any = False) -> bool:
    kind = vm.type_of(x)
    if vm.is_atom(kind):
        return bool(vm.pin(x)) if kind is bool or vm.outside(x) is None else vm.reader.expect("not not {0}", x)
    if (result := special(vm, x, "bool")) is MISSING and (result := special(vm, x, "len")) is MISSING:
        return True
    return vm.truth(result)


def _contains(vm: "Machine", container: Any, item: Any) -> Any:
    if vm.is_atom(vm.type_of(container)):
        return vm.compute(operator.contains, (container, item), {})
    if (result := special(vm, container, "contains", item)) is not MISSING:
        return result
    return any(vm.equal(x, item) for x in vm.iterate(container))


def _iterator(vm: "Machine", x: Any, sentinel: Any = MISSING) -> Any:
    if sentinel is not MISSING:
        raise Unsupported("iter() is given a sentinel")
    if isinstance(x, Items | Generator):
        return x
    if vm.is_atom(vm.type_of(x)):
        return Items(vm.native(iter, vm.pin(x)))
    if (result := special(vm, x, "iter")) is not MISSING:
        return result
    if vm.type_of(vm.class_attribute(vm.type_of(x), "__getitem__")) is not FunctionType:
        raise Unsupported(f"a {vm.type_of(x).__name__} is iterated")
    return Items(_by_index(vm, x))


def _by_index(vm: "Machine", x: Any) -> Iterator[Any]:
    for index in range(2**63 - 1):
        try:
            yield vm.call(operator.getitem, x, index)
        except Raised as raised:
            if vm.is_a(raised, IndexError):
                return
            raise


def _next(vm: "Machine", iterator: Any, default: Any = MISSING) -> Any:
    if default is not MISSING:
        return default if (item := vm.advance(iterator)) is MISSING else item
    if isinstance(iterator, Generator):
        vm.tick += 1
        return iterator.send(None)
    if not isinstance(iterator, Items):
        return _by_special_method(next, "next", vm, iterator)
    if (item := vm.advance(iterator)) is MISSING:
        raise Raised(StopIteration())
    return item


def _reversed(vm: "Machine", x: Any) -> Any:
    if not vm.is_atom(vm.type_of(x)) and (result := special(vm, x, "reversed")) is not MISSING:
        return result
    return Items(vm.call(operator.getitem, x, i) for i in reversed(range(vm.index(vm.call(len, x)))))


def _text(function: Callable[..., Any], names: tuple[str, ...], vm: "Machine", /, *args: Any, **kwargs: Any) -> Any:
    for name in names if args and not kwargs else ():
        method = vm.class_attribute(vm.type_of(args[0]), f"__{name}__")
        if vm.type_of(method) is FunctionType:
            return vm.call(method, args[0], *((*args[1:], "")[:1] if name == "format" else ()))
    return vm.compute(function, args, kwargs)


MODELS: dict[Any, Callable[..., Any]] = {
    **{function: partial(_binary, function, name) for function, name in (BINARY | IN_PLACE).items()},
    **{
        function: partial(_by_special_method, function, name)
        for function, name in (UNARY | ITEMS | {len: "len"}).items()
    },
    **dict.fromkeys((bool, operator.truth), _truth),
    operator.not_: lambda vm, x: not vm.truth(x),
    operator.is_: lambda vm, a, b: vm.same(a, b),
    operator.contains: _contains,
    iter: _iterator,
    next: _next,
    reversed: _reversed,
    repr: partial(_text, repr, ("repr",)),
    str: partial(_text, str, ("str", "repr")),
    format: partial(_text, format, ("format", "str", "repr")),
}
