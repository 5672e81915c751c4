"""Keeps the digits of a difference whose sides may cancel.

Eager takes `x[src] - x[dst]` without error, however short the edge. `W x[src] - W x[dst]` has an error in proportion to
the rows, not to their difference. So a map crosses a difference only where that error is no new one:

    W (h[src] - g[dst])                 h and g come from products, and eager's difference has their rounding
    W (h[src] - h[dst]) + V h[dst]      the same, and on a self loop the last term has such an error too
    W (x[src] - x[dst]) + V x[dst]      x is exact, so each run checks that no edge is far shorter than its rows

Any other stays on the edges.
"""

import torch
from torch import fx

from gnnopt.compat import operators as private
from gnnopt.compat.tensors import pytree
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.lowering import streamed
from gnnopt.ir.program import Node, Program, arguments, calls, is_tensor, shape, value
from gnnopt.ir.recursion import closure, shallow
from gnnopt.ir.registry import Role, has_role

aten = torch.ops.aten

_MAX_RATIO = {2: 2**3, 4: 2**8, 8: 2**20}
"""Of a row's length to its difference from a neighbour's, by the bytes in a number."""


def is_plain_sum(node: Node) -> bool:
    """`a + b` or `a - b` of floating-point tensors of one type."""
    if not calls(node, aten.add.Tensor, aten.sub.Tensor) or arguments(node)["alpha"] != 1:
        return False
    return value(node).is_floating_point() and all(
        is_tensor(x) and value(x).dtype == value(node).dtype for x in node.args
    )


@shallow
def is_rounded(node: Node) -> bool:
    """Whether all its numbers carry the rounding of a matrix product. Any other value may be exact."""
    if node.op != "call_function" or has_role(node, Role.PRODUCT):
        return node.op == "call_function"
    if (operands := streamed(node)) is None:
        operands = [x for x in pytree.tree_leaves(node.args[:1]) if isinstance(x, fx.Node)]
    reals = [x for x in operands if not is_tensor(x) or value(x).is_floating_point()]
    return bool(reals) and (any if calls(node, aten.mul.Tensor, aten.div.Tensor) else all)(map(is_rounded, reals))


def may_cancel(node: Node) -> bool:
    """Whether eager may take this sum exactly, with a result far smaller than either side."""
    if not is_plain_sum(node) or info(node).is_regrouped:
        return False
    if all(calls(x, ops.to_edges) for x in node.args) and node.args[0].args[1] is node.args[1].args[1]:
        return calls(node, aten.sub.Tensor)
    return not any(map(is_rounded, node.args))


def is_beside_own_term(product: Node, difference: Node) -> bool:
    """Whether all that is done with a map of `a[src] - b[dst]` is to add it to a map of `a` or `b`."""
    rows = {x.args[1] for x in difference.args}

    def linear_operands(x: Node) -> list[Node]:
        if calls(x, ops.to_edges, ops.touched):
            return [x.args[1]]
        is_linear = calls(x, aten.linear.default, aten.matmul.default) or has_role(x, Role.ROW_VIEW)
        return [x.args[0]] if is_linear else list(x.args) if is_plain_sum(x) and not may_cancel(x) else []

    while len(product.users) == 1 and is_plain_sum(total := next(iter(product.users))):
        others = [x for x in total.args if x is not product]
        if not rows.isdisjoint(closure(others, linear_operands)):
            return True
        product = total
    return False


def unless_short(program: Program, x: Node, difference: Node) -> Node:
    """`x`, by way of a step that stops the run if some edge is far shorter than its rows. A self loop is not."""
    emit, columns = program.emit, list(range(1, len(shape(difference))))
    graph, _, side = difference.args[1].args
    a, b = (emit(ops.to_edges, y.args[0], emit(aten.detach.default, y.args[1]), y.args[2]) for y in difference.args)

    def squared(y: Node) -> Node:
        y = emit(private.to_copy.default, y, dtype=torch.float32) if value(y).dtype.itemsize < 4 else y
        return emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, y, y), columns)

    length = squared(emit(difference.target, a, b))
    limit = emit(aten.mul.Tensor, length, float(_MAX_RATIO[value(difference).dtype.itemsize] ** 2))
    shortness = emit(aten.masked_fill.Scalar, length, emit(aten.gt.Tensor, limit, squared(b)), 0)
    program.may_not_suit = True
    return emit(ops.if_zero, x, emit(aten.sum.default, emit(ops.to_nodes, graph, shortness, side, "sum")))
