"""What capture leaves: all that one stretch of a call does, ready to be done again without the model's Python."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType, FunctionType
from typing import Any

from gnnopt.capture.interpreter.rebuild import Plan
from gnnopt.capture.interpreter.script import Call, Script
from gnnopt.capture.interpreter.signals import Stop
from gnnopt.capture.problems import OverBudget, Problem
from gnnopt.ir.program import Program
from gnnopt.ir.recipe import Source

Caller = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Calls a function with arguments and keyword arguments."""


@dataclass
class Trace:
    program: Program
    edge_counts: list[Source]
    """Of each graph that the program uses."""
    uncompiled: list[Problem]
    """Any message passing that no kernel will do."""
    exact: bool
    """Whether it holds for one set of sizes only, because some are too small to stand for others."""
    strides_show: bool
    """Whether inputs with other strides would give other numbers."""
    saves_after_writing: bool
    """Whether eager changes state before it has kept all for backward, and so again when a checkpoint recomputes."""


class Ending(Enum):
    RETURNS = auto()
    RAISES = auto()
    CALLS = auto()
    """An opaque call, after which one of the `following` stretches goes on."""


@dataclass(eq=False)
class Stretch:
    script: Script
    trace: Trace | None
    """None if it computes no tensor."""
    ending: Ending
    effects: list[Plan]
    last: Plan
    """The result, the exception, or the function with its arguments."""
    output_places: list[int]
    places: int
    stop: Stop | None = None
    first_place: int = 0
    """The slot at which the objects that it makes begin. The call's result and its exception come after them."""
    caller: Caller | None = None
    following: list["Stretch"] = field(default_factory=list)
    executable: Any = None

    @property
    def is_left_to_python(self) -> bool:
        """Whether its opaque call is of a function that ran out of budget, whose children are still compiled."""
        return self.stop is not None and isinstance(self.stop.problem, OverBudget)

    def write(self, call: Call, outputs: Sequence[Any]) -> list[Any]:
        """Store what it stores outside itself. Returns the objects at its places."""
        made: list[Any] = [None] * self.places
        for place, output in zip(self.output_places, outputs, strict=True):
            made[place] = output
        for effect in self.effects:
            effect(call, made)
        return made

    def conclude(self, call: Call, outputs: Sequence[Any], around: Callable[..., Any] | None = None) -> Any:
        """Do all that comes after the program. If given, `around(caller, function, args, kwargs)` calls."""
        last = self.last(call, made := self.write(call, outputs))
        if self.ending is Ending.RETURNS:
            return last
        if self.caller is None:
            raise last
        try:
            made += around(self.caller, *last) if around else self.caller(*last), None
        except BaseException as error:
            # The model's own handlers come next.
            made += None, error
        call.values += made
        call.memo.clear()
        return None


_CALL = eval("lambda function, args, kwargs: function(*args, **kwargs)").__code__


@functools.lru_cache(1024)
def _code_at(file: str, name: str, line: int) -> CodeType:
    return _CALL.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line)


def caller_at(code: CodeType, names: dict[str, Any], line: int) -> Caller:
    """Makes a call from the model's own line, as far as tracebacks, warnings and logs can tell."""
    return FunctionType(_code_at(code.co_filename, code.co_name, line), names)
