"""What every reader returns, and the two things that options do to it: direction, and sides."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnnopt.graph.formats import Integers
from gnnopt.graph.structure import MAX_COUNT
from gnnopt.memory import check_size


@dataclass
class Edges:
    src: Integers
    dst: Integers
    ids: Any
    """Each node's id in the file, as a range or an array."""
    how: str
    """The kind of file, in words."""
    both_ways: Any = False
    """Which edges the file lists once and declares undirected: all, none, or a mask."""
    is_undirected: bool = False
    """Whether it declares the graph undirected in a way that may list both directions."""
    has_reverses: bool = False
    """Whether its format stores both directions of an undirected graph."""
    num_sources: int | None = None
    """Where sources and destinations are numbered separately, how many nodes come before the destinations."""
    are_ends_apart: bool | None = None
    """Whether the file says that its sources and destinations are. None where it has one list of nodes."""


def checked_count(nodes: int) -> int:
    if nodes > MAX_COUNT:
        raise ValueError(f"it has {nodes:,} nodes, and the limit is {MAX_COUNT:,}")
    return nodes


def with_sides(edges: Edges, bipartite: bool | None) -> Edges:
    if edges.num_sources is not None or not (edges.are_ends_apart if bipartite is None else bipartite):
        return edges
    if edges.are_ends_apart is None:
        raise ValueError(f"{edges.how} numbers all its nodes together, so it cannot be read as bipartite")
    sides = np.zeros((2, len(edges.ids)), bool)
    sides[0, edges.src] = sides[1, edges.dst] = True
    numbers = (np.cumsum(sides, dtype=np.int32) - 1).reshape(sides.shape)
    ids = np.asarray(edges.ids)[np.nonzero(sides)[1]]
    return replace(
        edges, src=numbers[0][edges.src], dst=numbers[1][edges.dst], ids=ids, num_sources=int(sides[0].sum())
    )


def with_directions(edges: Edges, undirected: bool | None) -> tuple[Edges, str]:
    """The file's edges keep their places, and the reverses follow. A self loop is its own reverse."""
    src, dst, how = edges.src, edges.dst, "directed as listed"
    if edges.has_reverses:
        return edges, "undirected, as the file declares"
    if undirected is False or not (undirected or edges.is_undirected or np.any(edges.both_ways)):
        return edges, how
    check_size(32 * len(src), f"both directions of {len(src):,} edges")
    if np.any(edges.both_ways):
        mirrored = (src != dst) & edges.both_ways
        src, dst = np.concatenate([src, dst[mirrored]]), np.concatenate([dst, src[mirrored]])
        how = f"{np.count_nonzero(edges.both_ways):,} listed edges undirected, as the file declares"
    if np.all(edges.both_ways) or edges.is_undirected:
        how = "undirected, as the file declares"
    elif undirected:
        how = "undirected, as asked"
    if (undirected or edges.is_undirected) and not np.all(edges.both_ways):
        missing = _missing_reverses(src, dst)
        src, dst = np.concatenate([src, missing[0]]), np.concatenate([dst, missing[1]])
    return replace(edges, src=src, dst=dst), how


def _missing_reverses(src: Integers, dst: Integers) -> tuple[Integers, Integers]:
    """Those that make each pair of nodes have as many edges one way as the other."""

    def keys(high: Integers, low: Integers) -> Integers:
        packed = high.astype(np.int64)
        packed <<= 32
        packed |= low
        packed.sort()
        return packed

    listed, wanted = keys(src, dst), keys(dst, src)
    is_missing = np.empty(len(wanted), bool)
    for start in range(0, len(wanted), 2**18):
        part = wanted[start : start + 2**18]
        # The kth copy of a reverse is there if the sorted edges have a kth copy too.
        place = listed.searchsorted(part) + np.arange(start, start + len(part)) - wanted.searchsorted(part)
        is_missing[start : start + len(part)] = (place >= len(listed)) | (listed.take(place, mode="clip") != part)
    del listed
    wanted = wanted[is_missing]
    return (wanted >> 32).astype(np.int32), wanted.astype(np.int32)
