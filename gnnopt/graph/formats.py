"""CSR and CSC on the host."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Integers = NDArray[Any]

# Kernels prefetch this many edges ahead without testing for the end.
LOOKAHEAD = 16


class Adjacency(NamedTuple):
    """Edges grouped by one endpoint, the row: CSR by destination, CSC by source. A row keeps edge-id order."""

    offsets: Ids
    neighbours: Ids
    edge_ids: Ids


def group_edges(rows: Ids, neighbours: Ids, num_rows: int) -> Adjacency:
    """Group validated edges by `rows` in linear time."""
    import scipy.sparse  # Triton's formats are built without it.

    count = len(rows)
    # Transposing a matrix with one column per edge is a stable counting sort.
    columns = np.arange(count + 1, dtype=np.int32)
    grouped = scipy.sparse.csc_array((neighbours, rows, columns), shape=(num_rows, count)).tocsr()
    offsets = grouped.indptr.astype(np.int32, copy=False)
    lists = (np.pad(ids.astype(np.int32, copy=False), (0, LOOKAHEAD)) for ids in (grouped.data, grouped.indices))
    return Adjacency(offsets, *lists)


def cut(starts: Integers, stops: Integers, lengths: Integers) -> tuple[Integers, ...]:
    """Cut each range into pieces of its own length.

    Returns each range's first piece and number of pieces, then each piece's range, start and stop.
    """
    pieces = -((starts.astype(np.int64) - stops) // lengths)
    first = np.cumsum(pieces) - pieces
    owner = np.repeat(np.arange(len(pieces)), pieces)
    begin = starts[owner] + (np.arange(len(owner)) - first[owner]) * lengths[owner]
    return first, pieces, owner, begin, np.minimum(begin + lengths[owner], stops[owner])


def runs(starts: Integers, lengths: Integers) -> tuple[Integers, Integers]:
    """For ranges laid end to end: the range that each element is in, and the element."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) + (starts - np.cumsum(lengths) + lengths)[owner]
