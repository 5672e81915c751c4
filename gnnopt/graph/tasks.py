"""A GPU's division of rows into tasks. Tasks of a block advance together, so those of like length are neighbours."""

from typing import NamedTuple

import numpy as np

from gnnopt.graph.formats import Ids, cut, table

TASK_EDGES = 128
TASK_FIELDS = ("row", "first_edge", "edges", "first_chunk", "chunks")


class Tasks(NamedTuple):
    rows: Ids
    """One for each row, the longest first. An ordinary row has edges; a hub has the chunks that it merges."""
    chunks: Ids
    """One for each piece of a hub, in edge order, with both its own edges and all the hub's chunks."""


def divide(offsets: Ids) -> Tasks:
    degrees = np.diff(offsets)
    hubs = np.flatnonzero(degrees > TASK_EDGES)
    # With no more chunks than edges in a chunk, merging never takes longer than a sweep.
    length = np.maximum(TASK_EDGES, np.ceil(np.sqrt(degrees[hubs])).astype(np.int64))
    first, pieces, hub, begin, end = cut(offsets[hubs], offsets[hubs + 1], length)
    rows = table(np.arange(len(degrees)), offsets[:-1], degrees, *np.zeros((2, len(degrees)), np.int32))
    rows[hubs, 2:] = table(0 * pieces, first, pieces)
    longest_first = np.argsort(255 - np.minimum(degrees, 255).astype(np.uint8), kind="stable")
    return Tasks(rows[longest_first], table(hubs[hub], begin, end - begin, first[hub], pieces[hub]))
