"""Where a value is read at both ends of the edges, both ends get the same rows: a rank's own, and then its halo's.

    p = join(x, halo);  y = relu(to_nodes(g, to_edges(g, p, "src") * to_edges(g, x, "dst"), "dst"))
    p = join(x, halo);  y = own(relu(to_nodes(s, to_edges(s, p, "src") * to_edges(s, p, "dst"), "dst")))

The kernels are then those of a whole graph, and give `p` one gradient where there were two to add. No edge leads to
the halo, so the rows that this adds to a result are padding, which is dropped. That pays while the halo is small.
"""

import dataclasses
from collections.abc import Callable

import torch

from gnnopt.graph.structure import Structure
from gnnopt.ir import ops
from gnnopt.ir.program import Node, SymbolicEdges, calls, value
from gnnopt.ir.recursion import shallow
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rowwise import row_operands
from gnnopt.sharding import collectives
from gnnopt.sharding.graphs import LocalGraph
from gnnopt.sharding.inputs import ShardedCall
from gnnopt.sharding.placement import NODES, WITH_HALO, Placement

aten = torch.ops.aten

_FINITE = {
    ops.reshape_rows,
    *(getattr(aten, x) for x in ("add", "sub", "mul", "sum", "mean", "relu", "leaky_relu", "elu", "gelu", "silu")),
    *(aten.tanh, aten.sigmoid, aten.alias, aten.detach),
}
"""They and their derivatives are finite everywhere, so the padding adds exact zeros to a parameter's gradient."""


def pad_to_halo(p: Placement, joined: dict[Node, Node], derived: set[Node], join: Callable[[Node], Node]) -> None:
    """`joined` has each value that is at hand with its halo's rows. `join` gives those of a derived one."""
    if not p.expect(lambda call: call.part.has_small_halo):
        return
    padder = _Padder(p, joined, derived, join)
    for graph in {x.node: x for x in p.placed.values() if isinstance(x, LocalGraph)}.values():
        read = [x.args[1] for x in graph.node.users if calls(x, ops.to_edges) and x.args[2] == "dst"]
        is_usual = [(end.layout, end.has_halo) for end in graph.ends.values()] == [(NODES, True), (NODES, False)]
        if is_usual and any(x not in derived and padder.is_at_hand(x) for x in read):
            padder.squares[graph.node] = padder.square(graph)
    if padder.squares:
        padder.run()


def _own_nodes(call: ShardedCall) -> Structure:
    part = call.part
    return part.cache.get("own nodes", lambda: Structure([], [], *[len(part.ids["nodes"])] * 2))


class _Padder:
    def __init__(
        self, p: Placement, joined: dict[Node, Node], derived: set[Node], join: Callable[[Node], Node]
    ) -> None:
        self.p, self.joined, self.derived, self.join = p, joined, derived, join
        self.squares: dict[Node, Node] = {}
        self._at_hand: dict[Node, bool] = {}

    @shallow
    def is_at_hand(self, x: Node) -> bool:
        """Whether its true rows in the halo cost no more than cheap work."""
        if x not in self._at_hand:
            operands = None if has_role(x, Role.PRODUCT) else row_operands(x)
            is_known = x in self.joined or x in self.derived
            self._at_hand[x] = is_known or bool(operands and all(map(self.is_at_hand, operands)))
        return self._at_hand[x]

    def square(self, graph: LocalGraph) -> Node:
        src, dst, count, _ = graph.node.args
        counts = dict.fromkeys(("src", "dst"), value(count))
        edges = dataclasses.replace(value(graph.node), counts=counts, bipartite=False)
        with self.p.program.replacing(graph.node):
            return self.p.program.emit_as(edges, ops.make_graph, src, dst, count, count)

    def run(self) -> None:
        p, program = self.p, self.p.program
        for node in [x for x in program.graph.nodes if x.op == "call_function"]:
            is_on_edges = calls(node, ops.to_edges) or (calls(node, ops.filled) and node.args[1] is None)
            is_computed = node not in self.derived
            with program.replacing(node):
                if (is_on_edges or (is_computed and calls(node, *ops.GRAPH_OPS))) and node.args[0] in self.squares:
                    self._move(node)
                elif is_computed and self._may_be_padded(node):
                    wide = self._again(node, lambda x: self.join(x) if x in self.derived else x.args[1])
                    self._drop_padding(node, wide)
        # Work on a rank's own rows is fused on a graph that has just those.
        counts = dict.fromkeys(("src", "dst"), value(p.count(NODES)))
        p.input(_own_nodes, SymbolicEdges(counts, program.new_size(2), bipartite=False), "ids")

    def _move(self, node: Node) -> None:
        node.update_arg(0, self.squares[node.args[0]])
        if calls(node, ops.to_edges) and node.args[2] == "dst":
            node.update_arg(1, self._padded(node.args[1]))
        elif calls(node, ops.to_nodes) and node.args[2] == "dst":
            self._drop_padding(node, self.p.emit(ops.to_nodes, *node.args))

    def _may_be_padded(self, node: Node) -> bool:
        if getattr(node.target, "overloadpacket", node.target) not in _FINITE:
            return False
        operands = [x for x in row_operands(node) or () if x not in self.derived]
        return bool(operands) and all(calls(x, collectives.own) and len(x.users) == 1 for x in operands)

    def _drop_padding(self, node: Node, wide: Node) -> None:
        own = self.p.emit_on_part(value(node), collectives.own, wide)
        node.replace_all_uses_with(own)
        self.p.program.graph.erase_node(node)
        if node in self.joined:
            self.joined[own] = self.joined[node]

    def _again(self, x: Node, widened: Callable[[Node], Node]) -> Node:
        return self.p.on_rows(x, WITH_HALO, {y: widened(y) for y in row_operands(x) or ()})

    @shallow
    def _padded(self, x: Node) -> Node:
        if x in self.joined or x in self.derived:
            return self.join(x)
        if calls(x, collectives.own):
            return x.args[1]
        if self.is_at_hand(x):
            return self._again(x, self._padded)
        return self.p.emit_on_part(self.p.resized(value(x), 0, self.p.count(WITH_HALO)), collectives.padded, x)
