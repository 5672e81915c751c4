"""The form of an entry, and the rules for rows that entries share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import fx

from gnnopt.ir import values as V
from gnnopt.ir.program import Node, arguments, is_tensor, shape
from gnnopt.ir.values import Value

RowRule = Callable[[Node], list[Node]]


class NotFusable(Exception):
    """No rule covers this operator with these arguments."""


class Role(Enum):
    """What passes and front ends look for, where several operators mean the same to them."""

    ROW_VIEW = auto()
    """Costs nothing, in a kernel or outside one."""
    RESHAPE = auto()
    """ATen's views of the same numbers in the same order."""
    SPLIT = auto()
    PRODUCT = auto()
    """Of matrices."""
    GATHER = auto()
    SCATTER = auto()


@dataclass(frozen=True)
class Operator:
    rows: RowRule | None = None
    """The operands of a call whose row i alone decides row i of the result; none if the call mixes rows."""
    linear_in: tuple[int, ...] = ()
    """The arguments in which, taken together, it is linear. Their gradients then read none of them."""
    lower: Callable[..., Value] | None = None
    """The result as a region value, from the arguments in schema order.

    Unless the operator is pointwise, the shape of a result's row comes before them.
    """
    streams: tuple[int, ...] | None = None
    """For an operator that is not row-wise: the arguments that a kernel reads a row at a time all the same."""
    role: Role | None = None
    reduces: str | None = None
    """The reduction over edges that it amounts to along a mailbox."""
    fill: float | None = None
    """The number that fills its result."""
    only_repeats: bool = False
    """Whether its result is free in a kernel and a large tensor elsewhere, so that moving it to nodes would lose."""
    is_uninitialised: bool = False
    takes_all_rows: bool = False
    """Whether its result depends on a total over the rows that it streams."""
    is_summary: bool = False
    """Whether that result has no rows itself."""


_entries: dict[Any, Operator] = {}


def register(*targets: Any, **facts: Any) -> None:
    """A target is a function, one overload of an ATen operator, or all its overloads."""
    for target in targets:
        assert target not in _entries, f"{target} has two entries"
        _entries[target] = Operator(**facts)


def entry_of(target: Any) -> Operator:
    if found := _entries.get(target) or _entries.get(getattr(target, "overloadpacket", None)):
        return found
    return _TAGGED if torch.Tag.pointwise in getattr(target, "tags", ()) else _UNKNOWN


def has_role(node: object, *roles: Role) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and entry_of(node.target).role in roles


def pointwise(node: Node) -> list[Node]:
    rank, rows = len(shape(node)), shape(node)[0]
    return [x for x in node.all_input_nodes if is_tensor(x) and len(shape(x)) == rank and shape(x)[0] == rows]


def first_operand(node: Node) -> list[Node]:
    return [node.args[0]] if is_tensor(node.args[0]) else []


def unless_along_rows(*names: str, of_result: bool = False) -> RowRule:
    """For an operator that works along the axes which these arguments name, of its operands or of its result."""

    def rule(node: Node) -> list[Node]:
        given, operands = arguments(node), [x for x in node.all_input_nodes if is_tensor(x)]
        dims = [dim for name in names for dim in (given[name] if isinstance(given[name], Iterable) else [given[name]])]
        rank = len(shape(node if of_result else operands[0]))
        return operands if dims and rank and all(dim is not None and dim % rank for dim in dims) else []

    return rule


def row_axis(dim: int, rank: int) -> int:
    """A tensor's dimension as an axis of one row, which has `rank` axes."""
    return dim % (rank + 1) - 1


def as_real(x: Value) -> Value:
    return V.where(x, 1, 0) if x.kind == "mask" else x


_UNKNOWN, _TAGGED = Operator(), Operator(rows=pointwise)
