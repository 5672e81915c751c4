"""The reads that a stretch made and the answers that it relied on, as a function that repeats them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

NAMES: dict[str, Any] = {"math": math}
"""The modules that a template may name."""
_HEAP_TYPE = 1 << 9
_BY_VALUE = (int, float, complex, str, bytes, tuple, range)


class Ref:
    """A value from outside. On a later call it is whatever the same reads find, which is kept in `slot`."""

    __slots__ = ("home", "key", "path", "slot", "value", "varies")

    def __init__(self, value: Any, slot: int | None = None, path: str = "", key: Hashable = None) -> None:
        self.value, self.slot, self.path = value, slot, path
        self.key = key or (_key(value) if slot is None else slot)
        """Names it in one trace as in another."""
        self.varies = False
        """Whether it can be expected to differ from call to call."""
        self.home = ""
        """The path of the container that it was found in."""

    def __bool__(self) -> NoReturn:
        raise AssertionError(f"native code looked at {self.path}")

    def __call__(self) -> NoReturn:
        """Only so that a method or a partial can hold it."""
        raise AssertionError(f"native code called {self.path}")


class Call:
    """All that one call has read and computed so far."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self.memo: dict[Any, Any] = {}
        """For whatever sources share during a stretch."""
        self.eager_masks = False
        """Whether dropout on edges must draw what eager would."""
        self.arguments: tuple[Any, ...] | None = None
        """Set for a trace that will never be made again. What is read from this tuple is then taken to vary."""
        self.fixed_kinds: tuple[type, ...] = ()
        """The exceptions to that."""


CALL = Ref(None, key="call")
"""Stands for the `Call` among a template's arguments."""


class Change(NamedTuple):
    """What a failed guard means, and what the user can do if it keeps failing."""

    what: str
    cure: str = "Use it only in arithmetic with tensors, or outside the model."
    is_size: bool = False
    """Whether it is a number of rows that was taken for a constant. Another capture would do the same."""


class Slot(NamedTuple):
    number: int


class Step(NamedTuple):
    """A read into `slot`, or with none a guard. Each operand is a `Slot`, `CALL` or a constant."""

    template: str
    operands: tuple[Any, ...]
    slot: int | None = None
    answer: Any = None
    about: str = ""


class Script:
    def __init__(self, first_slot: int) -> None:
        self.first_slot = first_slot
        self.steps: list[Step] = []
        """The reads and guards as data, if the call has `arguments`."""
        self.known: dict[Hashable, Any] = {}
        """The slot of each read, and each answer."""
        self._lines: list[tuple[str, str | Change]] = []
        """Each with what it is about."""
        self._absent: dict[str, list[str]] = defaultdict(list)
        self._constants: dict[str, Any] = dict(NAMES)
        self._names: dict[int, str] = {}
        self._typed: dict[str, int] = {}
        self._earlier: set[int] = set()
        self._unstored: list[str] = []

    def spell(self, x: Any) -> str:
        if x is CALL:
            self._store()
            return "call"
        if isinstance(x, Ref) and x.slot is not None:
            if x.slot < self.first_slot:
                self._earlier.add(x.slot)
            return f"v{x.slot}"
        x = x.value if isinstance(x, Ref) else x
        # Even a string goes by name: the user's text is never part of the source.
        self._constants[name := self._names.setdefault(id(x), f"c{len(self._names)}")] = x
        return name

    def add_read(self, expression: str, slot: int, about: str) -> None:
        self._lines.append((f"v{slot} = {expression}", about))
        self._unstored.append(f"v{slot}")

    def add_guard(self, expression: str, answer: Any, about: str | Change, *, by_value: bool) -> None:
        if not by_value:
            test = f"({expression}) is not {self.spell(answer)}"
        elif isinstance(answer, float | complex) and (answer != answer or not answer):
            test = f"repr({expression}) != {self.spell(repr(answer))}"
        else:
            kind, same = self.spell(type(answer)), self.spell(answer)
            test = f"(x := {expression}) is not {same} and (type(x) is not {kind} or x != {same})"
        line = f"if {test}: raise LookupError", about
        # A guard on a value takes the place of one on its type, unless that can be assigned.
        if (place := self._typed.get(expression)) is not None and not type(answer).__flags__ & _HEAP_TYPE:
            self._lines[place] = line
            return
        if expression.startswith("type(v"):
            self._typed[expression[5:-1]] = len(self._lines)
        self._lines.append(line)

    def add_absent(self, keys: Any, name: str) -> None:
        """Most guards say that some class lacks some name, and one call checks all of a class's."""
        self._absent[self.spell(keys)].append(name)

    def _store(self) -> None:
        if self._unstored:
            self._lines.append((f"values += {', '.join(self._unstored)},", ""))
            self._unstored = []

    @functools.cached_property
    def _function(self) -> Callable[[Call, list[Any]], None]:
        self._store()
        self._lines[:0] = [(f"v{slot} = values[{slot}]", "") for slot in self._earlier] + [
            (f"if not {keys}.isdisjoint({self.spell(tuple(names))}): raise LookupError", "a class or a global")
            for keys, names in self._absent.items()
        ]
        source = "\n    ".join(["def guards(call, values):", *(line for line, _ in self._lines), "pass"])
        exec(compile(source, "<guards>", "exec"), self._constants)
        return self._constants["guards"]

    def miss(self, call: Call) -> tuple[int, Change] | None:
        """Repeats the reads. If an answer differs: how far it got, and what has changed."""
        function = self._function
        try:
            function(call, call.values)
        except Exception as error:
            # A read from one branch of the model may make no sense for a call that takes another.
            del call.values[self.first_slot :]
            line = error.__traceback__.tb_next.tb_lineno - 2  # type: ignore[union-attr]
            about = self._lines[line][1]
            return line, about if isinstance(about, Change) else Change(about or "its state")
        return None


@functools.lru_cache(4096)
def evaluator(template: str, count: int) -> Callable[..., Any]:
    """A template is gnnopt's own text. The user's, such as a key, is always among its operands."""
    names = [f"x{i}" for i in range(count)]
    function = eval(f"lambda {', '.join(names)}: {template.format(*names)}", dict(NAMES))
    function.template = template
    return function


def _key(x: Any) -> Hashable:
    if type(x) is Ref:
        return x.key
    kind: Any = type(x)
    if kind is tuple:
        return kind, *map(_key, x)
    return (kind, repr(x)) if kind in _BY_VALUE else (id(x),)


class Reader:
    """Makes the reads for real and writes them into `script`. A template is an expression over its arguments.

    While a stretch that has already run is being retraced, its reads are answered from what the call found then.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.by_value: tuple[type, ...] = _BY_VALUE
        self.is_recording = True
        self.script = Script(len(call.values))
        self._replayed: dict[Hashable, Any] = {}
        self._seen: dict[Hashable, Any] = {}

    def begin(self, replayed: Script | None) -> None:
        """After an opaque call nothing that was read still holds."""
        self._seen, self._replayed = {}, replayed.known if replayed else {}

    def evaluate(self, template: str, args: tuple[Any, ...]) -> Any:
        values = (self.call if x is CALL else x.value if isinstance(x, Ref) else x for x in args)
        return evaluator(template, len(args))(*values)

    def read(self, template: str, *args: Any, path: str = "", key: Hashable = None) -> Ref:
        key = "read", template, key or tuple(map(_key, args))
        if key not in self._seen:
            values = self.call.values
            path = path or next((x.path for x in args if isinstance(x, Ref)), "")
            if key in self._replayed:
                ref = Ref(values[self._replayed[key]], self._replayed[key], path)
            elif not self.is_recording:
                ref = Ref(self.evaluate(template, args), None, path)
            else:
                ref = Ref(value := self.evaluate(template, args), len(values), path)
                self.script.add_read(template.format(*map(self.script.spell, args)), len(values), path)
                self.script.known[key] = len(values)
                self._note(template, args, slot=len(values))
                values.append(value)
            ref.varies = any(isinstance(x, Ref) and x.varies for x in args)
            if (given := self.call.arguments) and (ref.varies or ref.value is given):
                ref.varies = not isinstance(ref.value, self.call.fixed_kinds)
            self._seen[key] = ref, args
        return self._seen[key][0]

    def expect(self, template: str, *args: Any, about: str | Change = "", key: Hashable = None) -> Any:
        """The answer, which later calls must give too."""
        return self._answer(template, args, key, lambda answer: self._guard(template, args, answer, about))

    def recall(self, key: Hashable, decide: Callable[[], Any]) -> Any:
        """A choice that needs no guard, and that a stretch must make alike each time that it is traced."""
        if key in self._replayed:
            return self._replayed[key]
        return self.script.known[key] if key in self.script.known else self.script.known.setdefault(key, decide())

    def type_of(self, ref: Ref) -> type:
        if (pinned := self._seen.get(("expect", "{0}", (ref.key,)))) and not type(pinned[0]).__flags__ & _HEAP_TYPE:
            return type(pinned[0])
        return self.expect("type({0})", ref)

    def has(self, mapping: Ref, name: Any, template: str, keys: Any = None, *, is_read_next: bool = False) -> bool:
        """`keys` is a live view of the mapping's, if it is the same mapping on every call."""

        def guard(answer: bool) -> None:
            if not answer and keys is not None:
                self.script.add_absent(keys, name)
            elif not (answer and is_read_next):
                self._guard(template, (mapping, name), answer, change_of_keys(mapping))

        return self._answer(template, (mapping, name), None, guard)

    def _answer(self, template: str, args: tuple[Any, ...], key: Hashable, guard: Callable[[Any], None]) -> Any:
        key = "expect", template, key or tuple(map(_key, args))
        if key not in self._seen:
            if key in self._replayed:
                answer = self._replayed[key]
            elif not self.is_recording:
                answer = self.evaluate(template, args)
            else:
                answer = self.script.known[key] = self.evaluate(template, args)
                guard(answer)
            self._seen[key] = answer, args
        return self._seen[key][0]

    def _guard(self, template: str, args: tuple[Any, ...], answer: Any, about: str | Change) -> None:
        about = about or next((x.path for x in args if isinstance(x, Ref) and x.path), "")
        expression = template.format(*map(self.script.spell, args))
        self._note(template, args, answer=answer, about=about.what if isinstance(about, Change) else about)
        self.script.add_guard(
            expression, answer, about, by_value=isinstance(answer, self.by_value) and type(answer) is not bool
        )

    def _note(self, template: str, args: tuple[Any, ...], **outcome: Any) -> None:
        if self.call.arguments is not None:
            self.script.steps.append(Step(template, tuple(map(_operand, args)), **outcome))


def change_of_keys(mapping: Ref) -> Change:
    cure = "Give it the same keys at every call: an edge type that a batch lacks can have empty edges."
    return Change(f"the set of keys of {mapping.path or 'a dictionary'}", cure)


def _operand(x: Any) -> Any:
    if x is CALL or not isinstance(x, Ref):
        return x
    return x.value if x.slot is None else Slot(x.slot)


def described(source: Callable[[Call], Any], template: str, *args: Any) -> Callable[[Call], Any]:
    """The same function, with the read that it amounts to as its `step`."""
    vars(source)["step"] = Step(template, tuple(map(_operand, args)))
    return source


def source_of(ref: Ref) -> Callable[[Call], Any]:
    slot, value = ref.slot, ref.value if ref.slot is None else None
    return described((lambda call: value) if slot is None else lambda call: call.values[slot], "{0}", ref)
