"""What a plan hands to the outside: the terms that make each private object afresh on every call."""

import functools
import gc
import inspect
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter import attributes, calls, containers
from gnnopt.capture.interpreter.frames import Frame
from gnnopt.capture.interpreter.objects import Later, Super, View, Weak
from gnnopt.capture.interpreter.reads import Ref, source_of
from gnnopt.plan.terms import Made, Term, calling

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.machine import Machine


class Unbuildable(Exception):
    """The argument is the object."""


class Builder:
    """Each object becomes a term, or a place that an earlier step has filled."""

    def __init__(self, vm: "Machine", special: Callable[["Builder", Any], Term | None]) -> None:
        self._vm, self._special = vm, special
        self.objects: list[Any] = []
        """Each at its place."""
        self.steps: list[tuple[int | None, Term]] = []
        self.afterwards: list[Callable[[], None]] = []
        """For the moment when all has been built."""
        self._places: dict[int, int] = {}

    def place(self, x: Any) -> int:
        if id(x) not in self._places:
            self._places[id(x)] = len(self.objects)
            self.objects.append(x)
        return self._places[id(x)]

    def made(self, x: Any) -> Term:
        return Term("{0}", (Made(self.place(x)),))

    def call(self, function: Callable[..., Any], *args: Any) -> Term:
        return calling(function, *map(self.plan, args))

    def do(self, term: Term) -> None:
        self.steps.append((None, term))

    def once(self, x: Any, make: Callable[[], Term], fill: Callable[[], Iterable[Term]] = tuple) -> Term:
        """The object exists before it is filled, so that it may hold itself."""
        first = make()
        self.steps.append((self.place(x), first))
        for step in fill():
            self.do(step)
        return self.made(x)

    def plan(self, x: Any) -> Term:
        if id(x) in self._places:
            return self.made(x)
        if type(x) is Later and self._vm.outside(x) is None:
            return self.once(x, lambda: self.call(x.function, x.operand))
        if (term := self._special(self, x)) is not None:
            return term
        if (ref := self._vm.outside(x)) is not None:
            return source_of(ref)
        kind = type(x)
        if self._vm.is_atom(kind) or calls.is_native(x) or kind is types.CodeType:
            return Term("{0}", (x,))
        if kind is tuple:
            return Term(f"({''.join(f'{{{i}}}, ' for i in range(len(x)))})", [*map(self.plan, x)])
        if kind is slice:
            return self.call(slice, x.start, x.stop, x.step)
        if kind is MethodType:
            return self.call(MethodType, x.__func__, x.__self__)
        if kind is View:
            return self.call(operator.methodcaller(x.part), x.mapping)
        if kind is Weak:
            return self.call(weakref.ref, x.target)
        if kind is Super:
            return self.call(super, x.after, x.instance)
        if kind is functools.partial:
            return self.call(_partial, x.func, x.args, x.keywords)
        if kind is CellType:
            return self.once(
                x,
                lambda: self.call(CellType),
                lambda: [self.call(setattr, x, "cell_contents", y) for y in gc.get_referents(x)],
            )
        if kind is FunctionType:
            return self._function(x)
        if containers.storage_type(kind) in containers.VIEWS.values():
            return self.call(list, list(x))
        if self._vm.is_own(x) or containers.storage_type(kind) or isinstance(x, BaseException | types.SimpleNamespace):
            return self.once(x, lambda: self._new(x), lambda: self._contents(x))
        raise Unbuildable(x)

    def _function(self, x: FunctionType) -> Term:
        fresh = [cell for cell in x.__closure__ or () if self._is_new(cell)]
        for cell in fresh:
            self.once(cell, lambda: self.call(CellType))

        def first() -> Term:
            parts = self.plan(x.__defaults__), self.plan(x.__closure__)
            return calling(FunctionType, x.__code__, x.__globals__, x.__name__, *parts)

        def fill() -> Iterator[Term]:
            yield from (self.call(setattr, cell, "cell_contents", y) for cell in fresh for y in gc.get_referents(cell))
            yield from (
                self.call(setattr, x, name, y) for name, y in {"__kwdefaults__": x.__kwdefaults__, **vars(x)}.items()
            )

        return self.once(x, first, fill)

    def _is_new(self, x: Any) -> bool:
        return id(x) not in self._places and self._vm.outside(x) is None

    def _new(self, x: Any) -> Term:
        kind: Any = type(x)
        base: Any = next(
            base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        )
        if isinstance(x, tuple | frozenset):
            return self.call(base.__new__, kind, tuple(containers.storage_type(kind).__iter__(x)))
        if isinstance(x, BaseException):
            return self.call(_error, base, kind, x.args)
        return self.call(deque, (), x.maxlen) if kind is deque else self.call(base.__new__, kind)

    def _contents(self, x: Any) -> Iterator[Term]:
        kind, storage = type(x), containers.storage_type(type(x))
        if storage in (dict, defaultdict, OrderedDict):
            base: Any = OrderedDict if storage is OrderedDict else dict
            yield from (self.call(base.__setitem__, x, key, item) for key, item in base.items(x))
        elif storage in (list, deque, set):
            yield self.call(set.update if storage is set else storage.extend, x, tuple(storage.__iter__(x)))
        if isinstance(x, attributes.TWISTER):
            yield self.call(attributes.TWISTER.setstate, x, attributes.TWISTER.getstate(x))
        if storage is defaultdict:
            yield self.call(setattr, x, "default_factory", x.default_factory)
        if kind.__dictoffset__:
            yield self.call(_set_attributes, x, object.__getattribute__(x, "__dict__"))
        for field in (y for base in kind.__mro__ if attributes.is_mutable(base) for y in vars(base).values()):
            if isinstance(field, types.MemberDescriptorType) and not isinstance(x, tuple) and _is_set(field, x):
                yield self.call(field.__set__, x, field.__get__(x))


def _partial(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **kwargs)


def _error(base: Any, kind: type, args: tuple[Any, ...]) -> BaseException:
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def _set_attributes(x: Any, table: dict[str, Any]) -> None:
    if issubclass(type(x), types.SimpleNamespace):
        vars(x).update(table)
    else:
        object.__setattr__(x, "__dict__", table)


def _is_set(field: Any, x: Any) -> bool:
    try:
        field.__get__(x)
    except AttributeError:
        return False
    return True


_OWN_FRAMES = tuple(
    f"{__package__}.{name}" for name in ("attributes", "containers", "functions", "operators", "plain", "state")
)
_NEVER_ENTERED = (Ref, type, types.ModuleType, types.CodeType, types.FrameType, types.TracebackType)


def reachable(
    vm: "Machine", roots: list[Any], helpers: tuple[str, ...], is_leaf: Callable[[Any], bool]
) -> Iterator[Any]:
    """Every private object that `roots` hold or the rest of the call may use, in a repeatable order.

    Besides the interpreted frames, models and code from the `helpers` modules may be waiting for a call to return.
    """
    pending: list[Any] = [*roots, vm.handling, *vm.frames]
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not vm.entry:
        if (frame.f_globals.get("__name__") or "").startswith(_OWN_FRAMES + helpers):
            pending += frame.f_locals.values()
        frame = frame.f_back
    seen: dict[int, Any] = {}
    while pending:
        x = pending.pop()
        if x is vm or x is vm.state or issubclass(type(x), _NEVER_ENTERED) or vm.is_atom(type(x)) or id(x) in seen:
            continue
        if type(x) is FunctionType and not vm.is_own(x):
            pending += x.__closure__ or () if (x.__module__ or "").startswith(_OWN_FRAMES + helpers) else ()
        elif vm.outside(x) is not None:
            continue
        elif is_leaf(x):
            yield x
        elif type(x) is FunctionType:
            pending += [x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x)]
        elif type(x) is Frame:
            pending += x.contents()
        elif not calls.is_native(x):
            yield x
            pending += gc.get_referents(x)
        seen[id(x)] = x
