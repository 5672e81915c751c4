"""What depends on the graph alone becomes an input, which is computed once for each graph."""

import torch

from gnnopt.ir import ops
from gnnopt.ir.info import NodeInfo, set_info
from gnnopt.ir.program import Node, Program, SymbolicEdges, calls, has_effect, is_tensor, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import Role, has_role
from gnnopt.passes.fusable import fusable_type


def fold(program: Program) -> None:
    nodes = list(program.graph.nodes)
    recipes = program.recipes.of(nodes, {})
    needed = {node for node in nodes if node.op != "placeholder" and not recipes[node]}
    graphs: list[Node] = []
    for node in reversed(nodes):
        recipe = recipes[node]
        if node.op != "call_function" or recipe is None or needed.isdisjoint(node.users):
            continue
        if not recipe.has_ids or _is_better_fused(program, node):
            needed.add(node)
            continue
        with program.graph.inserting_before():
            cached = program.graph.placeholder(f"derived_{node.name}")
        set_info(cached, NodeInfo(value(node), source=program.recipes.source(recipe)))
        node.replace_all_uses_with(cached)
        graphs += [cached] * isinstance(value(node), SymbolicEdges)
        # The cached tensor must not reach code that could edit it.
        for user in [user for user in cached.users if may_edit(user)] * is_tensor(node):
            with program.replacing(user):
                user.replace_input_with(cached, program.emit(torch.ops.aten.clone.default, cached))
    # Inputs are computed in order. Graphs that are all made before one is used share a wait for the device.
    for node in graphs:
        if (first := next(iter(program.graph.nodes))) is not node:
            first.prepend(node)
    program.prune()


def may_edit(user: Node) -> bool:
    def is_view(x: Node) -> bool:
        return has_role(x, Role.ROW_VIEW) or getattr(x.target, "is_view", False)

    reached = closure([user], lambda x: x.users if is_view(x) else ()) | {user}
    return any(x.op == "output" or (has_effect(x) and not getattr(x.target, "only_reads", False)) for x in reached)


def _is_better_fused(program: Program, node: Node) -> bool:
    """A constant, a broadcast, or an edge's product of node norms costs a kernel less to compute than to look up."""
    rows = program.rows(node)
    if rows is None or not value(node).is_floating_point() or calls(node, ops.edge_softmax):
        return False
    return (rows.are_edges or calls(node, ops.filled, ops.expand_rows)) and fusable_type(node, rows) is not None
