"""What every reader returns, and the two things that options do to it: direction, and sides."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnnopt.graph.formats import Integers
from gnnopt.graph.structure import MAX_COUNT
from gnnopt.io.options import AS_SIDES, Unsettled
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


def of_matrix(src: Integers, dst: Integers, rows: Any, columns: Any, name: str, bipartite: bool | None) -> Edges:
    """`rows` and `columns` are their ids."""
    how, count = f"{name}, from row to column", checked_count(len(rows) + len(columns) * bool(bipartite))
    if not bipartite:
        if len(rows) != len(columns):
            raise Unsettled(f"the matrix is not square ({len(rows)} x {len(columns)})", AS_SIDES)
        return Edges(src, dst, rows, how)
    check_size(16 * count, "the ids of its rows and columns")
    sides = [np.arange(x.start, x.stop) if isinstance(x, range) else np.asarray(x) for x in (rows, columns)]
    ids = np.concatenate(sides, dtype=None if sides[0].dtype == sides[1].dtype else object)
    return Edges(src, dst + len(rows), ids, how, num_sources=len(rows))


def with_sides(edges: Edges, bipartite: bool | None) -> Edges:
    if edges.num_sources is not None or not (edges.are_ends_apart if bipartite is None else bipartite):
        return edges
    if edges.are_ends_apart is None:
        raise ValueError(f"{edges.how} numbers all its nodes together, so it cannot be read as bipartite")
    sides = np.zeros((2, len(edges.ids)), bool)
    sides[0, edges.src] = sides[1, edges.dst] = True
    numbers = (np.cumsum(sides, dtype=np.int32) - 1).reshape(sides.shape)
    ids = np.asarray(edges.ids)[np.nonzero(sides)[1]]
    src, dst = numbers[0][edges.src], numbers[1][edges.dst]
    return replace(edges, src=src, dst=dst, ids=ids, num_sources=int(sides[0].sum()))


def with_directions(edges: Edges, undirected: bool | None) -> tuple[Edges, str]:
    """The file's edges keep their places, and the reverses follow. A self loop is its own reverse."""
    src, dst, how = edges.src, edges.dst, "undirected, as the file declares"
    if edges.has_reverses:
        return edges, how
    if undirected is False or not (undirected or edges.is_undirected or np.any(edges.both_ways)):
        return edges, "directed as listed"
    check_size(48 * len(src) + 16 * len(edges.ids), f"both directions of {len(src):,} edges")
    if np.any(edges.both_ways):
        mirrored = (src != dst) & edges.both_ways
        src, dst = np.concatenate([src, dst[mirrored]]), np.concatenate([dst, src[mirrored]])
    if not np.all(edges.both_ways) and not edges.is_undirected:
        how = "undirected, as asked" if undirected else f"{np.count_nonzero(edges.both_ways):,} listed edges {how}"
    if (undirected or edges.is_undirected) and not np.all(edges.both_ways):
        import scipy.sparse

        # Each pair of nodes gets as many edges one way as the other.
        counts = scipy.sparse.csr_array((np.ones(len(src), np.int32), (src, dst)), shape=(len(edges.ids),) * 2)
        lack = (counts.T.tocsr() - counts).maximum(0).tocoo()
        src, dst = np.concatenate([src, lack.row.repeat(lack.data)]), np.concatenate([dst, lack.col.repeat(lack.data)])
    return replace(edges, src=src, dst=dst), how
