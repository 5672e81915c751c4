"""Gathers the edge work round each operator that no kernel can hold, such as an edge MLP, to run on subgraphs.

    to_nodes(linear(relu(linear(to_edges(x) * e, W)), V).tanh(), "sum")   ->   SubgraphLoop(graph, x, e, W, V)

The products need whole tensors, so those are made for some thousands of edges at a time, and stay in the cache.
"""

import dataclasses
import math
import operator
from dataclasses import dataclass

import torch
from torch import fx

from gnnopt.graph.structure import KEYS, Side
from gnnopt.ir import ops
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import NodeInfo, info, set_info
from gnnopt.ir.lowering import streamed
from gnnopt.ir.program import Node, Program, Rows, calls, is_tensor, shape, sort_nodes, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import Role, entry_of, has_role
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.rows import assign_rows, operand_rows
from gnnopt.ir.subgraph_loop import SubgraphLoop, Whose
from gnnopt.passes.fusable import fusable_type

aten = torch.ops.aten

_NARROW = 16


@dataclass(eq=False)
class _Group:
    graph: Node
    side: Side | None
    """Where its reductions go, once it has one."""
    members: set[Node]


def loop_over_subgraphs(program: Program) -> None:
    # Each outlining changes the program, so the next group is looked for afresh.
    while group := (search := _Search(program)).first_group():
        reductions = [x for x in group.members if calls(x, ops.to_nodes) and group.members.isdisjoint(x.users)]
        # A float16 sum could overflow where its mean does not.
        if means := [x for x in reductions if x.args[3] == "mean" and value(x).dtype != torch.float16]:
            _divide_afterwards(program, min(means))
        elif keyed := [x for x in group.members if calls(x, ops.to_edges) and x.args[2] in KEYS]:
            _look_up(program, min(keyed))
        else:
            _outline(program, group, search.rows, search.unique)


def _divide_afterwards(program: Program, mean: Node) -> None:
    """The subgraphs' sums add up, so that a hub's edges need not be taken at once."""
    graph, messages, side, _ = mean.args
    emit, result = program.emit, value(mean)
    with program.replacing(mean):
        degree = emit(
            ops.reshape_rows, emit(ops.degree, graph, side, result.dtype, result.device), (1,) * (result.dim() - 1)
        )
        total = emit(ops.to_nodes, graph, messages, side, "sum")
        mean.replace_all_uses_with(emit(aten.div.Tensor, total, emit(aten.clamp.default, degree, 1)))
    program.graph.erase_node(mean)


def _look_up(program: Program, gather: Node) -> None:
    """A subgraph has two ends, and takes a table whole."""
    graph, table, side = gather.args
    with program.replacing(gather):
        ids = program.emit(ops.ends, graph, side, torch.int64, value(table).device)
        gather.replace_all_uses_with(program.emit(ops.lookup, ids, table, None))
    program.graph.erase_node(gather)


def _is_narrow(node: Node, operands: list[Node]) -> bool:
    """A few numbers for each edge take no more memory than the graph, and are not worth cutting it for."""
    return not has_role(node, Role.PRODUCT) and all(math.prod(shape(x)[1:]) <= _NARROW for x in (node, *operands))


class _Search:
    def __init__(self, program: Program) -> None:
        self.rows = rows = assign_rows(program)
        self.local = {node: operands for node in program.graph.nodes if (operands := self._operands(node)) is not None}
        """The operators that could run on a subgraph, with the operands that they read by row."""
        edges = [node for node in self.local if rows[node].domain is Domain.EDGE and value(node).is_floating_point()]
        self.heavy = {x for x in edges if not fusable_type(x, rows[x]) and not _is_narrow(x, self.local[x])}
        self.unique: set[Node] = set()
        """Edge values that must be computed once only: they are costly or random."""
        for node in self.local:
            if self._on_edges(node) and (
                node in self.heavy or calls(node, ops.edge_dropout) or self.unique.intersection(self._feeding(node))
            ):
                self.unique.add(node)

    def _operands(self, node: Node) -> list[Node] | None:
        if node not in self.rows or value(self.rows[node].graph).is_pooling or entry_of(node.target).takes_all_rows:
            return None
        shared = [x for x in node.all_input_nodes if not is_tensor(x) and x is not self.rows[node].graph]
        return None if shared else streamed(node)

    def _on_edges(self, node: Node) -> bool:
        return node in self.local and self.rows[node].domain is Domain.EDGE

    def _feeding(self, node: Node) -> list[Node]:
        """Operands that are computed on the same edges."""
        wanted = operand_rows(node, self.rows[node])
        return [x for x in self.local[node] if self._on_edges(x) and self.rows[x] == wanted]

    def _cone(self, sink: Node) -> set[Node]:
        return {sink} | closure([sink], self._feeding)

    def first_group(self) -> _Group | None:
        """Reductions come first, so that an edge value that is also needed whole is a by-product of their group."""
        reductions = [node for node in self.local if calls(node, ops.to_nodes)]
        exposed = [x for x in self.local if x in self.unique and any(user not in self.local for user in x.users)]
        for sink in reductions + exposed:
            cone = self._cone(sink)
            # What an operator over all edges needs, such as batch norm, is computed beforehand.
            barriers = [x for x in closure([sink], "all_input_nodes") if x not in self.local]
            cone -= closure(barriers, "all_input_nodes")
            if cone.isdisjoint(self.heavy) or (sink in exposed and not self._saves_memory(sink, cone)):
                continue
            if group := self._grown(_Group(self.rows[sink].graph, None, set()), cone):
                for other in reductions + exposed:
                    if other not in group.members and self._cone(other) & group.members & self.unique:
                        group = self._grown(group, self._cone(other)) or group
                return group
        return None

    def _saves_memory(self, sink: Node, cone: set[Node]) -> bool:
        work = [x for x in cone if not has_role(x, Role.ROW_VIEW)]
        return any(calls(x, ops.to_edges) for x in work) or len(cone & self.heavy) > 1

    def _grown(self, group: _Group, cone: set[Node]) -> _Group | None:
        """The group with the cone and whatever lies on a path between its members, if all that fits one subgraph."""
        members = group.members | cone
        between = (closure(members, "users") & closure(members, "all_input_nodes")) - members
        if not all(x in self.local and self.rows[x].graph is group.graph for x in between):
            return None
        members = members.union(*map(self._cone, between))
        sides = {x.args[2] for x in members if calls(x, ops.to_nodes, ops.edge_softmax)}
        sides |= {x.args[2] for x in members if calls(x, ops.to_edges) and x.args[1] in members}
        reads_whole = any(x in members and x not in self.local[user] for user in members for x in user.all_input_nodes)
        if len(sides) > 1 or reads_whole or closure(members, "users") & closure(members, "all_input_nodes") - members:
            return None
        return _Group(group.graph, next(iter(sides), None), members)


def _outline(program: Program, group: _Group, rows: dict[Node, Rows], unique: set[Node]) -> None:
    side = group.side or "dst"
    members = sorted(group.members)
    on_nodes = {node for node in members if rows[node] != Rows(group.graph, Domain.EDGE)}
    # Cheap edge values are copied, and stay in the program for their other users. So does work on nodes, since a
    # subgraph leaves out those with no edge.
    results, staying = [], set()
    for node in reversed(members):
        if any(user in staying or user not in group.members for user in node.users):
            results.append(node) if calls(node, ops.to_nodes) or node in unique else staying.add(node)

    body = fx.Graph()
    subgraph = body.placeholder("subgraph")
    info(subgraph).value = dataclasses.replace(value(group.graph), bipartite=True)
    inputs: dict[tuple[Node, Whose], Node] = {}
    copies = {group.graph: subgraph}

    def operand(user: Node, x: Node) -> Node:
        if x in copies:
            return copies[x]
        role: Whose = "seed" if calls(x, ops.draw_seed) else "shared"
        if x in (streamed(user) or ()):
            is_reduction = calls(user, ops.to_nodes)
            role = (
                user.args[2] if calls(user, ops.to_edges) else side if user in on_nodes and not is_reduction else None
            )
        if (x, role) not in inputs:
            with body.inserting_after(next(reversed(inputs.values()), subgraph)):
                inputs[x, role] = body.placeholder(f"input{len(inputs)}")
            info(inputs[x, role]).value = value(x)
        return inputs[x, role]

    for node in members:
        copies[node] = body.node_copy(node, lambda x, node=node: operand(node, x))  # type: ignore[misc]
    body.output([copies[x] for x in results])

    additive = all(
        calls(x, ops.to_nodes) and x.args[3] == "sum" and group.members.isdisjoint(x.users) for x in on_nodes
    )
    target = SubgraphLoop(
        Program(body, program.fake_mode, program.recipes),
        [role for _, role in inputs],
        [side if x in on_nodes else None for x in results],
        side,
        whole_rows=not additive or any(calls(x, ops.edge_softmax) for x in members),
        width=max(math.prod(shape(x)[1:]) for x in members),
    )
    with program.replacing(members[-1]):
        call = program.graph.call_function(target, (group.graph, *(x for x, _ in inputs)))
        set_info(call, NodeInfo([value(x) for x in results], info(members[-1]).where))
        for position, node in enumerate(results):
            item = program.graph.call_function(operator.getitem, (call, position))
            set_info(item, NodeInfo(value(node), info(node).where))
            node.replace_all_uses_with(item)
    sort_nodes(program.graph)
    program.note_rewrite(
        "recompute", f"{len(members)} operators run on one subgraph at a time", call, RewriteKind.SUBGRAPHS
    )
