"""A linear map commutes with a sum or mean over edges, so it goes on whichever side is cheaper."""

from collections.abc import Callable

import torch

from gnnopt.ir import ops
from gnnopt.ir.program import Node, Program, calls, is_tensor, shape, value
from gnnopt.ir.rowwise import row_operands
from gnnopt.passes.linear import LinearMap, scaled
from gnnopt.passes.sums import reduce_constant

aten = torch.ops.aten


def _is_linear_reduction(node: Node) -> bool:
    return calls(node, ops.to_nodes) and node.args[3] in ("sum", "mean")


def _reduce_like(program: Program, reduction: Node, message: Node) -> Node:
    return program.emit(ops.to_nodes, reduction.args[0], message, *reduction.args[2:])


def _product(program: Program, node: Node) -> LinearMap | None:
    linear = LinearMap.match(program, node) if calls(node, aten.linear.default, aten.matmul.default) else None
    return linear if linear and linear.keeps_rank else None


def _propagated(program: Program, message: Node) -> tuple[Node, Callable[[Node], Node]] | None:
    """For a message `x[src]` or `s * x[src]` that nothing else uses: x, and the same message of another x."""
    scale, gathered = scaled(message) or (None, message)
    if not calls(gathered, ops.to_edges) or len(message.users) > 1 or len(gathered.users) > 1:
        return None
    graph, x, side = gathered.args
    if value(graph).is_looked_up(side):
        return None

    def rebuild(other: Node) -> Node:
        edges = program.emit(ops.to_edges, graph, other, side)
        return edges if scale is None else program.emit(aten.mul.Tensor, edges, scale)

    return x, rebuild


def _normalised(x: Node) -> tuple[Node, Node | None]:
    """For `y * s` or `y / s`, where s is constant along the last axis and nothing else uses y: y and s."""
    if calls(x, aten.mul.Tensor, aten.div.Tensor) and all(map(is_tensor, x.args)) and value(x).dtype.itemsize >= 4:
        y, scale = x.args
        if calls(scale, ops.expand_rows):
            scale = scale.args[0]
        if (shape(y), value(y).dtype, len(y.users)) == (shape(x), value(x).dtype, 1) and shape(scale)[-1:] == (1,):
            return y, scale
    return x, None


def project_first(program: Program, node: Node) -> Node | None:
    """(s A X) W -> s A (X W), when W at least halves the width: it may add a backward sweep, so less is no gain.

    The scalar s on each node is optional. It is how PyG spells a mean.
    """
    linear = _product(program, node)
    if linear is None or len(linear.x.users) > 1:
        return None
    reduction, scale = _normalised(linear.x)
    if not _is_linear_reduction(reduction):
        return None
    graph, message = reduction.args[:2]
    if value(graph).bipartite or 2 * shape(node)[-1] > shape(linear.x)[-1] or not _propagated(program, message):
        return None
    result = _reduce_like(program, reduction, linear.of(message))
    return linear.biased(result if scale is None else program.emit(linear.x.target, result, scale))


def project_last(program: Program, node: Node) -> Node | None:
    """to_nodes(W e + c) -> W to_nodes(e) + c per edge; and A (X W) -> (A X) W, when W widens."""
    if not _is_linear_reduction(node):
        return None
    message = node.args[1]
    if (linear := _product(program, message)) and len(message.users) == 1:
        result = linear.of(_reduce_like(program, node, linear.x))
        if linear.bias is None:
            return result
        return program.emit(aten.add.Tensor, result, reduce_constant(program, node, linear.bias))
    if not (found := _propagated(program, message)):
        return None
    x, rebuild = found
    linear = _product(program, x)
    if linear is None or linear.bias is not None or len(x.users) > 1 or shape(x)[-1] <= shape(linear.x)[-1]:
        return None
    return linear.of(_reduce_like(program, node, rebuild(linear.x)))


def scale_last(program: Program, node: Node) -> Node | None:
    """((s X) W)[src] -> (s (X W))[src], for a scalar s on each node, which then rides in the kernel that gathers.

    Not in 16 bits, where X W might overflow though s X does not.
    """
    linear = _product(program, node)
    if linear is None or linear.bias is not None or not all(calls(user, ops.to_edges) for user in node.users):
        return None
    parts = scaled(linear.x) if len(linear.x.users) == 1 and value(node).dtype.itemsize >= 4 else None
    if parts is None or shape(node)[-1] > shape(linear.x)[-1]:
        return None
    return program.emit(aten.mul.Tensor, linear.of(parts[1]), parts[0])


def sum_columns_first(program: Program, node: Node) -> Node | None:
    """to_nodes(e).sum(columns) -> to_nodes(e.sum(columns)), which accumulates and stores fewer of them."""
    if not calls(node, aten.sum.dim_IntList, aten.mean.dim) or not row_operands(node):
        return None
    reduction = node.args[0]
    if not _is_linear_reduction(reduction) or len(reduction.users) > 1 or value(node).dtype != value(reduction).dtype:
        return None
    return _reduce_like(program, reduction, program.emit(node.target, reduction.args[1], *node.args[1:], **node.kwargs))
