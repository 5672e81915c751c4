"""Search in NumPy: the reference, and what runs where there are no kernels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.formats import Ids, runs
from gnnopt.graph.neighbourhoods import edges_of
from gnnopt.graph.structure import Side, Structure
from gnnopt.traversal.slices import WIDTH, slices_of
from gnnopt.traversal.workers import Level, Policy


class Neighbourhood(NamedTuple):
    nodes: np.ndarray
    hops: np.ndarray
    edges: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    """As positions in `nodes`."""


class Search:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def search(
        self,
        graph: Structure,
        sources: Ids,
        max_hops: int,
        by_slices: bool,
        policy: Policy | None,
        trace: list[Level] | None,
    ) -> Tensor:
        """Hops from the nearest of some distinct sources, up to `max_hops` unless that is negative."""
        hops, frontier, level = np.full(graph.counts["dst"], -1, np.int32), sources, 0
        hops[sources] = 0
        while len(frontier) and level != max_hops:
            reached = (
                _by_slices(graph, frontier)
                if by_slices
                else graph.ends["dst"][edges_of(graph.adjacency("src"), frontier)]
            )
            if trace is not None:
                trace.append(Level(len(frontier), len(reached), "sparse slices" if by_slices else "push", 1, None))
            frontier, level = np.unique(reached[hops[reached] < 0]), level + 1
            hops[frontier] = level
        return torch.from_numpy(hops).to(self.device)

    def search_many(self, graph: Structure, jobs: np.ndarray, sources: Ids, max_hops: int, out: Tensor) -> None:
        """Each job is [first node, nodes, first source, sources, place in `out`], for nodes with no edge to others."""
        for first, nodes, first_source, count, place in jobs.tolist():
            for i in range(count):
                hops = self.search(graph, sources[first_source + i :][:1], max_hops, False, None, None)
                out.view(-1)[place + i * out.shape[-1] :][:nodes] = hops[first : first + nodes]

    def neighbourhood(self, graph: Structure, side: Side, seeds: Ids, hops: int) -> Neighbourhood:
        """The nodes that are reached by walking each node's edges on `side`, and the edges among them."""
        walked = graph if side == "src" else graph.reversed()
        distances = self.search(walked, np.unique(seeds), hops, False, None, None).numpy(force=True)
        nodes, (src, dst) = np.flatnonzero(distances >= 0), graph.ends.values()
        ids = np.flatnonzero((distances[src] | distances[dst]) >= 0)
        return Neighbourhood(nodes, distances[nodes], ids, *(np.searchsorted(nodes, ends[ids]) for ends in (src, dst)))


def _by_slices(graph: Structure, frontier: Ids) -> Ids:
    offsets, rows, masks = (x.numpy() for x in slices_of(graph))
    groups, which = np.unique(frontier // WIDTH, return_inverse=True)
    bits = np.bincount(which, 1 << frontier % WIDTH).astype(np.int32)
    group, slices = runs(offsets[groups], offsets[groups + 1] - offsets[groups])
    return rows[slices[masks[slices] & bits[group] != 0]]
