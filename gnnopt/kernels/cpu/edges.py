"""CSR, CSC and their tasks, built by edges.c: on a graph that is used once, this costs as much as the kernels."""

import ctypes
from typing import NamedTuple

import numpy as np

from gnnopt.graph.formats import LOOKAHEAD, Adjacency, Ids
from gnnopt.graph.structure import Side, Structure, opposite
from gnnopt.kernels.cpu.cache import call, package_source, shipped
from gnnopt.kernels.cpu.toolchain import Toolchain

CHUNK_EDGES = 1024
ROWS_AHEAD = 4
"""Where rows are visited out of order, kernels prefetch those of the node this far on."""
_ROW_COST, _RANGE_COST = 4, 4096
"""A task's cost counts its edges, and a few more for each row."""
_HEAVY_TASKS, _LEAST_HEAVY_COST = 32, 256
_MACROS = {"CHUNK_EDGES": CHUNK_EDGES, "ROW_COST": _ROW_COST}
SIZES = _MACROS | {"RANGE_COST": _RANGE_COST, "HEAVY_TASKS": _HEAVY_TASKS, "LEAST_HEAVY_COST": _LEAST_HEAVY_COST}


class Work(NamedTuple):
    """The three tables of `divide` in edges.c."""

    counts: list[int]
    addresses: tuple[int, ...]
    memory: Ids


def source() -> str:
    return package_source("edges.c", **_MACROS)


def library(toolchain: Toolchain) -> ctypes.CDLL:
    return shipped(toolchain, "edges.c", **_MACROS)


def adjacency(toolchain: Toolchain, graph: Structure, side: Side) -> Adjacency:
    """The same as `graph.adjacency(side)`, and in the same place in its cache."""

    def build() -> Adjacency:
        count, rows = graph.num_edges, graph.counts[side]
        offsets, lists = np.empty(rows + 2, np.int32), np.empty((2, count + LOOKAHEAD), np.int32)
        lists[:, count:] = 0
        call(library(toolchain).group, count, rows, graph.ends[side], graph.ends[opposite(side)], offsets, *lists)
        return Adjacency(offsets[:-1], *lists)

    return graph.cache.get(("adjacency", side), build)


def divide(toolchain: Toolchain, offsets: Ids, *, is_heavy: bool = False) -> Work:
    """A heavy kernel takes matrix products. Its tasks may be short, but not many, as each has a copy of the totals."""
    rows, count = len(offsets) - 1, int(offsets[-1])
    cost = max((count + _ROW_COST * rows) // _HEAVY_TASKS, _LEAST_HEAVY_COST) if is_heavy else _RANGE_COST
    # A hub has more than a chunk's edges. A range ends at its full cost, at a hub, or at the last row.
    hubs = count // CHUNK_EDGES
    ranges = (count + _ROW_COST * rows) // cost + hubs + 1
    memory = np.empty(3 + 2 * ranges + 3 * hubs + 4 * 2 * hubs, np.int32)
    start = memory.ctypes.data
    tables = start + 4 * 3, start + 4 * (3 + 2 * ranges), start + 4 * (3 + 2 * ranges + 3 * hubs)
    call(library(toolchain).divide, rows, cost, offsets, start, *tables)
    return Work(memory[:3].tolist(), tables, memory)
