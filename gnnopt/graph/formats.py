"""CSR and CSC, and their division into work of even size."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Integers = NDArray[Any]

# The division depends on the graph alone, so that no result depends on the number of threads.
CHUNK_EDGES = 1024
_RANGE_COST = 4096
_ROW_COST = 4

# Kernels prefetch this many edges ahead without testing for the end.
LOOKAHEAD = 16


@dataclass(frozen=True)
class Adjacency:
    """Edges grouped by one endpoint, the row: CSR by destination, CSC by source. A row keeps edge-id order."""

    offsets: Ids
    neighbours: Ids
    edge_ids: Ids
    ranges: Ids
    """[first row, last row + 1] of each run of ordinary rows."""
    hubs: Ids
    """[row, first chunk, last chunk + 1] of each row with more than CHUNK_EDGES edges."""
    chunks: Ids
    """[row, the hub's first chunk, first edge, last edge + 1] of each piece of a hub."""


def group_edges(rows: Ids, neighbours: Ids, num_rows: int) -> Adjacency:
    """Group validated edges by `rows` in linear time."""
    count = len(rows)
    # Transposing a matrix with one column per edge is a stable counting sort.
    columns = np.arange(count + 1, dtype=np.int32)
    grouped = scipy.sparse.csc_array((neighbours, rows, columns), shape=(num_rows, count)).tocsr()
    offsets = grouped.indptr.astype(np.int32, copy=False)
    hub_rows = np.flatnonzero(np.diff(offsets) > CHUNK_EDGES)
    padded = (np.pad(ids.astype(np.int32, copy=False), (0, LOOKAHEAD)) for ids in (grouped.data, grouped.indices))
    return Adjacency(offsets, next(padded), next(padded), _ranges(offsets, hub_rows), *_chunks(offsets, hub_rows))


def table(*columns: Integers) -> Ids:
    return np.stack(columns, axis=1).astype(np.int32)


def _ranges(offsets: Ids, hub_rows: NDArray[np.intp]) -> Ids:
    cost = offsets + _ROW_COST * np.arange(len(offsets), dtype=np.int64)
    even = np.searchsorted(cost, np.arange(0, cost[-1], _RANGE_COST))
    cuts = np.unique(np.concatenate([even, hub_rows, hub_rows + 1, [len(offsets) - 1]]))
    return table(cuts[:-1], cuts[1:])[~np.isin(cuts[:-1], hub_rows)]


def _chunks(offsets: Ids, hub_rows: NDArray[np.intp]) -> tuple[Ids, Ids]:
    first, pieces, hub, begin, end = cut(offsets[hub_rows], offsets[hub_rows + 1], np.full(len(hub_rows), CHUNK_EDGES))
    return table(hub_rows, first, first + pieces), table(hub_rows[hub], first[hub], begin, end)


def cut(starts: Integers, stops: Integers, lengths: Integers) -> tuple[Integers, ...]:
    """Cut each range into pieces of its own length.

    Returns each range's first piece and number of pieces, then each piece's range, start and stop.
    """
    pieces = -((starts.astype(np.int64) - stops) // lengths)
    first = np.cumsum(pieces) - pieces
    owner = np.repeat(np.arange(len(pieces)), pieces)
    begin = starts[owner] + (np.arange(len(owner)) - first[owner]) * lengths[owner]
    return first, pieces, owner, begin, np.minimum(begin + lengths[owner], stops[owner])
