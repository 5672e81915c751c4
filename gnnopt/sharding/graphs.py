"""Graph operators on one rank's rows.

    to_edges(g, x, "src")        ->  to_edges(p, extend(x), "src")            ids that reach the halo
    to_nodes(g, e, "src", "sum") ->  collect(to_nodes(p, e, "src", "sum"))
    to_nodes(b, x, "dst", "sum") ->  total(to_nodes(q, x, "dst", "sum"))      ids into a whole table, such as a batch

Ids stay the whole graph's until they index something, so self loops, masks and reversals need no rule.
A length alone decides nothing, since it may be that of the nodes or the edges by chance.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gnnopt.graph.structure import SIDES, Side
from gnnopt.ir import ids as id_ops
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, SymbolicEdges, calls, extent, is_static, value
from gnnopt.ir.recursion import closure
from gnnopt.sharding import collectives, totals
from gnnopt.sharding import part as parts
from gnnopt.sharding.placement import EDGES, NODES, Layout, Placed, Placement

aten = torch.ops.aten

FAR = "these ids name rows that are neither a rank's own nor the sources of its edges"


class End(NamedTuple):
    """Ids as this rank numbers them, and the rows that they name."""

    ids: Node
    count: Any
    layout: Layout = ()
    """Empty for a whole table."""
    has_halo: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether several ranks have edges at one row."""
        return self.has_halo or not self.layout


class LocalGraph(NamedTuple):
    node: Node
    edges: Layout
    ends: dict[str, End]
    given: dict[str, Placed]
    """The ids before they were renumbered."""
    whole: dict[str, Node]
    """All edges' ids, at each end where every rank has them."""


def _likely_rows(p: Placement, ids: Placed, size: Any) -> Sequence[Layout]:
    """Those of the split values that have this size, or else nodes for ids that were made from the graph's."""
    if known := [x for x in (NODES, EDGES) if (extent(size), x) in p.met]:
        return known
    is_of_graph = ids.layout not in (NODES, EDGES) or any(
        calls(x, parts.edge_index, parts.own_ids) for x in closure([ids.node], "all_input_nodes")
    )
    return [NODES, EDGES] if is_of_graph else []


def end_of(p: Placement, ids: Placed, size: Any) -> End:
    if ids.into:
        return End(ids.node, p.count(ids.into), ids.into)
    for layout in (x for x in _likely_rows(p, ids, size) if p.is_as_many(size, x)):
        places = places_of(p, ids.node, layout)
        if (reach := p.ask(parts.reach, places, layout[0])) in ("own", "halo"):
            return End(places, p.count((*layout, *["halo"] * (reach == "halo"))), layout, reach == "halo")
    return End(ids.node, p.size(size))


def places_of(p: Placement, ids: Node, layout: Layout) -> Node:
    result = p.program.stand_in(value(ids).shape, torch.int64, value(ids).device)
    return p.emit_on_part(result, parts.renumbered, ids, layout[0])


def rows_at(p: Placement, end: End, old: Node) -> Node:
    """The rows of a value that an end's ids name."""
    if not end.layout:
        return p.refuse(FAR) if p.is_split(old) else p.whole(old)
    return extended(p, end, p.split(old, 0, end.layout))


def extended(p: Placement, end: End, x: Node) -> Node:
    return p.emit_on_part(p.resized(value(x), 0, end.count), collectives.extend, x) if end.has_halo else x


def added_up(p: Placement, end: End, x: Node) -> Node:
    """All ranks' sums at an end, from this one's."""
    if end.has_halo:
        return p.emit_on_part(p.resized(value(x), 0, p.count(end.layout)), collectives.collect, x)
    return x if end.layout else p.emit_on_part(value(x), collectives.total, x)


def local_graph(p: Placement, edges: SymbolicEdges, src: Placed, dst: Placed, whole: dict[str, Node]) -> LocalGraph:
    given = {"src": src, "dst": dst}
    ends = {side: end_of(p, ids, edges.counts[side]) for side, ids in given.items()}
    counts = {side: end.count if isinstance(end.count, int) else value(end.count) for side, end in ends.items()}
    is_bipartite = edges.bipartite or ends["src"][2:] != ends["dst"][2:]
    local = dataclasses.replace(edges, counts=counts, num_edges=value(p.count(src.layout)), bipartite=is_bipartite)
    node = p.program.emit_as(local, ops.make_graph, *(x.ids for x in ends.values()), *(x.count for x in ends.values()))
    for layout, side in [(ends[side].layout, side) for side in SIDES[::-1] if not ends[side].is_shared]:
        p.fillers.setdefault(layout, (node, side))
    p.fillers.setdefault(src.layout, (node, None))
    for size, layout in ((edges.num_edges, src.layout), *((edges.counts[x], end.layout) for x, end in ends.items())):
        if layout and not is_static((extent(size),)):
            p.layouts.setdefault(extent(size), layout)
    return LocalGraph(node, src.layout, ends, given, whole)


def make_graph(p: Placement, old: Node) -> LocalGraph | None:
    """None for one that every rank holds whole."""
    vectors = dict(zip(SIDES, old.args, strict=False))
    layout = next((p.placed[x].layout for x in vectors.values() if p.is_split(x)), None)
    if not (layout := layout or p.layouts.get(extent(value(old).num_edges))):
        return None
    src, dst = (
        p.placed[x] if p.placed[x].layout == layout else Placed(p.split(x, 0, layout), 0, layout)
        for x in vectors.values()
    )
    return local_graph(p, value(old), src, dst, {side: p.whole(x) for side, x in vectors.items() if not p.is_split(x)})


def on_whole_graph(p: Placement, old: Node) -> Placed:
    """An operator on a split value and a graph that every rank holds whole, such as one of pairs to score."""
    (graph, x, side, *_), device = old.args, value(old).device
    node, layout = p.whole(graph), p.placed[x].layout
    if calls(old, ops.touched):
        return _touched(p, x, [Placed(p.emit(ops.degree, node, one, torch.int64, device)) for one in side])
    ids: dict[str, Node] = {side: p.emit(ops.ends, node, side, torch.int64, device) for side in SIDES}
    if calls(old, ops.to_edges):
        return pick(p, value(old), ids[side], x, 0)
    src, dst = (Placed(p.own_part(ids[side], 0, layout), 0, layout) for side in SIDES)
    return on_graph(p, old, local_graph(p, value(graph), src, dst, ids))


def pick(p: Placement, result: Any, ids: Node, rows: Node, axis: int) -> Placed:
    """Rows of a split value, by ids that all ranks hold."""
    if p.placed[rows][1:3] not in ((axis, NODES), (axis, EDGES)):
        p.refuse("this picks rows by their place among all ranks', which only nodes and edges have")
    checked = p.program.emit_as(value(ids), id_ops.within, ids, p.size(value(rows).shape[axis]), "the index")
    places = places_of(p, checked, p.placed[rows].layout)
    return Placed(p.emit_on_part(result, totals.picked, p.numbers(rows), places, axis))


def _degree(p: Placement, graph: LocalGraph, side: Side, dtype: torch.dtype, device: torch.device) -> Node:
    if not (end := graph.ends[side]).is_shared:
        return p.emit(ops.degree, graph.node, side, dtype, device)
    return p.cast(added_up(p, end, p.emit(ops.degree, graph.node, side, torch.int64, device)), dtype)


def _to_nodes(p: Placement, graph: LocalGraph, e: Node, side: Side, reduce: str) -> Node:
    end, like = graph.ends[side], value(e)
    if not end.is_shared:
        return p.emit(ops.to_nodes, graph.node, e, side, reduce)
    if reduce not in ("sum", "mean"):
        order = None if reduce.startswith("a") else p.own_ids(graph.edges, like.device)
        result = p.resized(like, 0, p.count(end.layout) if end.layout else end.count)
        return p.emit_on_part(result, totals.extreme, graph.node, e, side, reduce, end.has_halo, order)
    total = added_up(p, end, p.emit(ops.to_nodes, graph.node, e, side, "sum"))
    if reduce == "sum":
        return total
    degree = p.emit(aten.clamp.default, _degree(p, graph, side, like.dtype, like.device), 1)
    return p.emit(aten.div.Tensor, total, p.emit(ops.reshape_rows, degree, (1,) * (like.dim() - 1)))


def _softmax(p: Placement, graph: LocalGraph, e: Node, side: Side) -> Node:
    if not (end := graph.ends[side]).is_shared:
        return p.emit(ops.edge_softmax, graph.node, e, side)

    def spread(x: Node, reduce: str) -> Node:
        return p.emit(ops.to_edges, graph.node, extended(p, end, _to_nodes(p, graph, x, side, reduce)), side)

    weights = p.emit(aten.exp.default, p.emit(aten.sub.Tensor, e, spread(p.emit(aten.detach.default, e), "amax")))
    return p.emit(aten.div.Tensor, weights, spread(weights, "sum"))


def _touched(p: Placement, old: Node, degrees: list[Placed]) -> Placed:
    """A row counts as read if an edge on any rank reads it."""
    layout, *others = {x.layout for x in (p.placed[old], *degrees)} - {()} or {()}
    if others:
        p.refuse(FAR)
    x = p.split(old, 0, layout) if layout else p.whole(old)
    degree = p.all_of([y.node if y.layout == layout else p.own_part(y.node, 0, layout) for y in degrees])
    some, lacks_any, in_halo = p.ask(totals.untouched, degree, layout == NODES) or (True, bool(layout), True)
    if some and lacks_any:
        x = p.emit_on_part(value(x), totals.touched, x, degree)
    elif some:
        x = p.emit(aten.index_select.default, x, 0, p.program.emit_as(value(degree), totals.stand_ins, degree))
    if some and not in_halo:
        info(x).same_in_halo = int(lacks_any)
    return Placed(x, 0, layout)


def on_graph(p: Placement, old: Node, graph: LocalGraph) -> Placed:
    """An operator whose first operand is a graph with split edges."""
    args, result = old.args[1:], value(old)
    if calls(old, ops.to_edges):
        if args[1] in graph.whole and p.placed[args[0]].layout not in ((), graph.ends[args[1]].layout):
            return pick(p, result, graph.whole[args[1]], args[0], 0)
        x = rows_at(p, graph.ends[args[1]], args[0])
        return Placed(p.emit(ops.to_edges, graph.node, x, args[1]), 0, graph.edges)
    if calls(old, ops.to_nodes):
        return Placed(_to_nodes(p, graph, p.split(args[0], 0, graph.edges), *args[1:]), 0, graph.ends[args[1]].layout)
    if calls(old, ops.edge_softmax):
        return Placed(_softmax(p, graph, p.split(args[0], 0, graph.edges), args[1]), 0, graph.edges)
    if calls(old, ops.degree):
        return Placed(_degree(p, graph, *args), 0, graph.ends[args[0]].layout)
    if calls(old, ops.ends):
        return (ids := graph.given[args[0]])._replace(node=p.cast(ids.node, result.dtype))
    if calls(old, ops.touched):
        degrees = {side: _degree(p, graph, side, torch.int64, result.device) for side in args[1]}
        return _touched(p, args[0], [Placed(x, 0, graph.ends[side].layout) for side, x in degrees.items()])
    if calls(old, ops.filled):
        sizes = [p.size(size) for size in result.shape]
        return Placed(p.emit(aten.full.default, sizes, args[2], dtype=result.dtype, device=result.device))
    if calls(old, ops.per_degree) and not graph.ends[args[0]].is_shared:
        return Placed(p.emit(ops.per_degree, graph.node, *args), 0, graph.ends[args[0]].layout)
    return p.refuse("this reducer needs all of a node's edges, which several ranks hold")
