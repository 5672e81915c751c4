"""Why some of a model is not compiled. What follows from a problem is decided by its type, never by its words."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from gnnopt.log import logger


@dataclass(frozen=True)
class Problem:
    reason: str
    where: str = ""
    """The user's file and line."""
    cure: str = "Move that out of the function that passes the messages."
    calls_compiled_children: ClassVar[bool] = False

    def at(self, where: str) -> Self:
        """Unless it has a place already."""
        return self if self.where else replace(self, where=where)

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


@dataclass(frozen=True)
class ReadsValue(Problem):
    reason: str = "the model reads a tensor's value in Python"


@dataclass(frozen=True)
class InReducer(Problem):
    cure: str = "Sums, means, extremes and softmax over the mailbox are compiled."


class OperatorRaised(Problem):
    """On stand-ins. If it does so on real tensors too, the call is at fault, and says nothing about the next."""


class ProgramRaised(Problem):
    """Eager would most likely have raised, at some line of the model, whose handlers must then run."""


class OverBudget(Problem):
    """A function costs more to capture than it can repay."""

    calls_compiled_children = True


@dataclass(frozen=True)
class Traced(Problem):
    """One of torch's tracers or transforms wants the model's own code."""

    cure: str = "Give it the original model, to say that this is meant."


@dataclass(frozen=True)
class Fault(Problem):
    """gnnopt's own, so that nobody looks for it in their model."""

    cure: str = "Please report it; the logger 'gnnopt' gives its traceback at level INFO."


def fault(cause: BaseException | Problem | str, where: str = "") -> Fault:
    if isinstance(cause, Fault):
        return cause
    if isinstance(cause, BaseException):
        logger.info("a fault in gnnopt", exc_info=cause)
        cause = f"{type(cause).__name__}: {str(cause).partition(chr(10))[0]}"
    elif isinstance(cause, Problem):
        where, cause = cause.where, cause.reason
    return Fault(f"this is a fault in gnnopt, not in the model ({cause})", where)
