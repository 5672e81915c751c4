"""A graph cut into small bipartite graphs of about the same number of edges."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.grouping import places
from gnnopt.graph.structure import SIDES, Side, Structure, checked_later, opposite


class Subgraph(NamedTuple):
    graph: Structure
    rows: dict[Side | None, Tensor]
    """The whole graph's id of each of its nodes, by side, and of each edge. None repeats within one.

    There is no entry where the subgraph has them all.
    """

    def rows_of(self, whose: Any, x: Tensor) -> Tensor:
        return x.index_select(0, self.rows[whose].to(x.device)) if whose in self.rows else x.view_as(x)


def subgraphs(graph: Structure, side: Side, edges: int, whole_rows: bool, device: torch.device) -> list[Subgraph]:
    """With `whole_rows`, all the edges of a node on `side` stay together, even if they are more than `edges`."""
    if device.type != "cpu" and graph.num_edges <= edges:
        return [Subgraph(graph, {})]
    if device.type != "cpu" and not whole_rows and max(graph.counts[end] for end in SIDES) <= edges:
        return graph.cache.get(("slices of edges", edges, device), lambda: _slices(graph, edges, device))
    return graph.cache.get(
        ("subgraphs", side, edges, whole_rows, device), lambda: _cut(graph, side, edges, whole_rows, device)
    )


def _slices(graph: Structure, edges: int, device: torch.device) -> list[Subgraph]:
    """Each keeps all the nodes, since finding its own would make the host wait."""
    made = []
    for first, end in pairwise([*range(0, graph.num_edges, edges), graph.num_edges]):
        src, dst = (graph.end(side, device).part(first, end) for side in SIDES)
        made.append(
            Subgraph(Structure(src, dst, src.count, dst.count), {None: torch.arange(first, end, device=device)})
        )
    return made


def _cut(graph: Structure, side: Side, edges: int, whole_rows: bool, device: torch.device) -> list[Subgraph]:
    # The host has a counting sort.
    is_host, other = device.type == "cpu", opposite(side)
    offsets, others, edge_ids = map(torch.from_numpy, graph.adjacency(side)) if is_host else graph.grouped(side, device)
    cuts = list(range(edges, graph.num_edges, edges))
    if whole_rows and cuts:
        wanted = torch.arange(edges, graph.num_edges, edges, dtype=torch.int32, device=device)
        cuts = sorted(set(offsets[torch.searchsorted(offsets, wanted)].cpu().tolist()) - {graph.num_edges})
    renumbered, made = offsets.new_zeros(graph.counts[other], dtype=torch.int64), []
    for first, end in pairwise([0, *cuts, graph.num_edges]):
        ids, neighbours = edge_ids[first:end].long(), others[first:end].long()
        own, ends = graph.ids(side, device).index_select(0, ids).unique_consecutive(return_inverse=True)
        # A neighbour's last edge represents it, which finds the distinct ones without a sort.
        renumbered.scatter_reduce_(0, neighbours, last := places(ids), "amax", include_self=False)
        distinct = neighbours[renumbered.index_select(0, neighbours) == last]
        renumbered.index_copy_(0, distinct, last[: len(distinct)])
        rows: dict[Side | None, Tensor] = {None: ids, side: own.long(), other: distinct}
        local = {side: ends, other: renumbered.index_select(0, neighbours)}
        made.append(Subgraph(checked_later(local["src"], local["dst"], len(rows["src"]), len(rows["dst"])), rows))
    return made
