"""Any index is a graph: a lookup becomes `to_edges`, so that it is fused and hoisted like a node's row.

    to_edges(g, h, "src") * lookup(kind, table)   ->   to_edges(k, h, "src") * to_edges(k, table, "key1")

Here k is g with `kind` as a third end of each edge. A lookup on any other rows gets a graph of its own.
"""

import dataclasses
import math
import operator

from gnnopt.graph.structure import KEYS
from gnnopt.ir import ops, splines
from gnnopt.ir.domain import Domain
from gnnopt.ir.program import Node, Program, SymbolicEdges, calls, is_static, shape, sort_nodes, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.rows import assign_rows
from gnnopt.passes import costs

Key = tuple[Node, Node | int]
"""Ids, and the number of rows that they may name."""
_MAX_ROW = 2**12
_TAKE_KEYED = (*ops.GRAPH_OPS, ops.degree, ops.filled, ops.touched)


def attach_keys(program: Program) -> None:
    if not (lookups := [x for x in program.graph.nodes if calls(x, ops.lookup) and _suits(x)]):
        return
    # A spline's rows are wide, so they join the graph, and the few numbers that they are found from do without.
    before = closure([x for x in program.graph.nodes if calls(x, splines.tabulated)], "all_input_nodes")
    rows, lookups = assign_rows(program), [x for x in lookups if x not in before]
    keys: dict[Node, list[Key]] = {}
    homes: dict[Key, Node | None] = {}
    for node in lookups:
        if (key := _key(node)) not in homes:
            graph = rows[node].graph if node in rows and rows[node].domain is Domain.EDGE else None
            homes[key] = graph if graph is not None and _can_take(graph, key, keys) else None
            if homes[key] is not None:
                keys.setdefault(graph, []).append(key)

    alone = [x for x in lookups if homes[_key(x)] is None and not costs.pays(program, [x])]
    lookups = [x for x in lookups if x not in alone]
    ends: dict[Key, tuple[Node, str]] = {}
    with program.replacing(program.graph.output_node()):
        for graph, own in keys.items():
            keyed = _keyed(program, graph, own)
            ends |= {key: (keyed, side) for key, side in zip(own, KEYS, strict=False)}
        for ids, count in dict.fromkeys(key for key in map(_key, lookups) if key not in ends):
            edges = SymbolicEdges(dict.fromkeys(("src", "dst"), _size(count)), value(ids).shape[0], False, True, True)
            ends[ids, count] = program.emit_graph(edges, ids, count, maker=ops.table_graph), "dst"
    for node, (graph, side) in [(node, ends[_key(node)]) for node in lookups]:
        with program.replacing(node):
            node.replace_all_uses_with(program.emit(ops.to_edges, graph, node.args[1], side))
    sort_nodes(program.graph)
    program.list_graphs()


def _suits(lookup: Node) -> bool:
    ids, _, count = lookup.args
    is_narrow = is_static(row := shape(lookup)[1:]) and (math.prod(row) <= _MAX_ROW or _is_splines(ids))
    return (
        is_narrow
        and count is not None
        and value(lookup).is_floating_point()
        and value(ids).device == value(lookup).device
    )


def _is_splines(ids: Node) -> bool:
    return calls(ids, operator.getitem) and calls(ids.args[0], splines.tabulated)


def _key(lookup: Node) -> Key:
    return lookup.args[0], lookup.args[2]


def _size(count: Node | int) -> int:
    return count if isinstance(count, int) else value(count)


def _can_take(graph: Node, key: Key, keys: dict[Node, list[Key]]) -> bool:
    """Ids that are made from work on some graph come too late."""
    sources = closure([x for x in key if not isinstance(x, int)], "all_input_nodes")
    is_late = not _is_splines(key[0]) and any(calls(x, *ops.GRAPH_OPS, ops.lookup) for x in sources)
    return not is_late and len(keys.get(graph, ())) < len(KEYS)


def _keyed(program: Program, graph: Node, keys: list[Key]) -> Node:
    counts = value(graph).counts | {side: _size(count) for side, (_, count) in zip(KEYS, keys, strict=False)}
    keyed = program.emit_graph(dataclasses.replace(value(graph), counts=counts), graph, *keys, maker=ops.with_keys)
    early = closure([keyed], "all_input_nodes") | {keyed}
    graph.replace_all_uses_with(keyed, lambda user: user not in early and user.target in _TAKE_KEYED)
    return keyed
