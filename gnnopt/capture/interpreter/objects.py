"""The interpreter's own forms of the objects that native code could not hold on its behalf."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import MISSING, Raised

if TYPE_CHECKING:
    from gnnopt.capture.interpreter.frames import Frame


@dataclass(eq=False)
class Super:
    after: type
    instance: Any
    kind: type


@dataclass(eq=False)
class View:
    """The keys, values or items of a dictionary from outside, as they are whenever it is used."""

    mapping: Ref
    part: str


@dataclass(eq=False)
class Weak:
    """A weak reference to an object that the call has made, as PyG's `Data` holds to itself."""

    target: Any


@dataclass(eq=False)
class Later:
    """A call that only native code can make. It waits until its result is used, or leaves the plan."""

    function: Any
    operand: Any
    problem: Any
    """Why a use is an opaque call."""


@dataclass(eq=False)
class Items:
    """An iterator."""

    source: Iterator[Any]

    def step(self) -> Any:
        return next(self.source, MISSING)

    def __iter__(self) -> "Items":
        return self

    def __next__(self) -> Any:
        raise AssertionError("native code was given the interpreter's iterator")


@dataclass(eq=False)
class Generator:
    frame: "Frame"
    result: Any = None

    def step(self, sent: Any = None, thrown: Raised | None = None) -> Any:
        frame, vm = self.frame, self.frame.vm
        if frame.is_finished:
            if thrown is not None:
                raise thrown
            return MISSING
        frame.stack.append(sent)
        handling = vm.handling
        try:
            item = frame.run(thrown)
        except Raised as raised:
            raise (
                Raised(RuntimeError("generator raised StopIteration")) if vm.is_a(raised, StopIteration) else raised
            ) from None
        finally:
            vm.handling = handling
        if frame.is_finished:
            self.result, item = item, MISSING
        return item

    def send(self, sent: Any, thrown: Raised | None = None) -> Any:
        if (item := self.step(sent, thrown)) is MISSING:
            result, self.result = self.result, None
            raise Raised(StopIteration() if result is None else StopIteration(result))
        return item

    def close(self) -> None:
        try:
            self.step(None, Raised(GeneratorExit()))
        except Raised as raised:
            if not self.frame.vm.is_a(raised, GeneratorExit):
                raise
