"""Computes only the rows that are used: a selection of a result's rows goes back through the layers, hop by hop.

    h = relu(to_nodes(g, to_edges(g, x, "src"), "dst"))     wanted within one hop of the seeds
    y = to_nodes(g, to_edges(g, h, "src"), "dst")[seeds]    wanted at the seeds

Each sum then runs on a block: the edges of the nodes that are wanted there. Nodes are ordered by their distance from
the seeds, so those of one hop are the first rows of the next. From the hop at which little would be saved on the
first call, all are computed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from gnnopt.graph.structure import Side, opposite
from gnnopt.ir import hops, ops
from gnnopt.ir.info import info
from gnnopt.ir.lowering import streamed
from gnnopt.ir.program import (
    Node,
    Probe,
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
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rewrites import RewriteKind

aten = torch.ops.aten

MIN_NUMBERS = 2**18
"""Nodes times the widest row. On fewer, finding the rows would take longer than computing all."""
_MAX_SHARE = 0.6
"""Of a layer's cost, in edges. A node costs a few, and with a product one more for every few columns."""
_NODE_COST, _WIDTH_FOR_AN_EDGE = 4, 8
_MAX_HOPS = 8
_ALL = math.inf


def keep_used_rows(program: Program, probe: Probe) -> None:
    picks = {x for x in program.graph.nodes if _may_select(x)}
    for graph in [x for x in program.graphs if not (value(x).bipartite or value(x).is_pooling)]:
        sums = [x for x in graph.users if calls(x, ops.to_nodes)]
        is_picked = picks and not picks.isdisjoint(closure(sums, "users"))
        if is_picked and (pruner := _Pruner(program, graph, max(sums).args[2])).plan(probe):
            pruner.rewrite()
            return


def _may_select(node: Node) -> bool:
    if calls(node, aten.slice.Tensor):
        return arguments(node)["dim"] % len(shape(node)) == 0
    is_alone = calls(node, ops.to_edges) and not any(calls(x, ops.to_nodes) for x in node.args[0].users)
    return is_alone or calls(node, ops.lookup)


def _selected(selection: Node) -> Node:
    return selection.args[0 if calls(selection, aten.slice.Tensor) else 1]


class _Pruner:
    def __init__(self, program: Program, graph: Node, side: Side) -> None:
        self.program, self.graph, self.side = program, graph, side
        self.nodes = list(program.graph.nodes)
        self.derived = program.recipes.of(self.nodes, {})
        self.count, self.num_edges = extent(value(graph).counts[side]), extent(value(graph).num_edges)
        self.hop: dict[Node, float] = {}
        """How far from the selected rows each value is wanted."""
        self.sizes: list[tuple[Any, Any]] = []
        """The nodes and edges of each hop that is worth pruning."""
        self._made: dict[Any, Node] = {}

    def _is_selection(self, node: Node) -> bool:
        if not _may_select(node):
            return False
        x, given = _selected(node), node.all_input_nodes[1:] if calls(node, aten.slice.Tensor) else node.args[:1]
        return shape(x)[0] == self.count and not self.derived[x] and all(self.derived[y] for y in given)

    def _by_row(self, node: Node) -> list[Node]:
        """The operands of which a value needs only some rows, if only some of its own are wanted."""
        if (
            not is_tensor(node)
            or shape(node)[:1] not in ((self.count,), (self.num_edges,))
            or not is_static(shape(node)[1:])
        ):
            return []
        if calls(node, *ops.GRAPH_OPS):
            is_ours = node.args[0] is self.graph and (calls(node, ops.to_edges) or node.args[2] == self.side)
            return [node.args[1]] if is_ours and not self.derived[node] else []
        if calls(node, aten.dropout.default):
            return [node.args[0]] if node.args[2] is True and value(node.args[0]).is_contiguous() else []
        return (streamed(node) or []) if node.op == "call_function" else []

    def _demand(self, depth: int) -> None:
        self.hop = {}
        for node in reversed(self.nodes):
            operands, hop = self._by_row(node), self.hop.get(node, _ALL)
            hop = self.hop[node] = hop if operands and hop < depth else _ALL
            if node in self.selections and hop == _ALL:
                operands, hop = [_selected(node)], 0
            hop += calls(node, ops.to_edges) and node.args[0] is self.graph and node.args[2] != self.side
            for x in node.all_input_nodes:
                self.hop[x] = max(self.hop.get(x, 0), hop if x in operands else _ALL)

    def plan(self, probe: Probe) -> bool:
        self.selections = [x for x in self.nodes if self._is_selection(x)]
        if not self.selections or not self.derived[self.graph] or self.count == self.num_edges:
            return False
        self._demand(_MAX_HOPS)
        self.selections = [x for x in self.selections if self.hop[_selected(x)] < _ALL == self.hop[x]]
        sums = [x for x in self.graph.users if calls(x, ops.to_nodes) and self.hop[x] < _ALL]
        width = max((math.prod(shape(x)[1:]) for x in sums), default=0)
        if not sums or (edges := probe(self.graph)).counts["dst"] * width < MIN_NUMBERS:
            return False
        self.device = value(sums[0]).device
        with self.program.replacing(self.program.graph.output_node()):
            self.wanted = [self._selected_ids(x) for x in self.selections]
        depth = int(max(self.hop[x] for x in sums)) + 1
        found = hops.hops(edges, self.side, [probe(x).to(self.device) for x in self.wanted], depth)
        has_products = any(hop < _ALL and has_role(x, Role.PRODUCT) for x, hop in self.hop.items())
        node_cost = _NODE_COST + has_products * width // _WIDTH_FOR_AN_EDGE
        whole = node_cost * edges.counts["dst"] + edges.num_edges
        for count, ids in zip(found.counts, found.edges, strict=True):
            if len(ids) and node_cost * count + len(ids) <= _MAX_SHARE * whole:
                self.sizes.append((self.program.new_size(count), self.program.new_size(len(ids))))
        if not self.sizes or not len(found.edges[0]):
            sort_nodes(self.program.graph)
            return False
        self._demand(len(self.sizes))
        return True

    def _selected_ids(self, node: Node) -> Node:
        if calls(node, ops.lookup):
            return node.args[0]
        if calls(node, ops.to_edges):
            return self.program.emit(ops.ends, node.args[0], node.args[2], torch.int64, self.device)
        like = self.program.stand_in(value(node).shape[:1], torch.int64, self.device)
        return self.program.emit_as(like, hops.sliced_ids, self.graph, *list(arguments(node).values())[2:], self.device)

    def rewrite(self) -> None:
        program = self.program
        with program.replacing(program.graph.output_node()):
            self.reach = program.emit_as(object(), hops.hops, self.graph, self.side, self.wanted, len(self.sizes) - 1)
        crossing = [x for x in self.graph.users if calls(x, ops.to_edges) and x.args[2] != self.side]
        self.renumbered = {self.hop[x] for x in crossing if self.hop[x.args[1]] < _ALL}
        self.are_edges = {x: is_tensor(x) and shape(x)[:1] == (self.num_edges,) for x in self.nodes}
        for node, operands in [(x, self._by_row(x)) for x in self.nodes if self.hop[x] < _ALL]:
            with program.replacing(node):
                self._restrict(node, operands, int(self.hop[node]))
        for node, ids in zip(self.selections, self.wanted, strict=True):
            if self.hop[x := _selected(node)] < _ALL:
                with program.replacing(node):
                    places = program.emit_as(value(ids), hops.places_of, self.reach, ids)
                    node.replace_all_uses_with(program.emit(ops.lookup, places, self._rows(x, 0), self._length(0)))
        note = f"only the rows that are used, over {len(self.sizes)} hops"
        program.note_rewrite("reorder", note, self.selections[0], RewriteKind.USED_ROWS)
        program.may_not_suit = True
        sort_nodes(program.graph)
        program.list_graphs()

    def _restrict(self, node: Node, operands: list[Node], hop: int) -> None:
        if calls(node, *ops.GRAPH_OPS):
            x, is_crossing = operands[0], calls(node, ops.to_edges) and node.args[2] != self.side
            x = self._rows(x, hop + is_crossing) if not is_crossing or hop in self.renumbered else x
            node.args = (self._block(hop), x, *node.args[2:])
        elif calls(node, aten.dropout.default):
            is_edges = self.are_edges[node]
            count = self.program.emit_as(
                value(node).shape[0], ops.num_rows, self.graph, None if is_edges else self.side
            )
            node.target = hops.dropout_rows
            node.args = (x := self._rows(operands[0], hop), node.args[1], self._ids(hop, is_edges), count)
            info(node).value = self.program.stand_in(value(x).shape, value(x).dtype, value(x).device)
            return
        else:
            cut = {x: self._rows(x, hop) for x in operands}
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda x: cut.get(x, x))
        info(node).value = self.program.evaluate(node)

    def _once(self, key: Any, make: Callable[[], Node]) -> Node:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _ids(self, hop: int, of_edges: bool) -> Node:
        like = self.program.stand_in([self.sizes[hop][of_edges]], torch.int64, self.device)
        return self._once((hop, of_edges), lambda: self.program.emit_as(like, hops.ids_at, self.reach, hop, of_edges))

    def _length(self, hop: int) -> Node:
        return self.program.emit_as(self.sizes[hop][0], len, self._ids(hop, False))

    def _block(self, hop: int) -> Node:
        is_renumbered, (own, edges) = hop in self.renumbered, self.sizes[hop]
        others = self.sizes[hop + 1][0] if is_renumbered else value(self.graph).counts[self.side]
        counts = {self.side: own, opposite(self.side): others}
        block = SymbolicEdges({"src": counts["src"], "dst": counts["dst"]}, edges, bipartite=True)
        make = functools.partial(self.program.emit_graph, block, self.reach, hop, is_renumbered, maker=hops.block)
        return self._once(hop, make)

    def _rows(self, x: Node, hop: int) -> Node:
        """The rows of `x` within that many hops."""
        program, ids = self.program, self._ids(hop, self.are_edges[x])
        if self.hop[x] == hop:
            return x
        if self.hop[x] < _ALL and not self.are_edges[x]:
            like = program.stand_in((value(ids).shape[0], *shape(x)[1:]), value(x).dtype, value(x).device)
            return program.emit_as(like, hops.first_rows, x, ids)
        if self.hop[x] < _ALL:
            ids = program.emit_as(value(ids), torch.searchsorted, self._ids(int(self.hop[x]), True), ids)
        return self._once((x, hop), lambda: program.emit(ops.lookup, ids, x, None))
