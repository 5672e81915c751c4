"""Makes the model's reads for real, and writes them down with the answers that it relied on."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from gnnopt.plan.checks import HEAP_TYPE, Change, Checks, Step, Test
from gnnopt.plan.terms import CALL, Call, Slot, Term, evaluator

_BY_VALUE = (int, float, complex, str, bytes, tuple, range)
BY_ID = "id"
"""Follows an object's id in a key."""


class Ref:
    """A value from outside. On a later call it is whatever the same reads find, which is kept in `slot`."""

    __slots__ = ("home", "key", "path", "slot", "value", "varies")

    def __init__(self, value: Any, slot: int | None = None, path: str = "", key: Hashable = None) -> None:
        self.value, self.slot, self.path = value, slot, path
        self.key = key or (key_of(value) if slot is None else slot)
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


def key_of(x: Any) -> Hashable:
    if type(x) is Ref:
        return x.key
    kind: Any = type(x)
    if kind is tuple:
        return kind, *map(key_of, x)
    return (kind, repr(x)) if kind in _BY_VALUE or x is None or kind is bool else (id(x), BY_ID)


def term_of(template: str, *args: Any) -> Term:
    return Term(template, [x if type(x) is not Ref else x.value if x.slot is None else Slot(x.slot) for x in args])


def source_of(ref: Ref) -> Term:
    return term_of("{0}", ref)


def change_of_keys(mapping: Ref) -> Change:
    cure = "Give it the same keys at every call: an edge type that a batch lacks can have empty edges."
    return Change(f"the set of keys of {mapping.path or 'a dictionary'}", cure)


class Log:
    """Of one plan."""

    def __init__(self, first_slot: int) -> None:
        self.first_slot = first_slot
        self.steps: list[Step] = []
        self.known: dict[Hashable, Any] = {}
        """The slot of each read, and each answer."""
        self._absent: dict[int, tuple[Any, list[str]]] = {}
        self.apart: dict[int, Ref] = {}
        """By its id, each of the objects of which no two may be one."""

    def add_absent(self, keys: Any, name: str) -> None:
        """Most guards say that some class lacks some name, and one call checks all of a class's."""
        self._absent.setdefault(id(keys), (keys, []))[1].append(name)

    def checks(self) -> Checks:
        absent = (Term("{0}.isdisjoint({1})", (keys, tuple(names))) for keys, names in self._absent.values())
        steps = self.steps + [Step(x, Test.IS, True, "a class or a global") for x in absent]
        if self.apart:
            template = f"{{0}}({', '.join(f'{{{i + 1}}}' for i in range(len(self.apart)))})"
            steps.append(Step(term_of(template, _are_distinct, *self.apart.values()), Test.IS, True, "what is shared"))
        return Checks(self.first_slot, steps)


def _are_distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


class Reader:
    """A template is an expression over its arguments, as in a `Term`.

    While a plan that has already run is being retraced, its reads are answered from what the call found then.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.by_value: tuple[type, ...] = _BY_VALUE
        self.is_recording = True
        self.log = Log(len(call.values))
        self._replayed: dict[Hashable, Any] = {}
        self._seen: dict[Hashable, Any] = {}

    def begin(self, replayed: dict[Hashable, Any] | None) -> None:
        """After an opaque call nothing that was read still holds."""
        self._seen, self._replayed = {}, replayed or {}

    def evaluate(self, template: str, args: tuple[Any, ...]) -> Any:
        values = [x.value if type(x) is Ref else self.call if x is CALL else x for x in args]
        return evaluator(template, len(args))(*values)

    def read(self, template: str, *args: Any, path: str = "", key: Hashable = None) -> Ref:
        key = "read", template, key or tuple(map(key_of, args))
        if key not in self._seen:
            values = self.call.values
            path = path or next((x.path for x in args if isinstance(x, Ref)), "")
            if key in self._replayed:
                ref = Ref(values[self._replayed[key]], self._replayed[key], path)
            elif not self.is_recording:
                ref = Ref(self.evaluate(template, args), None, path)
            else:
                ref = Ref(value := self.evaluate(template, args), len(values), path)
                self.log.steps.append(Step(term_of(template, *args), Test.READ, len(values), path))
                self.log.known[key] = len(values)
                values.append(value)
            ref.varies = any(isinstance(x, Ref) and x.varies for x in args)
            if (given := self.call.arguments) and (ref.varies or ref.value is given):
                ref.varies = not isinstance(ref.value, self.call.fixed_kinds)
            self._seen[key] = ref, args
        return self._seen[key][0]

    def expect(self, template: str, *args: Any, about: str | Change = "", key: Hashable = None) -> Any:
        """The answer, which later calls must give too."""
        return self._answer(template, args, key, lambda answer: self._guard(template, args, answer, about))

    def once(self, template: str, *args: Any) -> Any:
        """Something whose effect lasts for the process, such as an import."""
        result = self.evaluate(template, args)
        if self.is_recording and not self._replayed:
            self.log.steps.append(Step(term_of(template, *args), Test.ONCE, None))
        return result

    def keep_apart(self, ref: Ref) -> None:
        """From all others that this is asked for. One guard then stands for every pair of them."""
        if self.is_recording and not self._replayed:
            first = self.log.apart.setdefault(id(ref.value), ref)
            if first.key != ref.key:
                self.expect("{0} is {1}", first, ref)

    def recall(self, key: Hashable, decide: Callable[[], Any]) -> Any:
        """A choice that needs no guard, and that must be made alike each time that a plan is traced."""
        if key in self._replayed:
            return self._replayed[key]
        return self.log.known[key] if key in self.log.known else self.log.known.setdefault(key, decide())

    def type_of(self, ref: Ref) -> type:
        if (pinned := self._seen.get(("expect", "{0}", (ref.key,)))) and not type(pinned[0]).__flags__ & HEAP_TYPE:
            return type(pinned[0])
        return self.expect("type({0})", ref)

    def has(self, mapping: Ref, name: Any, template: str, keys: Any = None, *, is_read_next: bool = False) -> bool:
        """`keys` is a live view of the mapping's, if it is the same mapping on every call."""

        def guard(answer: bool) -> None:
            if not answer and keys is not None:
                self.log.add_absent(keys, name)
            elif not (answer and is_read_next):
                self._guard(template, (mapping, name), answer, change_of_keys(mapping))

        return self._answer(template, (mapping, name), None, guard)

    def _answer(self, template: str, args: tuple[Any, ...], key: Hashable, guard: Callable[[Any], None]) -> Any:
        key = "expect", template, key or tuple(map(key_of, args))
        if key not in self._seen:
            if key in self._replayed:
                answer = self._replayed[key]
            elif not self.is_recording:
                answer = self.evaluate(template, args)
            else:
                answer = self.log.known[key] = self.evaluate(template, args)
                guard(answer)
            self._seen[key] = answer, args
        return self._seen[key][0]

    def _guard(self, template: str, args: tuple[Any, ...], answer: Any, about: str | Change) -> None:
        about = about or next((x.path for x in args if isinstance(x, Ref) and x.path), "")
        is_by_value = isinstance(answer, self.by_value) and type(answer) is not bool
        self.log.steps.append(Step(term_of(template, *args), Test.EQUALS if is_by_value else Test.IS, answer, about))


def looked_at(x: Any) -> Any:
    """What it is in this call. No guard holds that."""
    return x.value if type(x) is Ref else x
