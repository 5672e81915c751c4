"""Turns PyG's and plain torch's indexing into graph operators.

    x[index[0]]                                  ->  to_edges(graph, x, "src")
    zeros(n, d).index_add(0, index[1], message)  ->  to_nodes(graph, message, "dst", "sum")

Two vectors of ids whose gathers and scatters feed each other are the ends of one set of edges, and become a graph.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import networkx as nx
import torch

from gnnopt.capture.problems import Problem
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.symbols import assume
from gnnopt.frontends.indexing.accesses import (
    Access,
    excluded_start_ties,
    fill_of,
    gathers,
    match,
    may_count_from_the_end,
    reduces,
)
from gnnopt.graph.structure import SIDES, Side
from gnnopt.ir import ids, ops
from gnnopt.ir.info import info
from gnnopt.ir.program import (
    Node,
    Program,
    SymbolicEdges,
    calls,
    extent,
    is_static,
    is_tensor,
    op_name,
    shape,
    sort_nodes,
    value,
)
from gnnopt.ir.recipe import recipe
from gnnopt.ir.recursion import closure

aten = torch.ops.aten

_SPREAD, _LEAST_CELLS, _WIDEST_CELL = 4, 2**12, 8


class _End(NamedTuple):
    ids: Node
    count: Any


def find_graphs(program: Program, recorder: Recorder) -> None:
    recipes = program.recipes.of(list(program.graph.nodes), {})
    # Ids that pick other ids are how a graph is derived, not work on it.
    nodes = [x for x in program.graph.nodes if is_tensor(x) and (value(x).is_floating_point() or not recipes[x])]
    accesses = {node: access for node in nodes if (access := match(node))}
    for node in [node for node, access in accesses.items() if _is_spread(access, recorder)]:
        info(node).is_spread = True
        del accesses[node]
    _share_counts(accesses.values(), recorder)
    groups: list[dict[_End, list[Access]]] = []
    for members in (part for found in _connected(nodes, accesses) for part in _in_turn(found, recipes)):
        groups.append(defaultdict(list))
        for access in members:
            groups[-1][_End(access.ids, extent(access.num_rows))].append(access)
        _merge_segments(groups[-1], recipes, recorder)
    # An end that names its own graph's edges, as a reverse bond does, does not make nodes of them. Nor does a table,
    # such as the bonds that a graph of angles looks up.
    sides = (end for ends in groups if len(ends) > 1 for end in _sides(ends, is_pooling=False))
    node_counts = {end.count for end in sides if end.count != shape(end.ids)[0]}
    node_counts |= {extent(n) for graph in program.graphs for n in value(graph).counts.values()}
    rewriter = _Rewriter(program, recorder, recipes)
    for ends in sorted(groups, key=lambda ends: len(ends) == 1):
        rewriter.rewrite_group(ends, is_pooling=shape(next(iter(ends)).ids)[0] in node_counts)
    for old, new in rewriter.replaced.items():
        old.replace_all_uses_with(new)
    sort_nodes(program.graph)
    program.prune()


def _is_spread(access: Access, recorder: Recorder) -> bool:
    """Whether it fills a few cells of a flattened table, such as a dense adjacency. A graph's work grows with all."""
    count, start = extent(access.num_rows), value(access.rows)
    if not access.messages or access.reduce != "sum" or not start.is_cpu or getattr(count, "is_Symbol", False):
        return False
    cells, edges, numbers = map(recorder.sizes.actual, (access.num_rows, value(access.ids).shape[0], start.numel()))
    return cells > max(_SPREAD * edges, _LEAST_CELLS) and numbers <= _WIDEST_CELL * cells


def _scatters(accesses: list[Access]) -> int:
    return sum(access.messages is not None for access in accesses)


def _sides(uses: dict[_End, list[Access]], *, is_pooling: bool) -> list[_End]:
    """The destination, and then each end that makes a graph with it."""
    dst = max(uses, key=lambda end: (_scatters(uses[end]), not is_static((end.count,)), len(uses[end])))
    others = [end for end in uses if end != dst]
    others.sort(key=lambda end: (end.count != dst.count, is_static((end.count,)), -len(uses[end])))
    # Rows that are only read, beside the graph's own two ends, are a table, such as a weight for each edge type.
    return [dst] + [
        x for i, x in enumerate(others) if _scatters(uses[x]) or not (i or (is_pooling and is_static((x.count,))))
    ]


def _connected(nodes: list[Node], accesses: dict[Node, Access]) -> Iterator[list[Access]]:
    """The accesses in sets between which values flow without leaving the edges."""
    having: dict[Any, list[Node]] = defaultdict(list)
    for node in (x for x in nodes if x.op == "call_function" and fill_of(x) is None):
        for length in set(shape(node)):
            having[length].append(node)
    by_length: dict[Any, dict[Node, Access]] = defaultdict(dict)
    for node, access in accesses.items():
        by_length[shape(access.ids)[0]][node] = access
    for length, own in by_length.items():
        on_edges, flow = set(having[length]), nx.Graph()
        flow.add_nodes_from(own)
        for node in sorted(on_edges | own.keys()):
            operands = [own[node].messages] if node in own else node.all_input_nodes
            flow.add_edges_from((x, node) for x in operands if x in on_edges and not (x in own and own[x].messages))
        for component in nx.connected_components(flow):
            if members := [own[node] for node in sorted(component) if node in own]:
                yield members


def _in_turn(members: list[Access], recipes: dict[Node, Any]) -> Iterable[list[Access]]:
    """Ids that are made from the result of an access cannot be an end of that access's graph."""
    own, parts = {access.node for access in members}, defaultdict(list)
    computed = {access.ids for access in members if not recipes[access.ids]}
    before = {x: frozenset(closure([x], "all_input_nodes") & own) for x in computed}
    for access in members:
        parts[before.get(access.ids, frozenset())].append(access)
    return parts.values()


def _share_counts(accesses: Iterable[Access], recorder: Recorder) -> None:
    """Tensors that the same ids index, and that are equally long now, are taken to have the same rows."""
    first: dict[tuple[Node, int], Any] = {}
    for access in (x for x in accesses if not is_static((extent(x.num_rows),))):
        count = first.setdefault((access.ids, recorder.sizes.actual(access.num_rows)), access.num_rows)
        if extent(count) != extent(access.num_rows):
            assume(count == access.num_rows)


def _merge_segments(uses: dict[_End, list[Access]], recipes: dict[Node, Any], recorder: Recorder) -> None:
    """Offsets often come beside the ids that they were made from. Where the two agree, they are one end."""
    for end in [x for x in uses if calls(x.ids, ids.members, aten.repeat_interleave.Tensor) and recipes[x.ids]]:
        for other in [x for x in uses if x != end and recipes[x.ids]]:
            question = recipe(ids.are_same, recipes[end.ids], recipes[other.ids])
            counts = [uses[x][0].num_rows for x in (end, other)]
            is_likely = recorder.sizes.actual(counts[0]) == recorder.sizes.actual(counts[1])
            if is_likely and recorder.evaluate(question) and recorder.expect(question, "whether offsets and ids agree"):
                assume(counts[0] == counts[1])
                uses[other] += uses.pop(end)
                break


def uncompiled(program: Program) -> list[Problem]:
    """Each reduction of gathered rows that is still plain indexing."""
    recipes, found = program.recipes.of(list(program.graph.nodes), {}), []
    gathered: set[Node | None] = set()
    for node in (x for x in program.graph.nodes if not info(x).is_spread):
        if reduces(node) in gathered and value(node).is_floating_point() and not recipes[node]:
            name = op_name(node) if not calls(node, ops.on_copy) else node.args[0].__name__.split(".")[0]
            reason = f"this {name} is not a sum, mean, max or min of whole rows"
            found.append(Problem(reason, info(node).where, "A product can be written as the sum of logarithms."))
        elif gathers(node) or calls(node, ops.to_edges, ops.lookup) or not gathered.isdisjoint(node.all_input_nodes):
            gathered |= set() if calls(node, ops.to_nodes) else {node}
    return found


class _Rewriter:
    def __init__(self, program: Program, recorder: Recorder, recipes: dict[Node, Any]) -> None:
        self.program, self.recorder, self.recipes = program, recorder, recipes
        self.replaced: dict[Node, Node] = {}
        self._graphs: dict[tuple[_End, _End], Node] = {}
        self._wrapped: dict[_End, Node] = {}

    def rewrite_group(self, uses: dict[_End, list[Access]], *, is_pooling: bool) -> None:
        for end in [end for end in uses if calls(end.ids, ops.ends)]:
            graph, side = end.ids.args[:2]
            if extent(value(graph).counts[side]) == end.count:
                self._rewrite(uses.pop(end), graph, side)
        if len(uses) == 1 and (found := self._graph_with(*next(iter(uses.items())))):
            self._rewrite(uses.popitem()[1], *found)
        if not uses:
            return
        dst, *paired = _sides(uses, is_pooling=is_pooling)
        others = [end for end in uses if end != dst]
        if not paired and not _scatters(uses[dst]):
            others, paired = list(uses), []
        else:
            for i, src in enumerate(paired or [dst]):
                ends = (dst, src) if (dst, src) in self._graphs else (src, dst)
                if ends not in self._graphs:
                    self._graphs[ends] = self._graph(src, dst, uses, is_pooling or not paired)
                for end, side in dict(zip(ends, SIDES, strict=True)).items():
                    if end != dst or i == 0:
                        self._rewrite(uses[end], self._graphs[ends], side)
        for end in [end for end in others if end not in paired]:
            for access in uses[end]:
                if is_static(shape(access.rows)[1:]):
                    index, count = self._ids(end, [access]), self.recorder.node(access.num_rows)
                    with self.program.replacing(access.node):
                        self.replaced[access.node] = self.program.emit(ops.lookup, index, access.rows, count)

    def _graph_with(self, end: _End, accesses: list[Access]) -> tuple[Node, Side] | None:
        """A graph that has this end, and that does not itself depend on these uses of it."""
        for ends, graph in self._graphs.items():
            if end in ends and closure([graph], "all_input_nodes").isdisjoint(access.node for access in accesses):
                return graph, "dst" if end == ends[1] else "src"
        return None

    def _ids(self, end: _End, accesses: list[Access]) -> Node:
        """The ids, counted from the start."""
        if not all(may_count_from_the_end(access.node) for access in accesses):
            return end.ids
        # On a device, asking would make the host wait.
        known = value(end.ids).is_cpu and self.recipes[end.ids]
        if known and self.recorder.expect(recipe(ids.has_no_negative, known), "whether no id is negative"):
            return end.ids
        if end not in self._wrapped:
            count = self.recorder.node(accesses[0].num_rows)
            with self.program.replacing(self.program.graph.output_node()):
                self._wrapped[end] = self.program.emit(ids.wrapped, end.ids, count)
        return self._wrapped[end]

    def _graph(self, src: _End, dst: _End, uses: dict[_End, list[Access]], is_pooling: bool) -> Node:
        counts = {side: uses[end][0].num_rows for side, end in (("src", src), ("dst", dst))}
        edges = SymbolicEdges(counts, value(dst.ids).shape[0], src.count != dst.count, is_pooling)
        args = [self._ids(end, uses[end]) for end in (src, dst)] + [self.recorder.node(n) for n in counts.values()]
        with self.program.replacing(self.program.graph.output_node()):
            return self.program.emit_graph(edges, *args)

    def _rewrite(self, accesses: list[Access], graph: Node, side: Side) -> None:
        for access in accesses:
            for size in value(access.rows).shape[1:]:
                int(size)  # Kernels are specialised on widths.
            with self.program.replacing(access.node):
                if access.messages is None:
                    result = self.program.emit(ops.to_edges, graph, access.rows, side)
                else:
                    result = self._reduction(access, access.rows, graph, side)
                self.replaced[access.node] = result

    def _reduction(self, access: Access, rows: Node, graph: Node, side: Side) -> Node:
        emit, start, reduce, result = self.program.emit, fill_of(access.rows), access.reduce, value(access.node)

        def degree() -> Node:
            counts = emit(ops.degree, graph, side, result.dtype, result.device)
            return emit(ops.reshape_rows, counts, (1,) * (result.dim() - 1))

        if reduce in ("amax", "amin") and start == 0:
            with self.recorder.for_real():
                reduce += "0" * (access.include_self or excluded_start_ties())
        is_added = access.include_self and reduce in ("sum", "mean")
        if reduce == "sum" and fill_of(access.messages) == 1:
            reduced = emit(aten.clone.default, emit(ops.expand_rows, degree(), shape(rows)[1:]))
        else:
            reduced = emit(ops.to_nodes, graph, access.messages, side, "sum" if is_added else reduce)
        if is_added:
            total = reduced if start == 0 else emit(aten.add.Tensor, rows, reduced)
            return total if reduce == "sum" else emit(aten.div.Tensor, total, emit(aten.add.Tensor, degree(), 1))
        if start is None:
            return emit(aten.where.self, emit(aten.gt.Scalar, degree(), 0), reduced, rows)
        if access.include_self:
            beaten = emit(aten.lt.Scalar if "max" in reduce else aten.gt.Scalar, reduced, start)
            reduced = emit(aten.masked_fill.Scalar, reduced, beaten, start)
        return (
            reduced if start == 0 else emit(aten.masked_fill.Scalar, reduced, emit(aten.eq.Scalar, degree(), 0), start)
        )
