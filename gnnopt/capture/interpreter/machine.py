"""The interpreter's state, and the few things that all its parts ask of a value."""

import enum
import math
import operator
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType, UnionType
from typing import Any, NoReturn, TypeVar

from gnnopt.capture.interpreter import attributes, calls, containers, plain
from gnnopt.capture.interpreter.budget import Budget
from gnnopt.capture.interpreter.frames import Frame
from gnnopt.capture.interpreter.memo import Memo, dispatch_once
from gnnopt.capture.interpreter.objects import Generator, Items, Later, Super, View, Weak
from gnnopt.capture.interpreter.reads import Reader, Ref, key_of, looked_at
from gnnopt.capture.interpreter.signals import MISSING, GiveUp, Raised, Restart, Site, Stop, Unsupported
from gnnopt.capture.interpreter.state import State
from gnnopt.capture.problems import OverBudget, Problem
from gnnopt.plan.namespaces import namespace_of
from gnnopt.plan.terms import Call

T = TypeVar("T")

MAX_TICKS = 2_000_000
_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), UnionType}
    | {re.Pattern, re.Match}
)
_BUILT_IN = _ATOMS | calls.UNCHANGING | {tuple, list, dict, set, slice, MethodType, CellType, Items}
"""Kinds that pass for nothing else."""
_ALWAYS_OUTSIDE = (type, ModuleType, FunctionType, enum.Enum)


class Machine(ABC):
    """A subclass makes the opaque calls, and may give further kinds of value a meaning."""

    def __init__(self, call: Call, budget: Budget | None = None) -> None:
        self.reader, self.state, self.budget = Reader(call), State(self), budget or Budget(math.inf)
        self.memo = Memo()
        self.frames: list[Frame] = []
        self.generators: list[Generator] = []
        self.handling: Any = None
        """The exception whose handler is running."""
        self.breaks = self.tick = 0
        self.site: Site | None = None
        self.stop: Stop | None = None
        self.known_dicts: dict[int, Ref] = {}
        """Instances' dictionaries, whose type needs no guard."""
        self.entry: CodeType | None = None
        """Of the native function that started the interpreter."""
        self._own: dict[int, Any] = {}
        self._moved: dict[int, tuple[Any, Ref]] = {}
        self._namespaces: dict[int, tuple[Any, Ref]] = {}

    # For a subclass

    @abstractmethod
    def call_for_real(self, stop: Stop, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """End the plan with this call."""

    def is_atom(self, kind: type) -> bool:
        """Whether instances are immutable, hold no other object, and have only pure methods."""
        return kind in _ATOMS

    def special_type(self, x: Any) -> type:
        return type(x)

    def special_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return MISSING

    def special_function(self, code: CodeType, names: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return MISSING

    def special_value(self, x: Any, *, may_vary: bool) -> Any:
        """A value of no built-in kind, as a constant; or, if it may vary, as a `Ref`."""
        raise Unsupported(f"native code would look at a {self.type_of(x).__name__}")

    def is_keyed_by_identity(self, x: Any) -> bool:
        """Although its class has methods of its own to hash and compare it."""
        return False

    def is_library(self, frame: Frame) -> bool:
        """Whether a function is better made opaque as a whole than in parts."""
        return False

    def check_budget(self) -> None:  # noqa: B027
        """The budget's deadline has passed."""

    def note_fetched(self, item: Any) -> None:  # noqa: B027
        """A loop got this item through an opaque call."""

    def note_walk_by_hash(self) -> None:  # noqa: B027
        """A set gives its members in an order that another process may not share."""

    def where(self) -> str:
        return f"{self.frames[-1].code.co_filename}:{self.frames[-1].instruction.line}" if self.frames else ""

    # Calls

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.attempt(function, args, kwargs, dispatch_once)

    def attempt(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], follow: Callable[..., Any]) -> Any:
        """Follow a call if that can be done, and else make it for real."""
        self.tick += 1
        self.budget.work += 1
        if self.budget.work > self.budget.deadline:
            self.check_budget()
        if self.tick > MAX_TICKS and self.reader.is_recording:
            raise GiveUp(OverBudget("too much Python runs in one call", self.where()))
        site, outer, stop = Site(self.breaks, self.tick), self.site, self.stop
        if stop is None or stop.tick != site.tick:
            self.site = site
            try:
                return follow(self, function, args, kwargs)
            except Unsupported as refusal:
                problem = refusal.problem.at(self.where())
                target, problem = (refusal.site, problem) if refusal.site else self.widened(site, problem)
                stop = Stop(site.tick, problem)
                # Whatever was followed within the call may have changed private objects.
                if self.reader.is_recording and (target != site or (self.breaks, self.tick) != site):
                    self.restart_at(target, problem)
            finally:
                self.site = outer
        return self.call_for_real(stop, function, args, kwargs)

    def widened(self, site: Site, problem: Problem) -> tuple[Site, Problem]:
        """The call to make for real when this one is refused, and why."""
        for frame in reversed(self.frames):
            if frame.site is None or frame.site.breaks != self.breaks or not self.is_library(frame):
                break
            site = frame.site
        return site, problem

    def restart_at(self, site: Site | None, problem: Problem) -> NoReturn:
        """A call that began before the last opaque one cannot be taken back."""
        if site is None or site.breaks != self.breaks:
            raise GiveUp(problem)
        self.stop = Stop(site.tick, problem)
        raise Restart

    def native(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run pure native code on private values."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise Raised(error.with_traceback(None)) from None

    def compute(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, each_call: bool = False) -> Any:
        return plain.compute(self, function, args, kwargs, each_call)

    # Whose a value is

    def own(self, x: T) -> T:
        self._own[id(x)] = x
        return x

    def is_own(self, x: Any) -> bool:
        return id(x) in self._own

    def move(self, x: T, ref: Ref) -> T:
        """From here on a private object is only a name for one outside."""
        self._moved[id(x)] = x, ref
        return x

    def constant(self, x: T) -> T:
        """An object that is the same on every call, though what it holds may change."""
        if not self.is_atom(type(x)) and id(x) not in self._moved:
            self.move(x, Ref(x, None, x.__name__ if isinstance(x, type | ModuleType | FunctionType) else ""))
        return x

    def outside(self, x: Any) -> Ref | None:
        if type(x) is Ref:
            return x
        if moved := self._moved.get(id(x)):
            return moved[1]
        if not issubclass(type(x), _ALWAYS_OUTSIDE) or id(x) in self._own:
            return None
        return self._moved[id(self.constant(x))][1]

    def namespace(self, owner: Any) -> Ref:
        """Of a class; or a module's dictionary."""
        if id(owner) not in self._namespaces:
            table, path = (namespace_of(owner), f"{owner.__name__}.") if isinstance(owner, type) else (owner, "")
            self._namespaces[id(owner)] = owner, (ref := Ref(table, None, path, key=("namespace", key_of(owner))))
            self.state.key_views[id(ref)] = table.keys()
        return self._namespaces[id(owner)][1]

    # Looking at a value

    def type_of(self, x: Any) -> type:
        if (kind := type(x)) is Ref:
            ref = x
        elif kind in _BUILT_IN and id(x) not in self._moved:
            return kind
        elif (ref := self.outside(x)) is None:
            if kind is Later:
                raise Unsupported(x.problem)
            if kind is Weak:
                return weakref.ref
            if kind is View:
                return containers.VIEWS[x.part]
            return GeneratorType if kind is Generator else super if kind is Super else self.special_type(x)
        if (found := self.memo.types.get(ref)) is None:
            found = self.outside_type(ref)
            if self.reader.is_recording:
                self.memo.types[ref] = found
        return found

    def outside_type(self, ref: Ref) -> type:
        if id(ref) in self.known_dicts:
            return dict
        if ref.slot is None and not attributes.is_mutable(type(ref.value)):
            return type(ref.value)
        return self.reader.type_of(ref)

    def class_attribute(self, kind: type, name: str) -> Any:
        return attributes.class_attribute(self, kind, name)

    def pin(self, x: Any) -> Any:
        """The value itself, which later calls must have too."""
        if type(x) in _BUILT_IN and id(x) not in self._moved:
            return x
        if (ref := self.outside(x)) is None:
            return x if self.special_type(x) is type(x) else self.special_value(x, may_vary=False)
        if ref.varies and type(ref.value) is int:
            self.budget.fix(ref.key)
        return self.constant(ref.value if ref.slot is None else self.reader.expect("{0}", ref))

    def plain(self, x: Any) -> Any:
        return plain.plain(self, x)

    def as_key(self, x: Any) -> Any:
        return plain.as_key(self, x)

    def index(self, x: Any) -> Any:
        """An integer, or a slice of them."""
        if self.type_of(x) is slice:
            return slice(*(None if self.same(y, None) else self.index(y) for y in plain.bounds(self, x)))
        return self.pin(x if self.type_of(x) in (int, bool) else self.call(operator.index, x))

    def same(self, a: Any, b: Any) -> bool:
        if a is b:
            return True
        refs = self.outside(a), self.outside(b)
        operands = [x if ref is None else ref for x, ref in zip((a, b), refs, strict=True)]
        if any(not isinstance(x, Ref) and not self.is_atom(type(x)) and not calls.is_native(x) for x in operands):
            return False
        if not any(isinstance(x, Ref) and x.slot is not None for x in operands):
            return operator.is_(*(looked_at(x) for x in operands))
        return operands[0] is operands[1] or self.reader.expect("{0} is {1}", *operands)

    def truth(self, x: Any) -> bool:
        return x if type(x) is bool else self.pin(self.call(bool, x))

    def equal(self, a: Any, b: Any) -> bool:
        """As containers compare their items."""
        is_atom = self.is_atom(self.type_of(a))
        return a is b or (not is_atom and self.same(a, b)) or self.truth(self.call(operator.eq, a, b))

    def is_a(self, raised: Raised, kind: type) -> bool:
        return issubclass(self.type_of(raised.error), kind)

    # Iteration

    def advance(self, iterator: Any) -> Any:
        """The next item, or `MISSING`."""
        if isinstance(iterator, Items | Generator):
            self.tick += 1
            try:
                return iterator.step()
            except RuntimeError as error:
                if "during iteration" not in str(error):
                    raise
                raise Raised(error) from None
        try:
            return self.call(next, iterator)
        except Raised as raised:
            if self.is_a(raised, StopIteration):
                return MISSING
            raise

    def iterate(self, x: Any) -> Iterator[Any]:
        return plain.iterate(self, self.call(iter, x))

    def collect(self, x: Any) -> list[Any]:
        return plain.collect(self, x)

    def pairs(self, x: Any) -> list[tuple[Any, Any]]:
        """The keys and items of a mapping, or of an iterable of pairs."""
        return plain.pairs(self, x)

    def unpack(self, x: Any, before: int, after: int | None) -> list[Any]:
        return plain.unpack(self, x, before, after)
