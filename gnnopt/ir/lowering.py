"""Translates a program's operators into region values. The rules are in the registry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from gnnopt.compat.operators import schema_of
from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain, node_domain
from gnnopt.ir.program import Node, arguments, calls, is_tensor, shape, value
from gnnopt.ir.registry import NotFusable, entry_of
from gnnopt.ir.registry.entry import as_real
from gnnopt.ir.rowwise import is_pointwise, row_operands
from gnnopt.ir.values import Op, Value

aten = torch.ops.aten


def streamed(node: Node) -> list[Node] | None:
    """The operands that a kernel would read row by row; None for an operator that has no rows to stream."""
    streams = entry_of(node.target).streams
    return row_operands(node) if streams is None else [node.args[position] for position in streams]


def lower(node: Node, domain: Domain, read: Callable[[Node, bool], Value]) -> Value:
    """The value of `node`, whose rows are `domain`. `read(operand, by_row)` gives its operands' values."""
    rows, rule = streamed(node), entry_of(node.target).lower
    if rows is None:
        raise NotFusable
    if calls(node, ops.filled):
        number = V.const(node.args[3], shape(node)[1:])
        return V.spread(number if value(node).is_floating_point() else V.apply(Op.NE, number, 0), domain)
    if rule is None:
        raise NotFusable
    if calls(node, *ops.GRAPH_OPS):
        graph, x, side, *rest = node.args
        return rule(read(x, True), side, node_domain(side, value(graph).bipartite), *rest)

    def operand(x: Node) -> Any:
        if not is_tensor(x):
            raise NotFusable
        return read(x, x in rows)

    out = shape(node)[1:]
    given = arguments(node).values() if schema_of(node.target) else node.args
    args: Sequence[Any] = fx.map_arg(tuple(given), operand)
    if entry_of(node.target).is_summary:
        return rule(shape(node), *args)
    packet = getattr(node.target, "overloadpacket", node.target)
    if is_pointwise(node):
        args = [V.reshape(x, x.shape[1:]) if isinstance(x, Value) and len(x.shape) > len(out) else x for x in args]
        if value(node).dtype != torch.bool and packet not in (aten.where, aten.masked_fill):
            args = [as_real(x) if isinstance(x, Value) else x for x in args]
        result = V.expand(rule(*args), out)
    else:
        result = V.reshape(rule(out, *args), out)
    if (result.kind == "mask") != (value(node).dtype == torch.bool):
        raise NotFusable
    return V.spread(result, domain)
