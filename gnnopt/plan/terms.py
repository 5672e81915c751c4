"""Values that a plan computes in Python: small expressions over what a call has read.

    Term("{0}.shape[{1}]", (Slot(4), 0))      runs as `values[4].shape[0]`

A template is gnnopt's own text, and never the user's: a key or a name is always among the operands. It is stored as a
tree (`syntax.py`).
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

MODULES = (math.__name__, "torch")
"""Those that a template may name."""


def _modules() -> dict[str, Any]:
    """Whoever writes a template that names torch has imported it. The interpreter runs without."""
    return {name: sys.modules[name] for name in MODULES if name in sys.modules}


class Call:
    """All that one call has read and computed so far."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self.memo: dict[Any, Any] = {}
        """For whatever sources share during one plan."""
        self.native: Callable[[Any], Any] | None = None
        """Gives what may take the place of a `Runner`, as `Routine.native` does."""
        self.eager_masks = False
        """Whether dropout on edges must draw what eager would."""
        self.arguments: tuple[Any, ...] | None = None
        """Set for a trace that will never be made again. What is read from this tuple is then taken to vary."""
        self.fixed_kinds: tuple[type, ...] = ()
        """The exceptions to that."""


class Slot(NamedTuple):
    """One of a call's values."""

    number: int


@dataclass(frozen=True)
class Made:
    """One of the objects that a plan makes: a result of its program, or an object of its writes."""

    number: int


CALL = object()
"""The `Call` itself, as an operand."""


@dataclass(eq=False)
class Term:
    """Each operand is a `Slot`, a `Made`, `CALL`, another term or a constant."""

    template: str
    operands: Sequence[Any]

    def __call__(self, call: Call) -> Any:
        if self.template == "{0}" and type(slot := self.operands[0]) is Slot:
            return call.values[slot.number]
        return evaluator(self.template, len(self.operands))(*[_value(x, call) for x in self.operands])


def _value(x: Any, call: Call) -> Any:
    return call.values[x.number] if type(x) is Slot else call if x is CALL else x(call) if type(x) is Term else x


def calling(function: Any, *operands: Any) -> Term:
    return Term(f"{{0}}({', '.join(f'{{{i + 1}}}' for i in range(len(operands)))})", (function, *operands))


@dataclass(frozen=True)
class Formula:
    """A template as a function of its operands."""

    template: str
    count: int
    __name__ = "formula"

    def __call__(self, *operands: Any) -> Any:
        return evaluator(self.template, self.count)(*operands)


@functools.lru_cache(4096)
def evaluator(template: str, count: int) -> Callable[..., Any]:
    names = [f"x{i}" for i in range(count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}", _modules())


class Printer:
    """Writes terms out as one function. Even a string goes by name, so its source holds nothing of the user's."""

    def __init__(self, slot: str = "values[{}]") -> None:
        self._slot = slot
        self._constants: dict[str, Any] = _modules()
        self._names: dict[int, str] = {}

    def spell(self, x: Any) -> str:
        kind = type(x)
        if kind is Slot:
            return self._slot.format(x.number)
        if kind is Term:
            return f"({x.template.format(*map(self.spell, x.operands))})"
        return f"made[{x.number}]" if kind is Made else "call" if x is CALL else self.constant(x)

    def constant(self, x: Any) -> str:
        self._constants[name := self._names.setdefault(id(x), f"c{len(self._names)}")] = x
        return name

    def function(self, lines: Sequence[str]) -> Callable[..., Any]:
        """Of `call`, `values` and `made`. Its first line is the second of its file."""
        exec(_compiled("\n    ".join(["def plan(call, values, made=None):", *lines, "pass"])), self._constants)
        return self._constants.pop("plan")


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<plan>", "exec")
