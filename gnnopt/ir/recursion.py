"""Recursion over a program or a region, which may be longer than Python's stack is deep."""

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MAX_DEPTH = 24


class _TooDeep(BaseException):
    """Its arguments are the function and the call that must come first."""


class _Descent(threading.local):
    results: dict[Hashable, Any] | None = None
    depth = 0


def shallow(function: F) -> F:
    """For a function of hashable arguments that is safe to interrupt and to call again.

    A call that lies too deep is made from the top instead. The interrupted ones then start over, and find its result.
    """
    descent = _Descent()

    def inner(results: dict[Hashable, Any], args: tuple[Any, ...]) -> Any:
        if args not in results:
            if descent.depth == _MAX_DEPTH:
                raise _TooDeep(function, args)
            descent.depth += 1
            try:
                results[args] = function(*args)
            finally:
                descent.depth -= 1
        return results[args]

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if descent.results is not None:
            return inner(descent.results, args)
        results = descent.results = {}
        pending = [args]
        try:
            while pending:
                try:
                    inner(results, pending[-1])
                    pending.pop()
                except _TooDeep as deep:
                    if deep.args[0] is not function:
                        raise
                    pending.append(deep.args[1])
        finally:
            descent.results = None
        return results[args]

    return cast(F, call)


def roomy(function: F) -> F:
    """For a function that spends long in deep calls.

    CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that a call crosses into it: a fifth of
    a capture's time. A frame that claims 256 KiB gets a chunk of twice that, in which all its calls then fit.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=2**15)
    return cast(F, functools.wraps(function)(call))


def closure(start: Iterable[Any], step: str | Callable[[Any], Iterable[Any]]) -> set[Any]:
    """All that is reached by one or more steps: to `users`, to `all_input_nodes`, or as a function gives them."""
    neighbours = operator.attrgetter(step) if isinstance(step, str) else step
    found: set[Any] = set()
    pending = list(start)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found
