"""Region values that move data between domains: to edges, to nodes, and over all rows."""

from collections.abc import Callable

from gnnopt.graph.structure import Side
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.recursion import shallow
from gnnopt.ir.values import Op, Value


def gather(x: Value, side: Side) -> Value:
    """Each edge reads the row of its endpoint."""

    def build(x: Value) -> Value:
        if x.op is Op.SPREAD:
            return V.spread(x.args[0], Domain.EDGE)
        if x.op is Op.WHERE and V.beneath(x.args[0], (Op.RESHAPE, Op.EXPAND)) is has_edges(side, x.domain):
            return gather(V.spread(x.args[1], x.domain), side)
        return V.make(Op.GATHER, (x,), Domain.EDGE, x.shape, x.kind, side)

    return V.under_layout(x, build)


def has_edges(side: Side, nodes: Domain) -> Value:
    return V.apply(Op.GT, V.degree(side, nodes), 0)


def edge_sum(e: Value, side: Side, nodes: Domain) -> Value:
    """Sum over each node's edges. Factors common to those edges are applied once, to the sum.

    That takes the division out of a softmax, so the normaliser and the weighted sum share a sweep, and its
    derivative is the dot product of the output with its gradient, which needs no sweep at all.
    """

    def common(x: Value) -> Value | None:
        if x.op is Op.GATHER and x.attr == side:
            return x.args[0]
        return x if x.domain is Domain.NONE and x.op is not Op.CONST else None

    def build(x: Value) -> Value:
        if x.domain is Domain.NONE:
            return V.degree(side, nodes) * x
        return V.make(Op.EDGE_SUM, (x,), nodes, x.shape, attr=side)

    rest, factors = _factorise(e, common)
    result = V.under_layout(rest, build)
    for op, factor in factors:
        result = V.apply(op, result, V.where(has_edges(side, nodes), factor, 1))
    return result


def edge_max(e: Value, side: Side, nodes: Domain, op: Op = Op.EDGE_MAX) -> Value:
    """The largest value on each node's edges; -inf with none."""
    return V.under_layout(e, lambda x: V.make(op, (x,), nodes, x.shape, attr=side))


def shared_among_winners(gradient: Value, maximum: Value) -> Value:
    """The gradient of each edge's term of one of the `AMAXIMA`."""
    e, side = maximum.args[0], maximum.attr
    # With the side, `evaluate` can find the maximum again in its own rounding.
    reaches = V.make(Op.EQ, (e, gather(maximum, side)), Domain.EDGE, e.shape, "mask", side)
    if any(x.op in (Op.SUM, Op.PRODUCT) and x.domain is Domain.EDGE for x in V.walk([e])):
        # Another kernel may add a row's columns in another order, and then miss the maximum by a rounding.
        reaches = V.apply(Op.OR, reaches, wins(maximum))
    shares = edge_sum(V.where(reaches, 1, 0), side, maximum.domain)
    if maximum.op is Op.EDGE_AMAX0:
        shares += V.where(V.apply(Op.EQ, maximum, 0), 1, 0)
    return V.where(reaches, gather(gradient / V.where(V.apply(Op.GT, shares, 0), shares, 1), side), 0)


def wins(maximum: Value) -> Value:
    """Whether an edge is the first to reach its node's `edge_max`."""
    winner = V.make(Op.EDGE_ARGMAX, maximum.args, maximum.domain, maximum.shape, "id", maximum.attr)
    return V.apply(Op.SAME_ID, gather(winner, maximum.attr), V.make(Op.EDGE_ID, (), Domain.EDGE, (), "id"))


def survives(seed: Value, shape: V.Shape, threshold: int) -> Value:
    """The mask of `ops.edge_dropout`."""
    return V.make(Op.SURVIVES, (seed,), Domain.EDGE, shape, "mask", threshold)


def total(x: Value) -> Value:
    """Sum over all rows."""
    return V.under_layout(x, lambda x: V.make(Op.TOTAL, (x,), Domain.NONE, x.shape))


@shallow
def _factorise(e: Value, common: Callable[[Value], Value | None]) -> tuple[Value, list[tuple[Op, Value]]]:
    """Split a product into the rest and the (MUL or DIV, factor) steps that restore it."""
    if (factor := common(e)) is not None:
        return V.const(1, e.shape), [(Op.MUL, factor)]
    if e.op not in (Op.RESHAPE, Op.EXPAND, Op.NEG, Op.MUL, Op.DIV):
        return e, []
    rest, factors = _factorise(e.args[0], common)
    if e.op in (Op.RESHAPE, Op.EXPAND):
        layout = V.reshape if e.op is Op.RESHAPE else V.expand
        return layout(rest, e.shape), [(op, layout(factor, e.shape)) for op, factor in factors]
    if e.op is Op.NEG:
        return -rest, factors
    other, more = _factorise(e.args[1], common)
    if e.op is Op.DIV:
        # A divisor's own divisors stay: moving them out would turn x / (y / 0) = 0 into a product with infinity.
        if any(op is Op.DIV for op, _ in more):
            other, more = e.args[1], []
        more = [(Op.DIV, factor) for _, factor in more]
    return (V.apply(e.op, rest, other), factors + more) if factors or more else (e, [])
