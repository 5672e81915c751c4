"""Rolls a loop over relations into one sum over the union of their graphs.

    sum(mean(g[r], x) @ W[r] for r in relations)   ->   to_nodes(union, scales * (x[src] @ W[origins]), "sum")

A term is a chain of one product, scalars, one sum or mean over a graph's edges and one gather, in any order in which
those can come. typed.py then takes the product.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from gnnopt.compat.symbols import typical
from gnnopt.ir import ops, typed
from gnnopt.ir.program import (
    Node,
    Program,
    SymbolicEdges,
    arguments,
    calls,
    extent,
    is_static,
    is_tensor,
    shape,
    sort_nodes,
    value,
)
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.passes.differences import is_plain_sum

aten = torch.ops.aten

MIN_RELATIONS = 4
_VIEWS = (ops.reshape_rows, aten.alias.default, aten.clone.default)


@dataclass
class _Term:
    node: Node
    x: Node = None
    graph: Node = None
    product: Node = None
    weights: Node = None
    bias: Node = None
    is_bias_outside: bool = False
    """Whether it is added to the sum over edges, or to each edge."""
    scales: list[tuple[Node | None, bool, bool]] = field(default_factory=list)
    """As `typed.edge_scales` takes them."""

    def kind(self) -> Any:
        counts = tuple(map(extent, value(self.graph).counts.values()))
        return self.x, counts, self.product.target, shape(self.weights), self.bias is None, self.is_bias_outside


def roll_relations(program: Program) -> None:
    if len(program.graphs) < MIN_RELATIONS:
        return
    derived = program.recipes.of(list(program.graph.nodes), {})
    unions: dict[tuple[Node, ...], tuple[Node, Node]] = {}
    seen: set[Node] = set()
    for root in reversed(list(program.graph.nodes)):
        if root in seen or len(summands := _summands(root, seen)) < MIN_RELATIONS:
            continue
        kinds = defaultdict(list)
        for term in filter(None, (_term(x, derived) for x in summands if shape(x) == shape(root))):
            kinds[term.kind()].append(term)
        if groups := [terms for terms in kinds.values() if len(terms) >= MIN_RELATIONS]:
            taken = {term.node for terms in groups for term in terms}
            with program.replacing(root):
                parts = [_rolled(program, terms, unions) for terms in groups]
                parts += [x for x in summands if x not in taken and not _is_zero(x)]
                root.replace_all_uses_with(functools.reduce(functools.partial(program.emit, aten.add.Tensor), parts))
            program.note_rewrite(
                "reorder", f"a loop over {len(taken)} relations as one", root, RewriteKind.RELATIONS_ROLLED
            )
    if unions:
        program.may_not_suit = True
        sort_nodes(program.graph)
        program.prune()


def _summands(root: Node, seen: set[Node]) -> list[Node]:
    found, pending = [], [root]
    while pending:
        node = pending.pop()
        parts = _added(node) if node is root or len(node.users) == 1 else []
        if parts and len(set(parts)) == len(parts):
            seen.add(node)
            pending += reversed(parts)
        else:
            found.append(node)
    return found


def _is_zero(x: Any) -> bool:
    return x.args[3] == 0 if calls(x, ops.filled) else x == 0


def _added(node: Node) -> list[Node]:
    if calls(node, aten.add.Tensor) and is_plain_sum(node):
        return list(node.args)
    if calls(node, aten.add.Tensor) and not node.kwargs and any(map(_is_zero, node.args)):
        rest = [x for x in node.args if not _is_zero(x)]
        return [x for x in rest if is_tensor(x) and (shape(x), value(x).dtype) == (shape(node), value(node).dtype)]
    if calls(node, aten.sum.dim_IntList) and calls(stack := node.args[0], aten.stack.default) and len(stack.users) == 1:
        (parts, dim), rank = arguments(stack).values(), len(shape(stack))
        is_same = all((shape(x), value(x).dtype) == (shape(node), value(node).dtype) for x in parts)
        return list(parts) if is_same and [x % rank for x in arguments(node)["dim"] or []] == [dim % rank] else []
    return []


def _scalar(node: Node) -> tuple[Node, Node] | None:
    """x and s, for `x * s` or `x / s` with one number s for each row."""
    if not calls(node, aten.mul.Tensor, aten.div.Tensor) or not all(map(is_tensor, node.args)):
        return None
    for x, scale in (node.args, node.args[::-1])[: 1 + calls(node, aten.mul.Tensor)]:
        scale = scale.args[0] if calls(scale, ops.expand_rows) else scale
        is_scalar = shape(scale) == (shape(node)[0], *[1] * (len(shape(node)) - 1))
        if is_scalar and shape(x) == shape(node) and value(scale).dtype == value(node).dtype:
            return x, scale
    return None


def _operands(node: Node) -> tuple[Node, Node, Node | None] | None:
    """The rows, matrix and bias of a product, which may be block-diagonal."""
    if calls(node, aten.linear.default, aten.matmul.default) and len(shape(node)) == len(shape(node.args[1])) == 2:
        x, weights, bias = (*arguments(node).values(), None)[:3]
        return (
            (x, weights, bias) if is_static(shape(weights)) and (not bias or shape(bias) == shape(node)[1:]) else None
        )
    if calls(node, ops.contract) and len(node.args) == 3 and is_static(shape(node.args[2])):
        letters = dict(zip(dict.fromkeys(filter(str.isalpha, node.args[0])), "abcd", strict=False))
        return (
            (node.args[1], node.args[2], None)
            if "".join(letters.get(x, x) for x in node.args[0]) == "abc,bcd->abd"
            else None
        )
    return None


def _term(root: Node, derived: dict[Node, Any]) -> _Term | None:
    term, node, is_gathered = _Term(root), root, False
    if value(root).dtype not in (torch.float32, torch.float64) or not is_static(shape(root)[1:]):
        return None
    while not (is_gathered and term.product):
        if len(node.users) > 1 or value(node).dtype != value(root).dtype:
            return None
        if calls(node, *_VIEWS):
            node = node.args[0]
        elif (scaled := _scalar(node)) and not is_gathered and (term.graph or derived.get(scaled[1])):
            if term.bias is not None and not term.is_bias_outside:
                return None
            term.scales.append((scaled[1], term.graph is None, calls(node, aten.div.Tensor)))
            node = scaled[0]
        elif (operands := _operands(node)) and not term.product:
            term.product, (node, term.weights, term.bias) = node, operands
            term.is_bias_outside = term.bias is not None and term.graph is None
            if term.is_bias_outside and term.scales:
                return None
        elif calls(node, ops.to_nodes) and not term.graph and node.args[2:] in (("dst", "sum"), ("dst", "mean")):
            term.scales += [(None, True, True)] * (node.args[3] == "mean")
            term.graph, node = node.args[:2]
        elif calls(node, ops.to_edges) and not is_gathered and node.args[::2] == (term.graph, "src"):
            is_gathered, node = True, node.args[1]
        else:
            return None
    term.x = node
    return term


def _stacked(program: Program, parts: list[Node]) -> Node:
    """Often they were taken from one tensor."""
    whole = parts[0].args[0] if calls(parts[0], aten.select.int) else None
    is_whole = all(calls(x, aten.select.int) and x.args == (whole, 0, i) for i, x in enumerate(parts))
    return whole if is_whole and shape(whole)[0] == len(parts) else program.emit(aten.stack.default, parts)


def _rolled(program: Program, terms: list[_Term], unions: dict[tuple[Node, ...], tuple[Node, Node]]) -> Node:
    emit, first, graphs = program.emit, terms[0], tuple(term.graph for term in terms)
    dtype, device, count = value(first.node).dtype, value(first.node).device, len(terms)
    if graphs not in unions:
        size = program.new_size(sum(typical(value(graph).num_edges) for graph in graphs))
        edges = SymbolicEdges(value(first.graph).counts, size, value(first.graph).bipartite)
        origins = program.emit_as(program.stand_in([size], torch.int64, device), typed.origins, graphs, device)
        unions[graphs] = program.emit_graph(edges, graphs, device, maker=typed.union), origins
    union, origins = unions[graphs]

    weights = _stacked(program, [term.weights for term in terms])
    weights = emit(aten.transpose.int, weights, 1, 2) if calls(first.product, aten.linear.default) else weights
    *blocks, k, n = shape(weights)[1:]
    x = emit(ops.reshape_rows, emit(ops.to_edges, union, first.x, "src"), (*blocks, 1, k))
    messages = emit(aten.matmul.default, x, emit(ops.lookup, origins, weights, count))
    messages = emit(ops.reshape_rows, messages, (math.prod(blocks) * n,))
    biases = first.bias and _stacked(program, [term.bias for term in terms])
    if biases and not first.is_bias_outside:
        messages = emit(aten.add.Tensor, messages, emit(ops.lookup, origins, biases, count))
    if any(term.scales for term in terms):
        like = program.stand_in([value(union).num_edges], dtype, device)
        scales = program.emit_as(like, typed.edge_scales, graphs, [term.scales for term in terms], dtype, device)
        messages = emit(aten.mul.Tensor, messages, emit(ops.reshape_rows, scales, (1,)))
    result = emit(ops.to_nodes, union, messages, "dst", "sum")
    if first.is_bias_outside:
        result = emit(aten.add.Tensor, result, emit(aten.sum.dim_IntList, biases, [0]))
    return emit(ops.reshape_rows, result, shape(first.node)[1:])
