"""Operators for work on only the rows that are used. None has a shape rule: the pass that emits one gives it."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure, opposite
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
    own, other = graph.ids(side, device), graph.ids(opposite(side), device)
    reached = torch.zeros(count, dtype=torch.bool, device=device)
    found = within(torch.cat([ids.long() for ids in wanted]), count, "the index")
    parts, edges = [], []
    for _ in range(depth + 1):
        before, reached = reached, reached.index_fill(0, found, True)
        parts.append((reached ^ before).nonzero().view(-1))
        edges.append(reached.index_select(0, own).nonzero().view(-1))
        found = other.index_select(0, edges[-1]).long()
    order = torch.cat(parts)
    places = order.new_zeros(count).index_copy_(0, order, torch.arange(len(order), device=device))
    return Hops(graph, side, order, [sum(map(len, parts[: i + 1])) for i in range(depth + 1)], edges, places)


def block(reach: Hops, hop: int, is_renumbered: bool) -> Structure:
    """The edges of the nodes within `hop`, from those within one more, or else from all the graph's nodes."""
    graph, side, edges = reach.graph, reach.side, reach.edges[hop]
    if not len(edges):
        raise Unsuited
    own, other = (graph.ids(end, edges.device).index_select(0, edges) for end in (side, opposite(side)))
    ends = {side: (reach.places.index_select(0, own), reach.counts[hop]), opposite(side): (other, graph.counts[side])}
    if is_renumbered:
        ends[opposite(side)] = reach.places.index_select(0, other), reach.counts[hop + 1]
    return Structure(ends["src"][0], ends["dst"][0], ends["src"][1], ends["dst"][1])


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
