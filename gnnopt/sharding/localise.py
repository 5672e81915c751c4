"""Turns the whole graph's program into one over this rank's rows.

Each operator must fall under a rule that shows how it is split. Any other that meets a split value is refused.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from gnnopt.frontends.indexing.accesses import match
from gnnopt.graph.structure import SIDES
from gnnopt.ir import gradients, ids, ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, SymbolicEdges, calls, extent, is_tensor, op_name, shape, value
from gnnopt.ir.recursion import closure
from gnnopt.sharding import collectives, graphs, indexing, runs
from gnnopt.sharding import part as parts
from gnnopt.sharding.axes import NEW, RESHAPES, call_of, follows, is_random, result_shape
from gnnopt.sharding.graphs import LocalGraph
from gnnopt.sharding.inputs import EITHER, ShardedCall
from gnnopt.sharding.placement import EDGES, NODES, Layout, Placed, Placement
from gnnopt.sharding.reductions import reduction

aten = torch.ops.aten

Split = tuple[int, str | int]
"""A result's axis, and "nodes", "edges" or a number for other rows."""
_TRUE_OF_ALL = (ids.has_no_negative, ids.are_same, aten.equal.default)


def localise(nodes: Sequence[Node], fake_mode: Any, call: ShardedCall) -> Placement:
    """The nodes are in order, and hold no output."""
    p = Placement(fake_mode, call)
    for old in nodes:
        name = op_name(old) if not calls(old, ops.on_copy) else old.args[0].__name__.split(".")[0]
        # A graph that capture has put together has no line of its own.
        where = next((info(x).where for x in (old, *old.users) if info(x).where), "")
        p.turn_to(name.strip("_"), where, info(old).branch)
        with p.program.replacing(p.output):
            p.note(old, _input(p, old, nodes) if old.op == "placeholder" else _call(p, old))
    return p


def finish(p: Placement, results: Sequence[Node]) -> list[Split | None]:
    """A result with a row for each node or edge is this rank's rows, even if it could be whole."""
    local, splits, names = [], [], dict[Layout, Any]({NODES: "nodes", EDGES: "edges"})
    for old in results:
        p.turn_to("the result", info(old).where, info(old).branch)
        _, axis, layout, _ = p.placed[old]
        if not layout and shape(old):
            axis, layout = 0, p.layouts.get(shape(old)[0], ())
        with p.program.replacing(p.output):
            whole = None if layout else p.emit_on_part(value(old), collectives.once, p.whole(old))
            local.append(whole or p.split(old, axis, layout))
        splits.append((axis, names.setdefault(layout, len(names))) if layout else None)
    p.output.args = (local,)
    p.program.prune()
    return splits


def _kind(old: Node, call: ShardedCall) -> Any:
    """Of an input: whether a shard's graph is this call's, and for a tensor what it holds."""
    x = info(old).source(call)
    if isinstance(part := getattr(x, "_part", x), parts.Part):
        return part is call.part
    return call.held(x) if isinstance(x, Tensor) else None


def _graph(p: Placement, like: Any) -> Any:
    """The shard's. Lengths cannot show what the inputs of a single rank hold, so there all is whole."""
    is_index, rows = isinstance(like, Tensor), EDGES if p.call.part.ranks.size > 1 else ()
    dtype, device = (like.dtype, like.device) if is_index else (torch.int32, torch.device("cpu"))
    count = value(p.count(rows)) if rows else like.shape[1] if is_index else like.num_edges
    index = p.emit_on_part(p.program.stand_in([2, count], dtype, device), parts.edge_index, dtype, device)
    if is_index:
        return Placed(index, 1, rows)
    src, dst = (Placed(p.emit(aten.select.int, index, 0, i), 0, rows) for i in (0, 1))
    if rows:
        return graphs.local_graph(p, like, src, dst, {})
    return Placed(p.program.emit_as(like, ops.make_graph, src.node, dst.node, *(p.size(like.counts[x]) for x in SIDES)))


def _input(p: Placement, old: Node, nodes: Sequence[Node]) -> Any:
    like = value(old)
    if not (is_tensor(old) or type(value(old)) is SymbolicEdges) or not (old.users or is_tensor(old)):
        return Placed(p.copied_input(old, like))
    if (held := p.expect(partial(_kind, old))) is False:
        p.refuse("the call is given shards of two graphs")
    if held is None:
        return Placed(p.copied_input(old, like))
    if held is True:
        return _graph(p, like)
    axis, unit = held
    unit = _as_used(p, shape(old)[axis], nodes) if unit == EITHER else unit
    result = p.resized(like, axis, p.count((unit,))).requires_grad_(like.requires_grad)
    return Placed(p.copied_input(old, result), axis, (unit,))


def _as_used(p: Placement, length: Any, nodes: Sequence[Node]) -> str:
    """Whether the model takes so many rows for the edges or the nodes of a graph that it made from the shard's."""
    inputs = [x for x in nodes if x.op == "placeholder" and (is_tensor(x) or type(value(x)) is SymbolicEdges)]
    known = [x for x in inputs if (held := _kind(x, p.call)) is True or (held and held.unit != EITHER)]
    made = closure(known, "users") | set(known)
    given = [edges for x in made if isinstance(edges := info(x).value, SymbolicEdges) and not edges.is_pooling]
    if any(length == extent(x.num_edges) for x in given):
        return "edges"
    return "nodes" if any(length == extent(count) for x in given for count in x.counts.values()) else EITHER


def _call(p: Placement, old: Node) -> Any:
    first = p.placed[old.args[0]] if old.args and isinstance(old.args[0], fx.Node) else None
    if isinstance(first, LocalGraph):
        return graphs.on_graph(p, old, first)
    if calls(old, operator.getitem) and first is not None:
        if not isinstance(first, list):
            return first._replace(node=p.emit(operator.getitem, first.node, old.args[1]))
        if old.args[1] >= len(first):
            p.refuse("this needs the place of a row among all ranks'")
        return first[old.args[1]]
    if calls(old, ops.make_graph) and (graph := graphs.make_graph(p, old)):
        return graph
    if calls(old, gradients.gradient):
        return reduction(p, old)
    if split := [x for x in old.all_input_nodes if p.is_split(x)]:
        return _on_split(p, old, split) or p.refuse(f"{p.subject} needs all ranks' rows at once")
    return _on_whole(p, old)


def _draws_ids(old: Node) -> bool:
    """Such as a negative for each edge. They may name any node, so all ranks must hold them."""
    return call_of(old)[0] in (aten.randint, aten.randint_like)


def _on_whole(p: Placement, old: Node) -> Placed:
    for axis, size in enumerate(result_shape(old) if is_random(old) and not _draws_ids(old) else ()):
        if (layout := p.layouts.get(size)) and (axes := follows(old, axis)) is not None:
            return p.along(old, axis, layout, axes)
    node = p.copied(old, value(old), old.target, *p.whole((old.args, old.kwargs)))
    # An edge dropout's seed may differ between the ranks, as may what is drawn for their own rows.
    if not is_random(old) or calls(old, ops.draw_seed):
        return Placed(node)
    if not is_tensor(old):
        p.refuse(f"{p.subject} would draw other random numbers on each rank")
    return Placed(p.emit_on_part(value(old), collectives.firsts, node))


def _on_split(p: Placement, old: Node, split: list[Node]) -> Any:
    (packet, given), first = call_of(old), p.placed[split[0]]
    if _draws_ids(old):
        sizes, like = list(map(p.size, value(old).shape)), {"dtype": value(old).dtype, "device": value(old).device}
        drawn = p.emit(aten.randint.low, *p.whole((given.get("low", 0), given["high"])), sizes, **like)
        return Placed(p.emit_on_part(value(old), collectives.firsts, drawn))
    if packet in NEW:
        return Placed(
            p.copied(old, value(old), old.target, *fx.map_arg((old.args, old.kwargs), lambda x: p.placed[x].node))
        )
    if calls(old, aten.copy_.default):
        _, axis, layout, _ = p.placed[old.args[0]]
        return layout and p.along(old, axis, layout, dict.fromkeys(old.args, axis))
    if calls(old, aten.nonzero.default):
        return indexing.nonzero(p, old.args[0])
    if calls(old, ops.length_of):
        length = p.program.emit_as(None, old.target, first.node, *old.args[1:])
        return Placed(p.emit_on_part(None, parts.summed, length) if old.args[2] == first.axis else length)
    if calls(old, *_TRUE_OF_ALL):
        operands = [p.placed[x].node if calls(old, ids.has_no_negative) else p.split(x, *first[1:3]) for x in old.args]
        return Placed(p.emit_on_part(None, parts.everywhere, p.program.emit_as(None, old.target, *operands)))
    if packet is aten.bincount:
        return reduction(p, old)
    if value(old) is None:
        return None
    if calls(old, ops.lookup):
        return len(shape(old.args[0])) == 1 and indexing.gather(p, old, old.args[0], old.args[1], 0)
    if calls(old, ops.to_edges, ops.to_nodes, ops.edge_softmax, ops.touched):
        return graphs.on_whole_graph(p, old)
    if access := match(old, any_type=True):
        is_gather = access.messages is None
        return (
            indexing.gather(p, old, access.ids, access.rows, access.axis) if is_gather else indexing.scatter(p, access)
        )
    if packet is aten.index_put and not given["accumulate"] and len(given["indices"]) == 1:
        return indexing.put(p, old, given["self"], given["indices"][0], given["values"])
    if packet is aten.index_copy and not given["dim"] % len(shape(old)):
        return indexing.put(p, old, given["self"], given["index"], given["source"])
    if packet in (aten.slice, aten.select) and first.axis == given["dim"] % len(shape(split[0])):
        return indexing.by_position(p, old, given)
    if packet is aten.slice_scatter and first.axis == given["dim"] % len(shape(old)):
        is_all = p.are_equal(*(shape(x)[first.axis] for x in old.args[:2]))
        written = is_all and p.cast(p.split(given["src"], *first[1:3]), value(old).dtype)
        return written and Placed(p.emit(aten.clone.default, written), *first[1:3])
    if packet is aten.index and all(x is not None and len(shape(x)) == 1 for x in given["indices"]):
        return indexing.elements(p, old, given["self"], given["indices"])
    if packet is aten.embedding and given["weight"] in split:
        is_plain = len(shape(old)) == 2 and given["padding_idx"] < 0 and not given["scale_grad_by_freq"]
        return is_plain and indexing.gather(p, old, given["indices"], given["weight"], 0)
    if packet is aten.cat and first.axis == given["dim"] % len(shape(old)):
        return runs.concatenation(p, old, given["tensors"], first.axis)
    for axis in range(len(result_shape(old))):
        axes = follows(old, axis, p.are_equal)
        if axes is not None and all(axes.get(x) == p.placed[x].axis for x in split):
            return p.along(old, axis, first.layout, axes)
    return runs.regrouped(p, old, split[0]) if packet in RESHAPES else reduction(p, old)
