"""DGL's built-in message and reduce functions under the same names, for models that run without DGL.

Messages: `copy_u`, `copy_e`, and `A_OP_B` for A and B among u, v and e, and OP among add, sub, mul, div and dot.
Reducers: `sum`, `mean`, `max` and `min`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple


class _Copy(NamedTuple):
    name: str
    in_field: str
    out_field: str


class _Binary(NamedTuple):
    name: str
    lhs_field: str
    rhs_field: str
    out_field: str


class _Reduce(NamedTuple):
    name: str
    msg_field: str
    out_field: str


def copy_u(u: str, out: str) -> _Copy:
    return _Copy("copy_u", u, out)


def copy_e(e: str, out: str) -> _Copy:
    return _Copy("copy_e", e, out)


def _binary(name: str, lhs_field: str, rhs_field: str, out: str) -> _Binary:
    return _Binary(name, lhs_field, rhs_field, out)


def _reduce(name: str, msg: str, out: str) -> _Reduce:
    return _Reduce(name, msg, out)


_GENERATED: dict[str, Callable[..., Any]] = dict.fromkeys(("sum", "mean", "max", "min"), _reduce) | {
    f"{a}_{op}_{b}": _binary for a, b in itertools.permutations("uve", 2) for op in ("add", "sub", "mul", "div", "dot")
}


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _GENERATED:
        raise AttributeError(f"gnnopt.function has no {name!r}")
    return functools.partial(_GENERATED[name], name)
