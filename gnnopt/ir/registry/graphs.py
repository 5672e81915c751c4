"""gnnopt's operators on graphs. A rule for one takes its operand, the side, and the domain of that side's nodes."""

from typing import Any

from gnnopt.graph.operators import Reduce
from gnnopt.ir import movement as M
from gnnopt.ir import ops, splines
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.registry.entry import register
from gnnopt.ir.values import Op, Value


def _to_nodes(e: Value, side: Any, nodes: Domain, reduce: Reduce) -> Value:
    if reduce.startswith("first_"):
        plain: Any = reduce.removeprefix("first_")
        loud = V.detach(_to_nodes(e, side, nodes, "amax" if plain == "max" else "amin"))
        return V.where(V.apply(Op.NE, loud, loud), loud, _to_nodes(e, side, nodes, plain))
    if reduce not in ("sum", "mean"):
        op = Op(f"edge_{reduce.replace('min', 'max')}")
        best = M.edge_max(e, side, nodes, op) if "max" in reduce else -M.edge_max(-e, side, nodes, op)
        return V.where(M.has_edges(side, nodes), best, 0)
    total = M.edge_sum(e, side, nodes)
    return total if reduce == "sum" else total / V.where(M.has_edges(side, nodes), V.degree(side, nodes), 1)


def _softmax(e: Value, side: Any, nodes: Domain) -> Value:
    weights = V.apply(Op.EXP, e - V.detach(M.gather(M.edge_max(e, side, nodes), side)))
    return weights / M.gather(M.edge_sum(weights, side, nodes), side)


def _dropout(out: V.Shape, e: Value, p: float, seed: Value) -> Value:
    return e * V.where(M.survives(seed, out, ops.dropout_threshold(p)), ops.dropout_scale(p), 0)


def _polynomial(out: V.Shape, coefficients: Value, t: Value, width: int) -> Value:
    """The powers are lone numbers, so that each coefficient takes one multiplication, forward and backward."""
    total, power = V.narrow(coefficients, 0, 0, width), t
    for start in range(width, coefficients.size, width):
        total, power = total + V.narrow(coefficients, 0, start, width) * power, power * t
    return total


register(splines.polynomial, rows=lambda node: list(node.args[:2]), lower=_polynomial)
register(ops.to_edges, streams=(1,), linear_in=(1,), lower=lambda x, side, nodes: M.gather(x, side))
register(ops.to_nodes, streams=(1,), lower=_to_nodes)
register(ops.edge_softmax, streams=(1,), lower=_softmax)
register(ops.edge_dropout, streams=(0,), lower=_dropout)
register(ops.filled, streams=())
register(ops.mailbox, is_uninitialised=True)
