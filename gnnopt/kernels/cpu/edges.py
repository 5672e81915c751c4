"""CSR, CSC and their tasks, built by edges.c: on a graph that is used once, this costs as much as the kernels."""

import ctypes
from typing import NamedTuple

import numpy as np

from gnnopt.graph.formats import LOOKAHEAD, Adjacency, Ids
from gnnopt.graph.structure import Side, Structure, opposite
from gnnopt.kernels.cpu.cache import call

CHUNK_EDGES = 1024


class Work(NamedTuple):
    """The tables of `divide` in edges.c."""

    ranges: Ids
    hubs: Ids
    chunks: Ids


def adjacency(library: ctypes.CDLL, graph: Structure, side: Side) -> Adjacency:
    """The same as `graph.adjacency(side)`, and in the same place in its cache."""

    def build() -> Adjacency:
        count, rows = graph.num_edges, graph.counts[side]
        offsets, lists = np.empty(rows + 2, np.int32), np.empty((2, count + LOOKAHEAD), np.int32)
        lists[:, count:] = 0
        call(library.group, count, rows, graph.ends[side], graph.ends[opposite(side)], offsets, *lists)
        return Adjacency(offsets[:-1], *lists)

    return graph.cached(("adjacency", side), build)


def divide(library: ctypes.CDLL, offsets: Ids) -> Work:
    counts = np.empty(3, np.int64)
    call(library.divide, len(offsets) - 1, CHUNK_EDGES, offsets, counts, 0, 0, 0)
    work = Work(*(np.empty((count, fields), np.int32) for fields, count in enumerate(counts.tolist(), 2)))
    call(library.divide, len(offsets) - 1, CHUNK_EDGES, offsets, counts, *work)
    return work
