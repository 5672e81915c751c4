"""What depends on the graph alone becomes an input, which is computed once for each graph."""

import torch

from gnnopt.ir import ops
from gnnopt.ir.domain import Domain
from gnnopt.ir.program import Node, Program, calls, has_effect, is_tensor, value
from gnnopt.passes.fuse import fusable_type
from gnnopt.passes.outline import VIEWS


def fold(program: Program) -> None:
    nodes = list(program.graph.nodes)
    terms = program.terms.of(nodes, {})
    needed = {node for node in nodes if node.op != "placeholder" and not terms[node]}
    for node in reversed(nodes):
        term = terms[node]
        if node.op != "call_function" or term is None or needed.isdisjoint(node.users):
            continue
        if not term.is_anchored or _is_better_fused(program, node):
            needed.add(node)
            continue
        with program.graph.inserting_before():
            cached = program.graph.placeholder(f"derived_{node.name}")
        cached.meta.update(val=value(node), source=program.terms.source(term))
        node.replace_all_uses_with(cached)
        # The cached tensor must not reach code that could edit it.
        for user in [user for user in cached.users if _may_edit(user)] * is_tensor(node):
            with program.replacing(user):
                user.replace_input_with(cached, program.emit(torch.ops.aten.clone.default, cached))
    program.prune()


def _may_edit(user: Node) -> bool:
    if calls(user, *VIEWS) or getattr(user.target, "is_view", False):
        return any(map(_may_edit, user.users))
    return user.op == "output" or (has_effect(user) and not getattr(user.target, "only_reads", False))


def _is_better_fused(program: Program, node: Node) -> bool:
    """A constant, a broadcast, or an edge's product of node norms costs a kernel less to compute than to look up."""
    rows = program.rows(node)
    if rows is None or not value(node).is_floating_point() or calls(node, ops.edge_softmax):
        return False
    is_on_edges = rows.domain is Domain.EDGE and not value(rows.graph).is_pooling
    return (is_on_edges or calls(node, ops.filled, ops.expand_rows)) and fusable_type(node, rows) is not None
