"""A matrix that a linear layer generates for each edge need never be made."""

import math

import torch

from gnnopt.compat.symbols import typical
from gnnopt.ir import ops
from gnnopt.ir.program import Node, Program, calls, is_static, shape, value
from gnnopt.passes.equations import ONE, Factor, contraction
from gnnopt.passes.hoist import only_touched
from gnnopt.passes.linear import of_matrix

aten = torch.ops.aten

_LEAST_WIDTH = 8
"""Of the gathered rows. An edge's work falls by that factor, but no longer runs at a matrix product's speed."""
_MOST_NUMBERS = 2**26
"""On nodes. Subgraphs would need less memory."""


def _unshaped(x: Node) -> Node:
    return _unshaped(x.args[0]) if calls(x, ops.reshape_rows) else x


def _letters(names: str) -> str:
    return names.replace(ONE, "")


def multiply_before_mixing(program: Program, node: Node) -> Node | None:
    """x[src] @ (h @ W + c).view(-1, m, n) -> the sum over k of h[:, k] (x @ W[k].view(m, n))[src], and c likewise."""
    found = contraction(node)
    if not found or len(found.factors) != 2 or found.added or found.number != 1 or not value(node).is_cpu:
        return None
    rows, matrices = sorted(found.factors, key=lambda x: len(_letters(x.names)))
    gather, linear = _unshaped(rows.node), of_matrix(program, _unshaped(matrices.node))
    if not (calls(gather, ops.to_edges) and linear and _is_product(rows, matrices, found.wanted)):
        return None
    if len(shape(linear.x)) != 2 or value(gather).dtype != value(linear.x).dtype or not is_static(shape(node)[1:]):
        return None
    graph, x, side = gather.args
    mixed, width, out = shape(linear.x)[1], math.prod(shape(gather)[1:]), math.prod(shape(node)[1:])
    nodes, edges = typical(value(graph).counts[side]), typical(value(graph).num_edges)
    uses = len(matrices.node.users) + len(linear.node.users) - 1
    is_smaller = nodes * mixed <= edges * width and nodes * mixed * out <= _MOST_NUMBERS
    if width < _LEAST_WIDTH or 2 * uses * nodes > edges or not is_smaller:
        return None

    emit, takes_rows = program.emit, _letters(matrices.names)[1] in rows.names
    x = emit(ops.reshape_rows, only_touched(program, graph, x, (side,)), (width,))

    def products(weights: Node, count: int) -> Node:
        """With each of the matrices that the columns of `weights` hold."""
        stack = emit(aten.reshape.default, weights, [width, out, count] if takes_rows else [out, width, count])
        stack = emit(aten.permute.default, stack, [0, 2, 1] if takes_rows else [1, 2, 0])
        on_nodes = emit(aten.matmul.default, x, emit(aten.reshape.default, stack, [width, count * out]))
        return emit(ops.to_edges, graph, emit(ops.reshape_rows, on_nodes, (count, out)), side)

    weights = linear.weight if calls(linear.node, aten.linear.default) else emit(aten.t.default, linear.weight)
    terms = emit(aten.mul.Tensor, products(weights, mixed), emit(ops.reshape_rows, linear.x, (mixed, 1)))
    total = emit(aten.sum.dim_IntList, terms, [1], True)
    total = emit(aten.add.Tensor, total, products(linear.bias, 1)) if linear.bias else total
    return emit(ops.reshape_rows, total, shape(node)[1:])


def _is_product(rows: Factor, matrices: Factor, wanted: str) -> bool:
    """Of each edge's row with that edge's matrix, on either side."""
    a, b, result = _letters(rows.names), _letters(matrices.names), _letters(wanted)
    has_edges = len({x[:1] for x in (rows.names, matrices.names, wanted)} - {ONE}) == 1 and a[:1] == b[:1] == result[:1]
    return has_edges and len(a) == len(result) == 2 and len(b) == 3 and set(b) == {*a, *result}
