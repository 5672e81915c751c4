"""Orders a large graph's nodes, so that the rows which kernels gather are still in the cache.

Mostly only the visits are ordered, and no row moves. A region with many hops moves its rows too, once on the way in and
once on the way out. Either way each node takes its edges in their own order, so every value on a node or an edge keeps
its bits, and only a total over all rows adds in another order. Whether an order pays is counted on a model of a cache,
never timed, so that runs repeat.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.allocation import empty
from gnnopt.graph.cache import Cache
from gnnopt.graph.formats import Adjacency, Ids
from gnnopt.graph.structure import SIDES, Side, Structure, opposite
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import call
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.kernels.sequence import Sequence, checked
from gnnopt.log import logger

MIN_BYTES = 8 << 20
"""In the widest value on nodes. A smaller one stays in the cache in any order."""
MIN_ROW_BYTES = 64
"""Shorter rows share cache lines, which only moving them would keep together."""
MEETINGS = 3
"""The one at which a region's kernels take a graph to keep coming back."""
CACHED_ROWS, PATCH_ROWS = 4096, 2048
_MISSES_PER_ROW, _LEAST_SHARE = 1.5, 0.25
"""What an order must save. A node's own rows are no longer read and written in sequence, which has its price."""
_TOUCHES_PER_MOVE = 3
"""Moving a value costs about as much as touching its rows out of sequence this often."""
NODES = (2, 3)
"""As `Buffer.rows`."""
_CPU = torch.device("cpu")


class Traffic(NamedTuple):
    row_bytes: int
    """Of the widest value on nodes that a walk over edges touches."""
    repays_moving: bool

    @classmethod
    def of(cls, sequence: Sequence) -> "Traffic":
        sizes = [math.prod(x.shape) * x.dtype.itemsize * (x.rows in NODES) for x in sequence.buffers]
        touched = [sizes[i] for x in sequence.launches if x.side for i in x.buffers]
        moved = sum(sizes[: sequence.inputs]) + sum(sizes[x.buffer] for x in sequence.outputs)
        return cls(max(touched, default=0), not sequence.bipartite and sum(touched) > _TOUCHES_PER_MOVE * moved)


class Renumbered(NamedTuple):
    """The same edges, in the same order, between nodes that have new ids."""

    graph: Structure
    old_ids: Tensor
    new_ids: Tensor

    def inward(self, x: Tensor) -> Tensor:
        return _rows(x, self.old_ids)

    def outward(self, x: Tensor) -> Tensor:
        return _rows(x, self.new_ids)


def _rows(x: Tensor, ids: Tensor) -> Tensor:
    x = checked(x, (len(ids), *x.shape[1:]), x.dtype, _CPU).detach()
    return torch.index_select(x, 0, ids, out=empty(x.shape, x.dtype, _CPU))


@dataclass
class _Visits:
    """All that a launcher asks of the owner of a format. The cache has the adjacency, and "order"."""

    cache: Cache


class Ordered(Structure):
    """A graph as one run sees it. It is made anew each time, since the graph's cache must not hold the graph."""

    def __init__(self, toolchain: Toolchain, graph: Structure) -> None:
        self._toolchain, self._graph, self.cache = toolchain, graph, graph.cache.get("ordered", Cache)
        self.counts, self.num_edges = graph.counts, graph.num_edges

    def locate(self, side: Side) -> tuple[Any, Side]:
        owner, own_side = self._graph.locate(side)
        if side not in SIDES:
            return owner, own_side
        return owner.cache.get(("visits", side), lambda: _visits(self._toolchain, owner, side)) or owner, side

    def ids(self, side: Side, device: torch.device) -> Tensor:
        return self._graph.ids(side, device)

    def degree(self, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._graph.degree(side, dtype, device)


def is_due(user: object, graph: Structure, traffic: Traffic) -> bool:
    """Counts a meeting. With deterministic algorithms the first is enough, and every call gives the same bits."""
    size = traffic.row_bytes * min(graph.counts["src"], graph.counts["dst"])
    if size < MIN_BYTES or traffic.row_bytes < MIN_ROW_BYTES:
        return False
    meetings = graph.cache.get(user, lambda: [0])
    meetings[0] += 1
    return meetings[0] >= MEETINGS or torch.are_deterministic_algorithms_enabled()


def renumbered(toolchain: Toolchain, graph: Structure) -> Renumbered | None:
    def build() -> Renumbered | None:
        nodes = graph.counts["dst"]
        if len(graph.counts) > len(SIDES) or not (visits := _visits(toolchain, graph, "dst")):
            return None
        old, new = visits.cache.find("order")[:nodes], np.empty(nodes, np.int32)
        new[old] = np.arange(nodes)
        other = Structure(new[graph.ends["src"]], new[graph.ends["dst"]], nodes, nodes)
        return Renumbered(other, torch.from_numpy(old).long(), torch.from_numpy(new).long())

    return graph.cache.get("renumbered", build)


def _visits(toolchain: Toolchain, graph: Structure, side: Side) -> _Visits | None:
    library, rows, others = edges.library(toolchain), graph.counts[side], graph.counts[opposite(side)]

    def misses(adjacency: Adjacency) -> int:
        count = np.zeros(1, np.int64)
        call(
            library.count_misses, graph.num_edges, CACHED_ROWS, adjacency.neighbours, np.zeros(others, np.int32), count
        )
        return int(count[0])

    before = misses(own := edges.adjacency(toolchain, graph, side))
    most = before - max(_MISSES_PER_ROW * rows, _LEAST_SHARE * before)
    if most < np.count_nonzero(graph.degree(opposite(side), torch.int64, _CPU)):
        return None
    theirs = edges.adjacency(toolchain, graph, opposite(side))
    order: Ids = np.zeros(rows + edges.ROWS_AHEAD, np.int32)
    work = theirs.offsets.copy(), np.zeros(rows, np.uint8)
    call(library.order_rows, rows, PATCH_ROWS, *own[:2], *theirs[:2], *work, order)
    ordered = Adjacency(*map(np.zeros_like, own))
    call(library.regroup, rows, order, *own, *ordered)
    if (after := misses(ordered)) > most:
        return None
    logger.info("%s nodes are now visited in an order with %.0f%% of the cache misses", side, 100 * after / before)
    visits = _Visits(Cache())
    visits.cache.get(("adjacency", side), lambda: ordered)
    visits.cache.get("order", lambda: order)
    return visits
