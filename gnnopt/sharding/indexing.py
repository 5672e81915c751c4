"""Gathers, scatters and selections that no graph took, on one rank's rows."""

from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.symbols import example_of
from gnnopt.frontends.indexing.accesses import Access, may_count_from_the_end
from gnnopt.ir import ids as id_ops
from gnnopt.ir import ops
from gnnopt.ir.program import Node, calls, shape, value
from gnnopt.sharding.graphs import FAR, added_up, end_of, extended, pick, rows_at
from gnnopt.sharding.placement import Placed, Placement

aten = torch.ops.aten


def _ids(p: Placement, old: Node, ids: Node, size: Any) -> Placed:
    placed = p.placed[ids]
    if placed.into or not may_count_from_the_end(old):
        return placed
    return placed._replace(node=p.program.emit_as(value(placed.node), id_ops.wrapped, placed.node, p.size(size)))


def by_position(p: Placement, old: Node, given: dict[str, Any]) -> Placed:
    """`x[i]` or `x[a:b]` along the split axis. Unless that is all of `x`, every rank gets those rows whole."""
    x, axis = given["self"], p.placed[given["self"]].axis
    length, device = value(x).shape[axis], value(x).device
    if "index" in given:
        bounds, count = p.whole((given["index"], None, None)), 1
    else:
        bounds, count = p.whole((given["start"], given["end"], given["step"])), value(old).shape[axis]
        if p.are_equal(count, length):
            return p.placed[x]._replace(node=p.emit(aten.alias.default, p.placed[x].node))
    ids = p.program.emit_as(
        p.program.stand_in([count], torch.int64, device), _positions, p.size(length), *bounds, device
    )
    picked = pick(p, p.resized(value(x), axis, count), ids, x, axis)
    return Placed(p.emit(aten.select.int, picked.node, axis, 0)) if "index" in given else picked


def _positions(length: int, start: int | None, end: int | None, step: int | None, device: torch.device) -> Tensor:
    """Of a slice or, with no step, of an index."""
    if step is None:
        return torch.tensor([range(length)[start or 0]], device=device)
    kept = range(length)[start:end:step]
    return torch.arange(len(kept), device=device) * step + kept.start


def gather(p: Placement, old: Node, index: Node, rows: Node, axis: int) -> Placed:
    size, table = value(rows).shape[axis], p.placed[rows]
    ids = _ids(p, old, index, size)

    def select(x: Node, places: Node, count: Any) -> Node:
        if calls(old, ops.lookup):
            return p.emit(ops.lookup, places, x, count)
        return p.emit(aten.index_select.default, x, axis, places)

    if not table.layout or table.axis != axis:
        if table.layout and ids.layout:
            p.refuse("this pairs the rows of every rank with those of every other")
        places = p.numbers(index) if ids.into else ids.node
        return (table if table.layout else ids._replace(axis=axis, into=()))._replace(
            node=select(table.node, places, p.size(size))
        )
    if not ids.layout:
        return pick(p, value(old), ids.node, rows, axis)
    if (end := end_of(p, ids, size)).layout != table.layout or (axis and end.has_halo):
        p.refuse(FAR)
    x = extended(p, end, p.numbers(rows) if end.has_halo else table.node)
    return Placed(select(x, end.ids, end.count), axis, ids.layout, () if end.has_halo else table.into)


def elements(p: Placement, old: Node, rows: Node, indices: list[Node]) -> Placed | None:
    """`x[i, j]`, such as each node's score for its label."""
    layout, table = next((p.placed[x].layout for x in indices if p.is_split(x)), ()), p.placed[rows]
    if not layout or table.axis or not all(p.are_equal(shape(x)[0], shape(old)[0]) for x in indices):
        return None
    (first, *others), x = (p.split(index, 0, layout) for index in indices), p.numbers(rows)
    if table.layout:
        size = value(rows).shape[0]
        wrapped = p.program.emit_as(value(first), id_ops.wrapped, first, p.size(size))
        if (end := end_of(p, Placed(wrapped, 0, layout), size)).layout != table.layout:
            p.refuse(FAR)
        first, x = end.ids, extended(p, end, x)
    result = p.resized(value(old), 0, p.count(layout))
    return Placed(p.copied(old, result, aten.index.Tensor, (x, [first, *others]), {}), 0, layout)


def scatter(p: Placement, access: Access) -> Placed:
    """One that no graph took: it adds up integers, or answers a question of the model's."""
    old, messages = access.node, access.messages
    if access.axis or access.reduce != "sum" or not access.include_self:
        p.refuse("only a sum of whole rows can be scattered between ranks here")
    layout = next((p.placed[x].layout for x in (access.ids, messages) if p.is_split(x)), ())
    if not layout:
        p.refuse("this adds to rows of every rank by ids that all ranks hold")
    ids = _ids(p, old, access.ids, access.num_rows)
    end = end_of(p, ids if ids.layout else Placed(p.split(access.ids, 0, layout), 0, layout), access.num_rows)
    like = value(old)
    start = p.emit(
        aten.full.default, [end.count, *map(p.size, like.shape[1:])], 0, dtype=like.dtype, device=like.device
    )
    added = added_up(p, end, p.emit(aten.index_add.default, start, 0, end.ids, p.split(messages, 0, layout)))
    before = p.split(access.rows, 0, end.layout) if end.layout else rows_at(p, end, access.rows)
    return Placed(p.emit(aten.add.Tensor, before, added), 0, end.layout)


def put(p: Placement, old: Node, rows: Node, index: Node, values: Node) -> Placed:
    """`x[mask] = y` or `x[ids] = y`, where each rank writes its own rows."""
    is_mask, ids = value(index).dtype == torch.bool, p.placed[index]
    if is_mask:
        layout, chosen = ids.layout or p.placed[rows].layout, (index,)
        places = p.split(index, 0, layout) if layout else p.refuse("this writes rows of other ranks")
    else:
        is_own = len(shape(index)) == 1 and ids.layout
        end = end_of(p, _ids(p, old, index, size := value(rows).shape[0]), size) if is_own else None
        if end is None or end.is_shared:
            p.refuse("this writes rows of other ranks")
        layout, chosen, places = end.layout, ids.layout, end.ids
    rank = len(shape(rows)) - len(shape(index)) + 1
    is_shared = not p.is_split(values) and (len(shape(values)) < rank or shape(values)[0] == 1)
    if not is_shared and not p.is_split(values) and is_mask:
        p.refuse("this writes rows by their place among all ranks'")
    written = p.whole(values) if is_shared else p.split(values, 0, chosen)
    before = p.split(rows, 0, layout)
    return Placed(p.program.emit_as(value(before), aten.index_put.default, before, [places], written), 0, layout)


def nonzero(p: Placement, mask: Node) -> Placed:
    if len(shape(mask)) != 1:
        p.refuse("this selects elements of all ranks' rows; only a mask of whole rows can be split")
    among, size = p.placed[mask].layout, p.program.new_size(example_of(value(p.count(p.placed[mask].layout))))
    result = p.program.stand_in([size, 1], torch.int64, value(mask).device)
    node = p.program.emit_as(result, aten.nonzero.default, p.numbers(mask))
    p.counts.setdefault((mask,), p.program.emit_as(size, ops.length_of, node, 0, 0))
    return Placed(node, 0, (mask,), among)
