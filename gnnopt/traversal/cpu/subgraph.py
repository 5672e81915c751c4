"""Calls subgraph.c."""

from pathlib import Path

import numpy as np

from gnnopt.graph.formats import Ids
from gnnopt.graph.structure import SIDES, Side, Structure
from gnnopt.kernels.cpu import edges
from gnnopt.kernels.cpu.cache import call, shipped
from gnnopt.kernels.cpu.toolchain import Toolchain
from gnnopt.traversal.reference import Neighbourhood

_SOURCE = Path(__file__).with_name("subgraph.c")


class Walk:
    """A `walk_t`. It is kept with the graph and wiped after use, so a call takes time in proportion to its result."""

    def __init__(self, toolchain: Toolchain, graph: Structure, side: Side) -> None:
        count, ends = graph.counts["dst"], graph.ends
        self._library, self._words = shipped(toolchain, _SOURCE), graph.num_edges // 64 + 1
        # Where edges are sorted by an end, that side's lists give them in order.
        sorted_by = next((end for end in SIDES if (ends[end][:-1] <= ends[end][1:]).all()), None)
        self._side, self._is_sorted = sorted_by or side, sorted_by is not None
        self._marks, self._queue = np.full(count, -1, np.int32), np.empty(count + 1, np.int32)
        self._lists = [ids for end in (side, self._side) for ids in edges.adjacency(toolchain, graph, end)]
        self._fields = np.array([x.ctypes.data for x in (*self._lists, self._marks, self._queue)])
        self._address = self._fields.ctypes.data

    def __call__(self, seeds: Ids, hops: int) -> Neighbourhood:
        library, walk = self._library, self._address
        found = call(library.reach, walk, seeds, len(seeds), hops)
        self._queue[:found].sort()
        nodes, distances = self._queue[:found].astype(np.int64), np.empty(found, np.int32)
        room = call(library.number, walk, found, distances) + 1
        rows = np.empty((3, room), np.int32)
        kept = call(library.list_edges, walk, found, rows, room)
        self._marks[nodes] = -1
        own, others, ids = rows[:, :kept] if self._is_sorted else self._sorted(rows, kept)
        src, dst = (own, others) if self._side == "src" else (others, own)
        return Neighbourhood(nodes, distances, ids.astype(np.int64), src, dst)

    def _sorted(self, rows: Ids, kept: int) -> Ids:
        if 16 * kept < self._words:
            return rows[:, rows[2, :kept].argsort()]
        bits, ordered = np.zeros((3, self._words), np.uint32), np.empty((3, kept), np.int32)
        call(self._library.sort_edges, kept, rows, rows.shape[1], self._words, bits, ordered)
        return ordered
