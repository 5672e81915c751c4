"""Gives each node a rank, and cuts a graph's ids accordingly."""

import importlib.util
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gnnopt.graph.structure import Structure
from gnnopt.partition.batches import metis
from gnnopt.sharding.ranks import digest

_LEAST_FOR_METIS = 8
"""Nodes for each part."""
_MAX_MOVES = 4


class Cut(NamedTuple):
    """One rank's share. All ids are the whole graph's."""

    nodes: np.ndarray
    edges: np.ndarray
    """Both rise."""
    ends: np.ndarray
    """The edges' sources and destinations, as two rows."""
    halo: np.ndarray
    """By owner, and then rising."""
    halo_counts: np.ndarray
    """How many of those each rank owns."""


def fingerprint(graph: Structure) -> int:
    return digest(graph.ends["src"], graph.ends["dst"], str(graph.counts["dst"]))


def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def owners(graph: Structure, parts: int) -> np.ndarray:
    """Each node's rank. Nodes and edges weigh the same in all, since a model works on both."""
    nodes = graph.counts["dst"]
    degrees = np.bincount(graph.ends["dst"], minlength=nodes)
    weights = degrees + max(round(graph.num_edges / max(nodes, 1)), 1)
    if parts > 1 and graph.num_edges and nodes >= _LEAST_FOR_METIS * parts and has_metis():
        owner = metis(graph, parts, weights).astype(np.int32)
    else:
        owner = ((np.cumsum(weights) - weights) * parts // max(weights.sum(), 1)).astype(np.int32)
    return _unevenly(owner, degrees, parts) if parts > 1 else owner


def _unevenly(owner: np.ndarray, degrees: np.ndarray, parts: int) -> np.ndarray:
    """An input's lengths on the ranks say whether it holds nodes, edges or neither. So a node moves until they do."""

    def clashes(counts: np.ndarray) -> int:
        return 2 * sum(bool(row.any() and not np.ptp(row)) for row in counts) + np.array_equal(*counts)

    counts = np.stack([np.bincount(owner, weights, parts) for weights in (None, degrees)]).astype(np.int64)
    if not clashes(counts):
        return owner
    # One node of each degree and rank, since others would have the same effect.
    candidates = np.unique(degrees * parts + owner, return_index=True)[1][: _MAX_MOVES * parts]
    for _ in range(2):
        for node, rank in itertools.product(candidates, range(parts)):
            after = counts.copy()
            after[:, owner[node]] -= 1, degrees[node]
            after[:, rank] += 1, degrees[node]
            if clashes(after) < clashes(counts):
                owner[node], counts = rank, after
                if not clashes(counts):
                    return owner
    return owner


def cut(graph: Structure, owner: np.ndarray, rank: int, parts: int) -> Cut:
    is_own = owner == rank
    return _cut(graph, owner, np.flatnonzero(is_own), np.flatnonzero(is_own[graph.ends["dst"]]), rank, parts)


def cuts(graph: Structure, owner: np.ndarray, parts: int) -> Iterator[Cut]:
    """Every rank's, for the price of one pass."""
    nodes, edges = (
        np.split(np.argsort(x, kind="stable"), np.bincount(x, minlength=parts).cumsum()[:-1])
        for x in (owner, owner[graph.ends["dst"]])
    )
    return (_cut(graph, owner, nodes[rank], edges[rank], rank, parts) for rank in range(parts))


def _cut(graph: Structure, owner: np.ndarray, nodes: np.ndarray, edges: np.ndarray, rank: int, parts: int) -> Cut:
    ends = np.stack([graph.ends["src"][edges], graph.ends["dst"][edges]])
    halo = np.unique(ends[0][owner[ends[0]] != rank])
    halo = halo[np.argsort(owner[halo], kind="stable")]
    return Cut(nodes, edges, ends, halo, np.bincount(owner[halo], minlength=parts))
