"""One form for a statistic of all rows, however it is spelt.

x.var(0, correction=0)     (x - x.mean(0)).square().sum(0) / len(x)     (x * x).mean(0) - x.mean(0) ** 2
"""

import math
import operator
from typing import Any, NamedTuple

import sympy
import torch

from gnnopt.ir.program import Node, arguments, calls, extent, has_effect, is_static, is_tensor, shape, value
from gnnopt.ir.recursion import shallow
from gnnopt.ir.registry import Role, has_role

aten = torch.ops.aten

_POWERS = {aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5, aten.reciprocal.default: -1}
_SPREADS = {aten.var.correction: 2, aten.std.correction: 1, aten.var_mean.correction: 2, aten.std_mean.correction: 1}


class Spread(NamedTuple):
    """`max(sqrt(variance + inside) + outside, least) ** power` for each column of `x`."""

    x: Node
    correction: float
    power: float
    inside: float = 0
    outside: float = 0
    least: float = 0


def _columns(node: Node) -> Node:
    """Without the views that only add or drop a first axis, or repeat along it."""
    while has_role(node, Role.RESHAPE) or calls(node, aten.reshape.default, aten.expand.default, aten.alias.default):
        old, new = shape(node.args[0]), shape(node)
        if has_effect(node) or not (old == new or old == new[1:] or old == (1, *new) or old == (1, *new[1:])):
            break
        node = node.args[0]
    return node


def _is_over_rows(node: Node) -> bool:
    sizes, dims = shape(x := node.args[0]), arguments(node)["dim"] or []
    is_same = arguments(node).get("dtype") in (None, value(x).dtype) and not has_effect(node)
    return is_same and len(sizes) > 1 and is_static(sizes[1:]) and [dim % len(sizes) for dim in dims] == [0]


def _average(node: Node) -> tuple[Node, float] | None:
    """x and c, for `x.sum(0) / (len(x) - c)`."""
    node = _columns(node)
    whole: Node = node.args[0] if calls(node, operator.getitem) and node.args[1] == 1 else None
    if calls(whole, aten.var_mean.correction, aten.std_mean.correction) or calls(whole := node, aten.mean.dim):
        return (whole.args[0], 0) if _is_over_rows(whole) else None
    if calls(node, aten.div.Tensor) and calls(total := _columns(node.args[0]), aten.sum.dim_IntList):
        count: Any = node.args[1]
        count = count if isinstance(count, int | float) else extent(value(count))
        if isinstance(count, int | sympy.Expr) and _is_over_rows(total) and shape(total.args[0])[0] - count in (0, 1):
            return total.args[0], int(shape(total.args[0])[0] - count)
    return None


def mean_of(node: Node) -> Node | None:
    return found[0] if is_tensor(node) and (found := _average(node)) and not found[1] else None


def centred_of(node: Node) -> Node | None:
    """x, for `x - x.mean(0)`."""
    if not calls(node, aten.sub.Tensor) or arguments(node)["alpha"] != 1:
        return None
    return node.args[0] if mean_of(node.args[1]) is node.args[0] and shape(node) == shape(node.args[0]) else None


def _powered(node: Node) -> tuple[Node, float] | None:
    if calls(node, *_POWERS):
        return node.args[0], _POWERS[node.target]
    if calls(node, aten.mul.Tensor) and node.args[0] is node.args[1]:
        return node.args[0], 2
    is_power = calls(node, aten.pow.Tensor_Scalar) and isinstance(node.args[1], int | float)
    return node.args if is_power else None


def _root_of(node: Node) -> Node | None:
    return found[0] if (found := _powered(_columns(node))) and found[1] == 2 else None


@shallow
def spread_of(node: Node) -> Spread | None:
    if not is_tensor(node) or has_effect(node := _columns(node)):
        return None
    whole = node.args[0] if calls(node, operator.getitem) and node.args[1] == 0 else node
    if calls(whole, *_SPREADS) and _is_over_rows(whole):
        x, correction = whole.args[0], arguments(whole)["correction"]
        correction = 1 if correction is None else correction
        return Spread(centred_of(x) or x, correction, _SPREADS[whole.target]) if correction in (0, 1) else None
    if (average := _average(node)) and (root := _root_of(average[0])):
        return Spread(x, average[1], 2) if (x := centred_of(root)) else None
    if calls(node, aten.sub.Tensor) and arguments(node)["alpha"] == 1 and (squares := mean_of(node.args[0])):
        mean = _root_of(node.args[1]) if is_tensor(node.args[1]) else None
        return Spread(x, 0, 2) if (x := _root_of(squares)) and mean_of(mean) is x else None
    if (powered := _powered(node)) and (inner := spread_of(powered[0])):
        return inner._replace(power=inner.power * powered[1])
    if calls(node, aten.mul.Tensor) and node.args[1] == 1:
        return spread_of(node.args[0])
    return _guarded(node)


def _guarded(node: Node) -> Spread | None:
    """A variance or a deviation that is kept from zero."""
    if not calls(node, aten.add.Tensor, aten.clamp.default, aten.clamp_min.default):
        return None
    x, eps, *rest = arguments(node).values()
    is_sum = calls(node, aten.add.Tensor)
    if rest not in ([], [1 if is_sum else None]) or not isinstance(eps, int | float) or not 0 <= eps < math.inf:
        return None
    if (inner := spread_of(x)) is None or inner.least or inner.power not in (1, 2):
        return None
    if not is_sum:
        return inner._replace(least=eps ** (1 / inner.power))
    if inner.power == 1:
        return inner._replace(outside=inner.outside + eps)
    return None if inner.outside else inner._replace(inside=inner.inside + eps)
