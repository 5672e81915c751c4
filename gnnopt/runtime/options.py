"""The arguments of `gnnopt.compile`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

from gnnopt.switches import PASSES, check_backend

if TYPE_CHECKING:
    from gnnopt.ir.program import Program
    from gnnopt.plan.terms import Call


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    strict: bool = False
    passes: tuple[str, ...] = PASSES
    check_every: int | None = None
    tolerance: float | None = None
    rewrite: "Callable[[Program, Call, list[Program]], None] | None" = None
    """Changes what a captured program computes. It is also given the programs that came before in the call."""
    inspect: Callable[[set[int]], None] | None = None
    """Is shown the storages that each opaque call reads, the first time that it is made."""
    never_eager: bool = False
    """Whether the module's own code would give the wrong answer."""

    @classmethod
    def checked(
        cls,
        backend: str,
        strict: bool,
        passes: Iterable[str] | None,
        check_every: int | None,
        tolerance: float | None = None,
    ) -> "Options":
        check_backend(backend)
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, not {strict!r}")
        if isinstance(passes, str) or not isinstance(passes, Iterable | None):
            raise TypeError(f"passes must be a collection of names such as ('fuse',), not {passes!r}")
        passes = PASSES if passes is None else tuple(passes)
        if unknown := [name for name in passes if name not in PASSES]:
            raise ValueError(f"unknown pass {unknown[0]!r} in passes; choose from {', '.join(PASSES)}")
        if check_every is not None and (type(check_every) is not int or check_every < 1):
            raise ValueError(f"check_every must be None or a number of calls, at least 1, not {check_every!r}")
        return cls(backend, strict, passes, check_every, checked_tolerance(tolerance))


def checked_tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None and (isinstance(tolerance, bool) or not isinstance(tolerance, Real)):
        raise TypeError(f"tolerance must be None or a number, not {tolerance!r}")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance is a relative error, so it must lie between 0 and 1, not {tolerance!r}")
    return tolerance and float(tolerance)
