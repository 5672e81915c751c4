"""Decides whose rows each operator runs over, where one count belongs to several graphs or domains.

A block's destinations are the next block's sources, and a graph's nodes are the edges of its pooling.
"""

import math
from typing import Any

from gnnopt.ir import ops
from gnnopt.ir.lowering import streamed
from gnnopt.ir.program import Node, Program, Rows, calls, declared_rows, rows_at, shape, value
from gnnopt.ir.registry import entry_of


def operand_rows(node: Node, rows: Rows) -> Rows:
    """The rows that an operator reads, given those of its result."""
    if calls(node, *ops.GRAPH_OPS):
        return rows_at(node.args[0], node.args[2] if calls(node, ops.to_edges) else None)
    return rows


def _claim(x: Node, rows: Rows) -> tuple[int, bool, bool]:
    """An operand that is left out of its user's region is stored, which costs most for a wide one or a gather."""
    return math.prod(shape(x)[1:]), calls(x, ops.to_edges), not value(rows.graph).is_pooling


def _is_stored(operands: list[Node], rows: dict[Node, Rows]) -> bool:
    """Whether another graph's work reads each."""
    return all(
        x not in rows or any(user in rows and operand_rows(user, rows[user]) != rows[x] for user in x.users)
        for x in operands
    )


def assign_rows(program: Program) -> dict[Node, Rows]:
    """A row-wise operator follows its operands, or else its users, or else the first graph with its count."""
    nodes = [node for node in program.graph.nodes if node.op == "call_function" and program.rows(node, is_made=True)]
    operands = {node: streamed(node) or [] for node in nodes}
    rows: dict[Node, Any] = {}
    for node in nodes:
        known = sorted((x for x in operands[node] if x in rows), key=lambda x: _claim(x, rows[x]), reverse=True)
        if found := declared_rows(node) or (known and rows[known[0]]):
            rows[node] = found
    for node in reversed(nodes):
        if node not in rows:
            wanted = (operand_rows(user, rows[user]) for user in node.users if user in rows and node in operands[user])
            rows[node] = next((x for x in wanted if x.graph < node), program.rows(node, is_made=True))
        elif len(node.users) == 1 and not declared_rows(node):
            # Where its operands are in memory anyway, it need not be.
            (user,) = node.users
            if user in rows and node in operands[user] and _is_stored(operands[node], rows):
                rows[node] = theirs if (theirs := operand_rows(user, rows[user])).graph < node else rows[node]
    summaries = (x for x in program.graph.nodes if x.op == "call_function" and entry_of(x.target).is_summary)
    return rows | {x: rows[x.args[-1]] for x in summaries if x.args[-1] in rows}
