"""Sums on edges: terms that share an endpoint are added on nodes, and may leave a reduction."""

from typing import NamedTuple

import torch

from gnnopt.graph.operators import mirrored
from gnnopt.ir import ops
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, is_static, shape, value
from gnnopt.passes.differences import is_plain_sum, may_cancel

aten = torch.ops.aten


class Summand(NamedTuple):
    positive: bool
    node: Node


def _terms(root: Node) -> list[Summand]:
    found, pending = [], [(Summand(True, root), False)]
    while pending:
        (positive, node), is_whole = pending.pop()
        opens = not is_whole and is_plain_sum(node) and not may_cancel(node) and (node is root or len(node.users) == 1)
        if not opens or any(_is_shared(x, node) and not is_static(shape(x)) for x in node.args):
            found.append(Summand(positive, node))
            continue
        signs = positive, positive == calls(node, aten.add.Tensor)
        pending += [(Summand(sign, x), _is_shared(x, node)) for sign, x in zip(signs, node.args, strict=True)][::-1]
    return found


def _is_shared(x: Node, whole: Node) -> bool:
    """Whether `x` is broadcast over the rows of `whole`."""
    return len(shape(x)) < len(shape(whole)) or shape(x)[0] != shape(whole)[0]


def _combine(program: Program, terms: list[Summand]) -> Summand:
    positive, total = max(terms, key=lambda term: term.positive)
    rest = list(terms)
    rest.remove(Summand(positive, total))
    for term in rest:
        total = program.emit(aten.add.Tensor if term.positive == positive else aten.sub.Tensor, total, term.node)
        info(total).is_regrouped = True
    return Summand(positive, total)


def _signed(program: Program, term: Summand) -> Node:
    return term.node if term.positive else program.emit(aten.neg.default, term.node)


def _endpoint(node: Node) -> tuple[Node, str] | None:
    return (node.args[0], node.args[2]) if calls(node, ops.to_edges) else None


def group_terms(program: Program, node: Node) -> Node | None:
    """a[dst] + e + b[dst] + c -> e + (a + b + c)[dst], for shared c; likewise by source."""
    if program.domain(node) is not Domain.EDGE:
        return None
    terms = _terms(node)
    shared = [term for term in terms if _is_shared(term.node, node)]
    # The destination first: its terms may leave a reduction next.
    for graph, side in sorted(filter(None, (_endpoint(term.node) for term in terms)), key=lambda end: end[1]):
        group = [term for term in terms if _endpoint(term.node) == (graph, side) and term not in shared]
        if group and len(group) + len(shared) > 1:
            positive, total = _combine(program, [Summand(sign, x.args[1]) for sign, x in group] + shared)
            rest = [term for term in terms if term not in group + shared]
            return _signed(
                program, _combine(program, [*rest, Summand(positive, program.emit(ops.to_edges, graph, total, side))])
            )
    return None


def extract_own_terms(program: Program, node: Node) -> Node | None:
    """to_nodes(e + b[dst]) -> to_nodes(e) + b where a node has edges; b times the degree for a sum.

    Not for torch's maxima, whose gradient depends on which totals are exactly equal, or zero.
    """
    if not calls(node, ops.to_nodes) or len(node.args[1].users) > 1 or node.args[3].startswith("a"):
        return None
    graph, message, side, reduce = node.args
    terms = _terms(message)
    own = [term for term in terms if _endpoint(term.node) == (graph, side)]
    rest = [term for term in terms if term not in own]
    if not own or all(_is_shared(term.node, message) for term in rest):
        return None
    positive, inner = _combine(program, rest)
    reduced = Summand(
        positive, program.emit(ops.to_nodes, graph, inner, side, reduce if positive else mirrored(reduce))
    )
    sign, outer = _combine(program, [Summand(sign, x.args[1]) for sign, x in own])
    result = _signed(program, _combine(program, [reduced, Summand(sign, reduce_constant(program, node, outer))]))
    if reduce not in ("max", "min"):
        return result
    # A maximum skips NaN, so where b is NaN nothing is left of it.
    nothing = -torch.inf if reduce == "max" else torch.inf
    return program.emit(aten.masked_fill.Scalar, result, program.emit(aten.isnan.default, result), nothing)


def reduce_constant(program: Program, reduction: Node, x: Node) -> Node:
    """What a reduction makes of a message that is `x` on all of a node's edges."""
    graph, _, side, reduce = reduction.args
    result = value(reduction)
    degree = program.emit(ops.degree, graph, side, result.dtype, result.device)
    degree = program.emit(ops.reshape_rows, degree, (1,) * (result.dim() - 1))
    masked = program.emit(aten.masked_fill.Scalar, x, program.emit(aten.eq.Scalar, degree, 0), 0)
    return program.emit(aten.mul.Tensor, masked, degree) if reduce == "sum" else masked
