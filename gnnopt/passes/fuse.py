"""The fuse pass: divide a program into regions, each as large as the operators between them allow.

    h = linear(x, W)                      level 0: no kernel holds it
    m = relu(to_edges(h, "src") + e)      level 1
    y = to_nodes(m, "dst", "sum") / n     level 1, and a result: something outside reads it
    z = linear(y, V)                      level 2

Results of one level that share work are one region. Here it takes h, e and n, and m never reaches memory.
"""

from collections import defaultdict
from typing import NamedTuple

import networkx as nx
import torch

from gnnopt.graph.operators import accumulation_type
from gnnopt.ir import ops, statistics
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.lowering import streamed
from gnnopt.ir.program import Node, Program, Rows, calls, has_effect, value
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rows import assign_rows, operand_rows
from gnnopt.passes import costs
from gnnopt.passes.fusable import DTYPES, fusable_type
from gnnopt.passes.outline import Group, outline


class _Home(NamedTuple):
    """What all operators of one region have in common."""

    graph: Node
    dtype: torch.dtype
    branch: int | None


def isolate(program: Program) -> None:
    """Without fusion, each graph operator is a region of its own."""
    rows = assign_rows(program)
    homes = _homes(program, rows)
    nodes = [node for node in homes if calls(node, *ops.GRAPH_OPS, ops.edge_dropout)]
    outline(program, [Group(*homes[node][:2], members=[node], results=[node]) for node in nodes], rows)


def fuse(program: Program) -> None:
    rows = assign_rows(program)
    homes = _homes(program, rows)

    def can_read(node: Node, x: Node) -> bool:
        """What belongs to no branch may be computed in each."""
        is_open = x in homes and homes[x] in (homes[node], homes[node]._replace(branch=None))
        is_open &= info(x).is_dense == info(node).is_dense
        return is_open and rows[x] == operand_rows(node, rows[node])

    links = {node: [x for x in streamed(node) or () if can_read(node, x)] for node in homes}
    levels = _levels(program, links, rows)
    results = _results(program, links, rows, levels)

    # A result is computed once, by one region. Any other operator is copied into each region that needs it.
    related = nx.Graph()
    for result in results:
        pending, place = [result], (levels[result], homes[result].branch)
        related.add_node((result, place))
        while pending:
            node = pending.pop()
            for x in links[node]:
                if x not in results or (levels[x], homes[x].branch) == place:
                    if x not in results and (x, place) not in related:
                        pending.append(x)
                    related.add_edge((node, place), (x, place))

    groups = []
    for component in nx.connected_components(related):
        members = sorted(node for node, _ in component)
        work = [node for node in members if not has_role(node, Role.ROW_VIEW)]
        if _is_worthwhile(program, work, rows):
            groups.append(Group(*homes[members[0]][:2], members, [node for node in members if node in results]))
            program.note_rewrite("fuse", f"{len(work)} operators in one region", work[0])
    outline(program, groups, rows)


def _is_worthwhile(program: Program, work: list[Node], rows: dict[Node, Rows]) -> bool:
    if any(calls(x, *ops.GRAPH_OPS, ops.edge_dropout, statistics.normalise) for x in work):
        return True
    if sum(not calls(node, ops.filled) for node in work) < 2:
        return False
    return rows[work[0]].are_edges or costs.pays(program, work)


def _homes(program: Program, rows: dict[Node, Rows]) -> dict[Node, _Home]:
    """The operators that can be fused."""
    moved = [accumulation_type(value(node).dtype) for node in rows if calls(node, *ops.GRAPH_OPS)]
    usual = next((dtype for dtype in moved if dtype in DTYPES), torch.float32)
    types = {node: fusable_type(node, rows[node]) for node in program.graph.nodes if node in rows}
    return {
        x: _Home(rows[x].graph, usual if dtype == torch.bool else dtype, info(x).branch)
        for x, dtype in types.items()
        if dtype
    }


def _levels(program: Program, links: dict[Node, list[Node]], rows: dict[Node, Rows]) -> dict[Node, int]:
    """Odd levels for fusable operators, even ones for the rest. No path leaves a level and returns to it."""
    levels: dict[Node, int] = {}
    last_effect = 0
    for node in program.graph.nodes:
        if node in links:
            operands = [*node.all_input_nodes, rows[node].graph]
            levels[node] = max((levels[x] if x in links[node] else levels[x] + 1) | 1 for x in operands)
            continue
        level = max((levels[x] + levels[x] % 2 for x in node.all_input_nodes), default=0)
        if has_effect(node):
            level = last_effect = max(level, last_effect)
        levels[node] = level
    return levels


def _results(
    program: Program, links: dict[Node, list[Node]], rows: dict[Node, Rows], levels: dict[Node, int]
) -> dict[Node, None]:
    """Values needed outside any region, reductions, and node values with several users. A view is never one.

    Nor is a value computed by regions of two levels if it takes a large product or a pass over all rows.
    """
    costly: set[Node] = set()
    for node, operands in links.items():
        follows = any(x in costly and levels[x] == levels[node] for x in operands) and not calls(node, ops.to_nodes)
        costly |= {node} if follows or info(node).is_costly else set()
    exposed: set[Node] = set()
    uses: dict[Node, int] = defaultdict(int)
    needed_at: dict[Node, set[int]] = defaultdict(set)
    results = []
    for node in reversed(program.graph.nodes):
        is_view = has_role(node, Role.ROW_VIEW)
        if node in links and not is_view:
            is_shared = (rows[node].domain is not Domain.EDGE and uses[node] > 1) or (
                node in costly and len(needed_at[node]) > 1
            )
            if node in exposed or calls(node, ops.to_nodes) or is_shared:
                results.append(node)
                needed_at[node] = {levels[node]}
        for x in node.all_input_nodes:
            uses[x] += uses[node] if is_view else not calls(node, statistics.moments)
            needed_at[x] |= needed_at[node]
            if x not in links.get(node, ()) or (is_view and node in exposed):
                exposed.add(x)
    return dict.fromkeys(reversed(results))
