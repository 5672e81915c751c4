"""All that one part of a call does, ready to be done again without the model's Python."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from gnnopt.plan.checks import Checks
from gnnopt.plan.terms import Call, Printer

if TYPE_CHECKING:
    import torch

    from gnnopt.capture.interpreter.signals import Stop
    from gnnopt.capture.problems import Problem
    from gnnopt.capture.trace import Trace
    from gnnopt.plan.programs import Programs

Caller = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Calls a function with arguments and keyword arguments."""


@dataclass(eq=False)
class Writes:
    """What follows the program. The objects that it makes each have a place."""

    outputs: Sequence[int]
    """The places of the program's results."""
    places: int
    steps: Sequence[tuple[int | None, Any]]
    """Terms in order, each with the place that keeps its value, if one does."""
    last: Any
    """The result, the exception, or the function with its arguments."""

    @functools.cached_property
    def _printed(self) -> Callable[..., Any]:
        printer = Printer()
        lines = [f"made[{x}] = " * (x is not None) + printer.spell(term) for x, term in self.steps]
        return printer.function([*lines, f"return {printer.spell(self.last)}"])

    def run(self, call: Call, outputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The last value, and the object at each place."""
        made: list[Any] = [None] * self.places
        for place, output in zip(self.outputs, outputs, strict=True):
            made[place] = output
        return self._printed(call, call.values, made), made


class Request(NamedTuple):
    """The call's first value is the function, and its arguments follow."""

    positional: int
    keywords: tuple[str, ...]


class Ending(Enum):
    RETURNS = auto()
    RAISES = auto()
    CALLS = auto()
    """An opaque call, after which one of the `following` plans goes on."""


class Line(NamedTuple):
    """Of the model's source."""

    file: str
    function: str
    number: int
    names: dict[str, Any]
    """Its globals."""

    def caller(self) -> Caller:
        """Makes a call from this line, as far as tracebacks, warnings and logs can tell."""
        return FunctionType(_code_at(self.file, self.function, self.number), self.names)


@dataclass(eq=False)
class Plan:
    checks: Checks
    writes: Writes
    ending: Ending = Ending.RETURNS
    programs: "Programs | None" = None
    """None if it computes no tensor."""
    device: "torch.device | None" = None
    """Where its graph operators run, if it has any."""
    is_plain: bool = False
    """Whether the function passes no message, and is simply called."""
    passes_messages: bool = False
    saves_after_writing: bool = False
    """Whether eager changes state before it has kept all for backward, and so again when a checkpoint recomputes."""
    losses: list[tuple["Problem", str]] = field(default_factory=list)
    """What the user must be told, each with its consequence."""
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """The slot of each free size, and the value for which its programs were optimised."""

    # If it ends with an opaque call
    stop: "Stop | None" = None
    line: Line | None = None
    following: list["Plan"] = field(default_factory=list)
    first_place: int = 0
    """The slot at which the objects that it makes begin. The call's result and its exception come after them."""
    known: dict[Hashable, Any] = field(default_factory=dict)
    """Each read's slot and each answer, from which a later capture can go through it again."""

    # Not stored
    trace: "Trace | None" = None
    entry: Any = None
    """Its place in the cache, if it has one."""

    @property
    def is_left_to_python(self) -> bool:
        """Whether its opaque call is of a function that ran out of budget, whose children are still compiled."""
        return self.stop is not None and self.stop.problem.calls_compiled_children

    @functools.cached_property
    def _caller(self) -> Caller:
        assert self.line is not None
        return self.line.caller()

    def conclude(self, call: Call, outputs: Sequence[Any], around: Callable[..., Any] | None = None) -> Any:
        """Do all that comes after the program. If given, `around(caller, function, args, kwargs)` calls."""
        last, made = self.writes.run(call, outputs)
        if self.ending is Ending.RETURNS:
            return last
        if self.ending is Ending.RAISES:
            raise last
        try:
            made += around(self._caller, *last) if around else self._caller(*last), None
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
