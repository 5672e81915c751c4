"""Operators for work on only the rows that are used. None has a shape rule: the pass that emits one gives it."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.ends import End, Reading
from gnnopt.graph.structure import Side, Structure, checked_later, opposite
from gnnopt.ir.ids import within
from gnnopt.ir.ops import Unsuited


class Hops(NamedTuple):
    """The nodes that some wanted ones depend on, the nearest first."""

    graph: Structure
    side: Side
    order: Tensor
    counts: list[int]
    """Of the nodes within each number of hops."""
    edges: list[Tensor]
    """The edges of those nodes, in the graph's order."""
    places: Tensor
    """Of each of the graph's nodes in `order`, if it is there."""


def hops(graph: Structure, side: Side, wanted: list[Tensor], depth: int) -> Hops:
    device, count = wanted[0].device, graph.counts[side]
    ends = [graph.end(end, device) for end in (side, opposite(side))]
    found = torch.cat([ids.long() for ids in wanted])
    parts, edges = (_on_host if device.type == "cpu" else _on_device)(ends, found, depth)
    order = torch.cat(parts)
    places = order.new_zeros(count).index_copy_(0, order, torch.arange(len(order), device=device))
    return Hops(graph, side, order, [sum(map(len, parts[: i + 1])) for i in range(depth + 1)], edges, places)


def _on_host(ends: list[End], found: Tensor, depth: int) -> tuple[list[Tensor], list[Tensor]]:
    """The nodes that each hop adds, and the edges of all that have been reached by then."""
    own, other = (end.ids for end in ends)
    reached, found = found.new_zeros(ends[0].count, dtype=torch.bool), within(found, ends[0].count)
    parts, edges = [], []
    for _ in range(depth + 1):
        before, reached = reached, reached.index_fill(0, found, True)
        parts.append((reached ^ before).nonzero().view(-1))
        edges.append(reached.index_select(0, own).nonzero().view(-1))
        found = other.index_select(0, edges[-1]).long()
    return parts, edges


def _on_device(ends: list[End], wanted: Tensor, depth: int) -> tuple[list[Tensor], list[Tensor]]:
    """The same with one wait, which also checks the ids. Until then a spare row takes the bad ones."""
    count = ends[0].count
    own, other, found = (x.long().clamp(-1, count) % (count + 1) for x in (*(end.unchecked for end in ends), wanted))
    reached, masks = found.new_zeros(count + 1, dtype=torch.bool), []
    is_bad = (found == count).sum(dtype=torch.int32)
    for _ in range(depth + 1):
        before, reached = reached, reached.index_fill(0, found, True)
        masks += [(reached ^ before)[:count], reached.index_select(0, own)]
        found = other.where(masks[-1], count)
    has_bad, *sizes = Reading(is_bad, *(mask.sum(dtype=torch.int32) for mask in masks)).get()
    if has_bad:
        within(wanted, count)
    kept = [mask.nonzero_static(size=size).view(-1) for mask, size in zip(masks, sizes, strict=True)]
    return kept[::2], kept[1::2]


def block(reach: Hops, hop: int, is_renumbered: bool) -> Structure:
    """The edges of the nodes within `hop`, from those within one more, or else from all the graph's nodes."""
    graph, side, edges = reach.graph, reach.side, reach.edges[hop]
    if not len(edges):
        raise Unsuited
    own, other = (graph.ids(end, edges.device).index_select(0, edges) for end in (side, opposite(side)))
    ends = {side: (reach.places.index_select(0, own), reach.counts[hop]), opposite(side): (other, graph.counts[side])}
    if is_renumbered:
        ends[opposite(side)] = reach.places.index_select(0, other), reach.counts[hop + 1]
    return checked_later(ends["src"][0], ends["dst"][0], ends["src"][1], ends["dst"][1])


def ids_at(reach: Hops, hop: int, of_edges: bool) -> Tensor:
    return reach.edges[hop] if of_edges else reach.order[: reach.counts[hop]]


def places_of(reach: Hops, ids: Tensor) -> Tensor:
    return reach.places.index_select(0, ids)


def sliced_ids(graph: Structure, start: int | None, end: int | None, step: int, device: torch.device) -> Tensor:
    kept = range(graph.counts["dst"])[start:end:step]
    return torch.arange(len(kept), device=device) * step + kept.start


def first_rows(x: Tensor, like: Tensor) -> Tensor:
    return x[: len(like)]


def dropout_rows(x: Tensor, p: float, ids: Tensor, count: int) -> Tensor:
    """Dropout on the rows `ids` of a tensor that has `count`, with the mask that all of it would get."""
    return x * torch.dropout(x.new_ones(count, *x.shape[1:]), p, True).index_select(0, ids)
