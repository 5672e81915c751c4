"""Rolls a loop over relations into one sum over the union of their graphs.

    sum(mean(g[r], x) @ W[r] for r in relations)   ->   to_nodes(union, scales * (x[src] @ W[origins]), "sum")

A term is a chain of one product, scalars, one sum or mean over a graph's edges and one gather, in any order in which
those can come. typed.py then takes the product.
"""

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
from gnnopt.passes.combinations import combinations, times
from gnnopt.passes.differences import is_plain_sum
from gnnopt.passes.equations import Term, by_number

aten = torch.ops.aten

MIN_RELATIONS = 4
_VIEWS = (ops.reshape_rows, aten.alias.default, aten.clone.default)


@dataclass
class _Term:
    node: Node
    factor: float
    """Of the product."""
    bias_factor: float = 1
    learnt: list[Node] = field(default_factory=list)
    """Tensors of one number, which multiply the product and its bias."""
    x: Node = None
    graph: Node = None
    product: Node = None
    weights: Node = None
    bias: Node = None
    is_bias_outside: bool = False
    """Whether it is added to the sum over edges, or to each edge."""
    scales: list[tuple[Node | None, bool, bool]] = field(default_factory=list)
    """As `typed.edge_scales` takes them."""
    source_scales: list[tuple[Node, bool]] = field(default_factory=list)
    """Each with whether it divides."""

    def kind(self) -> Any:
        counts = tuple(map(extent, value(self.graph).counts.values()))
        return self.x, counts, self.product.target, shape(self.weights), self.bias is None, self.is_bias_outside


def roll_relations(program: Program) -> None:
    if len(program.graphs) < MIN_RELATIONS:
        return
    derived = program.recipes.of(list(program.graph.nodes), {})
    unions: dict[tuple[Node, ...], tuple[Node, Node]] = {}
    for found in combinations(program):
        kinds = defaultdict(list)
        for term in filter(None, (_term(*x, derived) for x in found.terms)):
            kinds[term.kind()].append(term)
        if groups := [terms for terms in kinds.values() if len(terms) >= MIN_RELATIONS]:
            taken = {term.node for terms in groups for term in terms}
            with program.replacing(found.root):
                found.replace(program, taken, [x for terms in groups for x in _rolled(program, terms, unions)])
            program.note_rewrite(
                "reorder", f"a loop over {len(taken)} relations as one", found.root, RewriteKind.RELATIONS_ROLLED
            )
    if unions:
        program.may_not_suit = True
        sort_nodes(program.graph)
        program.prune()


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


def _weight(node: Node) -> tuple[Node, Node] | None:
    """x and w, for `x * w` with a tensor of one number."""
    if calls(node, aten.mul.Tensor) and all(is_tensor(x) and value(x).dtype == value(node).dtype for x in node.args):
        for x, weight in (node.args, node.args[::-1]):
            if set(shape(weight)) <= {1} and shape(x) == shape(node):
                return x, weight
    return None


def _operands(node: Node) -> tuple[Node, Node, Node, Node | None] | None:
    """A product, which may be block-diagonal, and its rows, matrix and bias."""
    if calls(node, aten.add.Tensor) and is_plain_sum(node) and len(shape(node)) == 2:
        for product, bias in (node.args, node.args[::-1]):
            if shape(bias) == shape(node)[1:] and shape(product) == shape(node) and len(product.users) == 1:
                inner = None if calls(product, aten.add.Tensor) else _operands(product)
                return (*inner[:3], bias) if inner and inner[3] is None else None
    if calls(node, aten.linear.default, aten.matmul.default) and len(shape(node)) == len(shape(node.args[1])) == 2:
        x, weights, bias = (*arguments(node).values(), None)[:3]
        if is_static(shape(weights)) and (not bias or shape(bias) == shape(node)[1:]):
            return node, x, weights, bias
    if calls(node, ops.contract) and len(node.args) == 3 and is_static(shape(node.args[2])):
        letters = dict(zip(dict.fromkeys(filter(str.isalpha, node.args[0])), "abcd", strict=False))
        if "".join(letters.get(x, x) for x in node.args[0]) == "abc,bcd->abd":
            return node, node.args[1], node.args[2], None
    return None


def _term(factor: float, root: Node, derived: dict[Node, Any]) -> _Term | None:
    term, node, is_gathered = _Term(root, factor), root, False
    if not is_static(shape(root)[1:]):
        return None
    while True:
        is_own = len(node.users) == 1 and value(node).dtype == value(root).dtype
        scaled = _scalar(node) if is_own else None
        may_scale = term.bias is None or term.is_bias_outside
        if is_gathered and scaled and may_scale and derived.get(scaled[1]):
            term.source_scales.append((scaled[1], calls(node, aten.div.Tensor)))
            node = scaled[0]
        elif is_gathered and term.product:
            break
        elif not is_own:
            return None
        elif calls(node, *_VIEWS):
            node = node.args[0]
        elif numbered := by_number(node):
            term.factor, node = term.factor * numbered.factor, numbered.node
        elif not term.product and (weighted := _weight(node)):
            node = weighted[0]
            term.learnt.append(weighted[1])
        elif scaled and may_scale and not is_gathered and (term.graph or derived.get(scaled[1])):
            term.scales.append((scaled[1], term.graph is None, calls(node, aten.div.Tensor)))
            node = scaled[0]
        elif (operands := _operands(node)) and not term.product:
            term.product, node, term.weights, term.bias = operands
            term.bias_factor = term.factor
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


def _stacked(program: Program, terms: list[Term]) -> Node:
    """Often they were taken from one tensor."""
    if len({factor for factor, _ in terms}) > 1:
        return program.emit(aten.stack.default, [times(program, *term) for term in terms])
    parts = [x for _, x in terms]
    whole = parts[0].args[0] if calls(parts[0], aten.select.int) else None
    is_whole = all(calls(x, aten.select.int) and x.args == (whole, 0, i) for i, x in enumerate(parts))
    whole = whole if is_whole and shape(whole)[0] == len(parts) else program.emit(aten.stack.default, parts)
    return times(program, terms[0].factor, whole)


def _rolled(program: Program, terms: list[_Term], unions: dict[tuple[Node, ...], tuple[Node, Node]]) -> list[Term]:
    emit, first, graphs = program.emit, terms[0], tuple(term.graph for term in terms)
    dtype, device, count = value(first.node).dtype, value(first.node).device, len(terms)
    if graphs not in unions:
        size = program.new_size(sum(typical(value(graph).num_edges) for graph in graphs))
        edges = SymbolicEdges(value(first.graph).counts, size, value(first.graph).bipartite)
        origins = program.emit_as(program.stand_in([size], torch.int64, device), typed.origins, graphs, device)
        unions[graphs] = program.emit_graph(edges, graphs, device, maker=typed.union), origins
    union, origins = unions[graphs]

    for term in terms:
        for number in (emit(aten.reshape.default, x, []) for x in term.learnt):
            term.weights, term.bias = (x and emit(aten.mul.Tensor, x, number) for x in (term.weights, term.bias))
    weights = _stacked(program, [Term(term.factor, term.weights) for term in terms])
    weights = emit(aten.transpose.int, weights, 1, 2) if calls(first.product, aten.linear.default) else weights
    *blocks, k, n = shape(weights)[1:]
    x = emit(ops.reshape_rows, emit(ops.to_edges, union, first.x, "src"), (*blocks, 1, k))
    messages = emit(aten.matmul.default, x, emit(ops.lookup, origins, weights, count))
    messages = emit(ops.reshape_rows, messages, (math.prod(blocks) * n,))
    biases = first.bias and _stacked(program, [Term(term.bias_factor, term.bias) for term in terms])
    if biases and not first.is_bias_outside:
        messages = emit(aten.add.Tensor, messages, emit(ops.lookup, origins, biases, count))
    for term in terms:
        term.scales += [(emit(ops.to_edges, term.graph, s, "src"), False, divides) for s, divides in term.source_scales]
    if any(term.scales for term in terms):
        like = program.stand_in([value(union).num_edges], dtype, device)
        scales = program.emit_as(like, typed.edge_scales, graphs, [term.scales for term in terms], dtype, device)
        messages = emit(aten.mul.Tensor, messages, emit(ops.reshape_rows, scales, (1,)))
    row = shape(first.node)[1:]
    made = [emit(ops.reshape_rows, emit(ops.to_nodes, union, messages, "dst", "sum"), row)]
    if first.is_bias_outside:
        # The gradient of a sum alone is one row, which would become every bias's `grad`.
        biases = emit(aten.mul.Tensor, biases, 1)
        made.append(emit(aten.reshape.default, emit(aten.sum.dim_IntList, biases, [0]), row))
    return [Term(1, x) for x in made]
