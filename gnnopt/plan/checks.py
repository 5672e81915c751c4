"""What a plan reads of a call, and the guards on what it finds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from gnnopt.plan.terms import CALL, Call, Printer, Slot, Term

HEAP_TYPE = 1 << 9


class Change(NamedTuple):
    """What a failed guard means, and what the user can do if it keeps failing."""

    what: str
    cure: str = "Use it only in arithmetic with tensors, or outside the model."
    is_size: bool = False
    """Whether it is a number of rows that was taken for a constant. Another capture would do the same."""


class Test(IntEnum):
    """Files hold these numbers."""

    __test__ = False
    READ = 0
    """None: the value goes into a slot."""
    IS = 1
    EQUALS = 2
    """And has the same type, and the same sign if it is zero."""
    LIKE = 3
    """Equals, whatever the type."""
    ONCE = 4
    """None: a process does it before it first uses the plan."""


class Step(NamedTuple):
    term: Term
    test: Test
    answer: Any
    """For a read, the slot's number."""
    about: str | Change = ""

    @property
    def slot(self) -> int | None:
        return self.answer if self.test == Test.READ else None

    @property
    def name(self) -> str:
        return self.about.what if isinstance(self.about, Change) else self.about

    def accepts(self, found: Any) -> bool:
        match self.test:
            case Test.IS:
                return found is self.answer
            case Test.EQUALS if isinstance(self.answer, float | complex):
                return repr(found) == repr(self.answer)
            case Test.EQUALS:
                return type(found) is type(self.answer) and found == self.answer
            case Test.LIKE:
                return found == self.answer or repr(found) == repr(self.answer)
        return True


class Miss(NamedTuple):
    """The first step that failed."""

    position: int
    step: Step
    error: Exception | None
    """What it raised, if it did not simply find another answer."""
    found: Any
    values: dict[int, Any]
    """What had been read, by slot."""

    @property
    def change(self) -> Change:
        about = self.step.about
        return about if isinstance(about, Change) else Change(about or "its state")


class _Differs(Exception):
    pass


@dataclass(eq=False)
class Checks:
    first_slot: int
    """A call has this many values when they begin."""
    steps: list[Step]

    def miss(self, call: Call, *, explained: bool = False) -> Miss | None:
        """Makes the reads. After a miss the call is as it was."""
        function, positions = self._printed
        try:
            function(call, call.values)
        except Exception as error:
            # A read from one branch of the model may make no sense for a call that takes another.
            del call.values[self.first_slot :]
            inner: Any = error.__traceback__.tb_next  # type: ignore[union-attr]
            position, names = positions[inner.tb_lineno - 2], inner.tb_frame.f_locals if explained else {}
            values = {int(name[1:]): x for name, x in names.items() if name[1:].isdigit()}
            raised = error if explained and type(error) is not _Differs else None
            return Miss(position, self.steps[position], raised, names.get("x"), values)
        return None

    @functools.cached_property
    def _printed(self) -> tuple[Callable[..., Any], list[int]]:
        """The function, and the step of each of its lines."""
        printer, lines = Printer("v{}"), list[tuple[str, int]]()
        earlier, held, unstored = set[int](), self.first_slot, set[int]()
        typed: dict[str, int] = {}

        def store() -> None:
            nonlocal held
            lines.extend((f"values[{slot}] = v{slot}", 0) for slot in sorted(unstored) if slot < held)
            if later := range(held, max(unstored, default=0) + 1):
                lines.append((f"values += {', '.join(f'v{x}' if x in unstored else 'None' for x in later)},", 0))
                held = later.stop
            unstored.clear()

        for position, step in enumerate(self.steps):
            if step.test == Test.ONCE:
                continue
            for x in step.term.operands:
                if type(x) is Slot and x.number < self.first_slot:
                    earlier.add(x.number)
                elif x is CALL:
                    store()
            expression = printer.spell(step.term)
            if step.test == Test.READ:
                lines.append((f"v{step.answer} = {expression}", position))
                unstored.add(step.answer)
                continue
            line = f"if {_failure(printer, step, expression)}: raise {printer.constant(_Differs)}", position
            # A guard on a value takes the place of one on its type, unless that can be assigned.
            if expression in typed and step.test != Test.LIKE and not type(step.answer).__flags__ & HEAP_TYPE:
                lines[typed.pop(expression)] = line
                continue
            if step.term.template == "type({0})":
                typed[expression[5:-1]] = len(lines)
            lines.append(line)
        store()
        lines[:0] = [(f"v{slot} = values[{slot}]", 0) for slot in sorted(earlier)]
        return printer.function([line for line, _ in lines]), [position for _, position in lines]


def _failure(printer: Printer, step: Step, expression: str) -> str:
    """`not step.accepts(...)`, with no call in the usual cases."""
    answer = printer.constant(step.answer)
    if step.test == Test.IS:
        return f"{expression} is not {answer}"
    if step.test == Test.EQUALS and not (isinstance(step.answer, float | complex) and not abs(step.answer) > 0):
        kind = printer.constant(type(step.answer))
        return f"(x := {expression}) is not {answer} and (type(x) is not {kind} or x != {answer})"
    return f"(x := {expression}) is not {answer} and not {printer.constant(step)}.accepts(x)"
