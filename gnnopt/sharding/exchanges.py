"""Chooses what crosses between ranks, and starts it early.

    p = linear(h, W);  y = f(extend(p), extend((p * a).sum(-1)))

    h, transfer = send(h);  p = linear(h, W)                 the rank's own rows, while the halo's travel
    p = join(p, linear(receive(transfer), W));  y = f(p, (p * a).sum(-1))

Row-wise work can be done on either side of an exchange. So the values that cross are a minimum cut, by their bytes,
between what only its owner can compute and what edges read. What the graph alone decides crosses once, and is free.
"""

import math
import operator

import networkx as nx
import torch

from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, has_effect, is_static, shape, sort_nodes, value
from gnnopt.ir.recursion import closure, shallow
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rowwise import row_operands
from gnnopt.passes.fold import may_edit
from gnnopt.sharding import collectives, transfers
from gnnopt.sharding.halo_padding import pad_to_halo
from gnnopt.sharding.placement import WITH_HALO, Placement

aten = torch.ops.aten

_HALO = ("halo",)


def place_exchanges(p: Placement) -> None:
    program = p.program
    derived = {x for x, recipe in program.recipes.of(list(program.graph.nodes), {}).items() if recipe}
    if wanted := [x for x in program.graph.nodes if calls(x, collectives.extend) and x not in derived]:
        _Rewriter(p, wanted, derived).run()
    program.prune()
    # As effects they keep their order, which must be the same on all ranks.
    for node, recipe in program.recipes.of(list(program.graph.nodes), {}).items():
        if not recipe and (hasattr(node.target, "bytes_moved") or calls(node, transfers.receive)):
            info(node).effect = True


def wait_late(program: Program) -> None:
    """In an optimised program: work that does not need the halo goes before the wait for it."""
    for sent in [x for x in program.graph.nodes if calls(x, transfers.send)]:
        uses = [(x, user) for x in sent.users if x.args[1] == 0 for user in x.users]
        sent.update_arg(
            2, all(calls(user, aten.linear.default, aten.matmul.default) and user.args[0] is x for x, user in uses)
        )
    for node in reversed(list(program.graph.nodes)):
        if info(node).needs_halo:
            after = node.next
            while after not in node.users and after.op != "output" and not (has_effect(node) and has_effect(after)):
                after = after.next
            if after is not node.next:
                after.prepend(node)


def _rowwise(node: Node) -> list[Node] | None:
    if (position := info(node).same_in_halo) is not None:
        return [node.args[position]]
    if calls(node, aten.addmm.default) and is_static(shape(node.args[2])):
        return [x for x in node.args[:2] if shape(x)[:1] == shape(node)[:1] and len(shape(x)) == 2]
    return row_operands(node)


class _Rewriter:
    def __init__(self, p: Placement, wanted: list[Node], derived: set[Node]) -> None:
        self.p, self.wanted, self.derived = p, wanted, derived
        roots = {x.args[1] for x in wanted}
        self.values = sorted((roots | closure(roots, self._operands)) - derived)
        self.operands = {x: _rowwise(x) for x in self.values}
        self.crossing = self._narrowest(roots)
        self.transfers: dict[Node, Node] = {}
        self.halos: dict[Node, Node] = {}
        self.joined: dict[Node, Node] = {}
        self.after_join: set[Node] = set()
        """Cheap work that only edges read, and that their kernel can then do."""
        for x in reversed(self.values):
            is_cheap = (
                self.operands[x]
                and x not in self.crossing
                and not has_role(x, Role.PRODUCT)
                and info(x).same_in_halo is None
            )
            if is_cheap and all(user in self.after_join or user in wanted for user in x.users):
                self.after_join.add(x)

    def _operands(self, node: Node) -> list[Node]:
        return [] if node in self.derived else _rowwise(node) or []

    def _narrowest(self, roots: set[Node]) -> set[Node]:
        """Among equals, one that is in memory anyway, and that a product reads, which then hides the wait."""
        flow, count = nx.DiGraph(), len(self.values)
        flow.add_nodes_from(["owner", "edges"])
        for place, x in enumerate(self.values):
            is_stored = has_role(x, Role.PRODUCT) or x.op == "placeholder"
            liking = 0 if any(has_role(user, Role.PRODUCT) for user in x.users) else 1 if is_stored else 2
            size = math.prod(map(int, value(x).shape[1:])) * value(x).element_size()
            flow.add_edge((x, "in"), (x, "out"), capacity=((size * 3 * count + liking) * count**2 + place))
            sources = [(y, "out") for y in self.operands[x] or () if y not in self.derived]
            flow.add_edges_from((source, (x, "in")) for source in (sources if self.operands[x] else ["owner"]))
            flow.add_edges_from([((x, "out"), "edges")] * (x in roots))
        before, _ = nx.minimum_cut(flow, "owner", "edges")[1]
        cut = {x for x in self.values if (x, "in") in before and (x, "out") not in before}
        return cut & (roots | closure(roots, lambda x: [] if x in cut else self._operands(x)))

    def run(self) -> None:
        program = self.p.program
        for node in self.wanted:
            with program.replacing(node):
                node.replace_all_uses_with(self._joined(node.args[1]))
        for node in self.wanted:
            program.graph.erase_node(node)
        pad_to_halo(self.p, self.joined, self.derived, self._joined)
        for transfer in self.transfers.values():
            self._send_early(transfer)
        sort_nodes(program.graph)

    def _like(self, x: Node, rows: tuple[str, ...]) -> object:
        return self.p.resized(value(x), 0, self.p.count(rows))

    @shallow
    def _halo(self, x: Node) -> Node:
        if x in self.halos:
            return self.halos[x]
        if x in self.derived:
            return self.p.emit_on_part(self._like(x, _HALO), collectives.halo, x)
        if x in self.crossing:
            sent = self.p.emit_on_part([value(x), None], transfers.send, x, False)
            self.transfers[x] = transfer = self.p.program.emit_as(None, operator.getitem, sent, 1)
            made = self.p.program.emit_as(self._like(x, _HALO), transfers.receive, transfer)
            self.p.program.note_rewrite("shard", f"rows of shape {list(shape(x)[1:])} cross between ranks", made)
        elif info(x).same_in_halo is not None:
            made = self._halo(*self._operands(x))
        else:
            made = self.p.on_rows(x, _HALO, {y: self._halo(y) for y in self.operands[x] or ()})
        info(made).needs_halo = True
        return self.halos.setdefault(x, made)

    @shallow
    def _joined(self, x: Node) -> Node:
        if x not in self.joined:
            if x in self.after_join:
                self.joined[x] = self.p.on_rows(x, WITH_HALO, {y: self._joined(y) for y in self.operands[x] or ()})
            else:
                self.joined[x] = self.p.program.emit_as(self._like(x, WITH_HALO), collectives.join, x, self._halo(x))
                info(self.joined[x]).needs_halo = x not in self.derived
        return self.joined[x]

    def _send_early(self, transfer: Node) -> None:
        """All uses of `x` pass through the send, so that backward adds what returns to a gradient that is complete."""
        sent = transfer.args[0]
        after = (x := sent.args[1]).next
        while after.op == "placeholder":
            after = after.next
        if after is not sent:
            after.prepend(sent)
        sent.append(transfer)
        with self.p.program.replacing(transfer):
            own = self.p.program.emit_as(value(x), operator.getitem, sent, 0)
        x.replace_all_uses_with(own, lambda user: user is not sent and not may_edit(user))
