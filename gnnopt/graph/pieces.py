"""A graph cut into small bipartite graphs of about the same number of edges."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure, opposite


class Piece(NamedTuple):
    graph: Structure
    rows: dict[Side | None, Tensor]
    """The whole graph's id of each of its nodes, by side, and of each edge. None repeats within one."""


def pieces(graph: Structure, side: Side, edges: int, whole_rows: bool, device: torch.device) -> list[Piece]:
    """With `whole_rows`, all the edges of a node on `side` stay together, even if they are more than `edges`."""
    return graph.cache.get(
        ("pieces", side, edges, whole_rows, device), lambda: _cut(graph, side, edges, whole_rows, device)
    )


def _cut(graph: Structure, side: Side, edges: int, whole_rows: bool, device: torch.device) -> list[Piece]:
    adjacency, other = graph.adjacency(side), opposite(side)
    cuts = np.arange(edges, graph.num_edges, edges)
    if whole_rows:
        cuts = np.unique(adjacency.offsets[np.searchsorted(adjacency.offsets, cuts)])
    renumbered, made = np.zeros(graph.counts[other], np.int32), []
    for first, end in pairwise([0, *cuts[cuts < graph.num_edges].tolist(), graph.num_edges]):
        ids, neighbours = adjacency.edge_ids[first:end], adjacency.neighbours[first:end]
        own = graph.ends[side][ids]
        is_new = np.diff(own, prepend=-1) != 0
        # Whichever edge writes last represents its neighbour, which finds the distinct ones without a sort.
        renumbered[neighbours] = places = np.arange(len(ids))
        nodes = {side: own[is_new], other: neighbours[renumbered[neighbours] == places]}
        renumbered[nodes[other]] = np.arange(len(nodes[other]))
        ends = {side: np.cumsum(is_new) - 1, other: renumbered[neighbours]}
        rows: dict[Side | None, np.ndarray] = {None: ids, side: nodes[side], other: nodes[other]}
        piece = Structure(ends["src"], ends["dst"], len(nodes["src"]), len(nodes["dst"]))
        made.append(Piece(piece, {key: torch.tensor(x, dtype=torch.int64, device=device) for key, x in rows.items()}))
    return made
