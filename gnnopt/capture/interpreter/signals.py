"""What interrupts the interpreter. None is an `Exception`, so that no `except` clause in native code swallows one."""

from typing import Any, NamedTuple

from gnnopt.capture.problems import Problem


class Site(NamedTuple):
    """One call that the interpreter makes, by its number within its plan."""

    breaks: int
    tick: int


class Stop(NamedTuple):
    """The call that is made for real, and why."""

    tick: int
    problem: Problem


class Raised(BaseException):
    """An exception of the interpreted program, which only that program may catch."""

    def __init__(self, error: Any) -> None:
        self.error = error


class Unsupported(BaseException):
    """The innermost call, or the one at `site`, cannot be followed."""

    def __init__(self, problem: Problem | str, site: Site | None = None) -> None:
        super().__init__(problem)
        self.problem, self.site = Problem(problem) if isinstance(problem, str) else problem, site


class Restart(BaseException):
    """The plan must be interpreted again, with something that was learnt. It has had no effect yet."""


class GiveUp(BaseException):
    """The rest of the call cannot be recorded."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING: Any = _Missing()
