"""A GPU's division of rows into tasks. Tasks of a block advance together, so those of like length are neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.grouping import places, runs, table

TASK_EDGES = 128
TASK_FIELDS = ("row", "first_edge", "edges", "first_chunk", "chunks")


class Tasks(NamedTuple):
    rows: Tensor
    """One for each row. An ordinary row has edges; a hub has the chunks that it merges."""
    chunks: Tensor
    """One for each piece of a hub, in edge order, with both its own edges and all the hub's chunks."""


def divide(offsets: Tensor, window: int = 0) -> Tasks:
    """The longest rows come first: of all, or within each `window` of rows, which keeps the graph's own locality.

    The host waits for the greatest degree, and if there is a hub for the number of chunks.
    """
    degrees, starts = offsets.diff(), offsets[:-1]
    rows, zeros = torch.arange(len(degrees), dtype=torch.int32, device=offsets.device), torch.zeros_like(degrees)
    if not len(degrees) or int(degrees.max()) <= TASK_EDGES:
        whole = table(rows, starts, degrees, zeros, zeros)
        chunks = whole[:0]
    else:
        # With no more chunks than edges in a chunk, merging never takes longer than a sweep.
        length = degrees.double().sqrt().ceil().long().clamp(min=TASK_EDGES)
        pieces = (degrees + length - 1) // length * (degrees > TASK_EDGES)
        first, (hub, number) = pieces.cumsum(0) - pieces, runs(pieces)
        skipped = number * length[hub]
        edges = torch.minimum(length[hub], degrees[hub] - skipped)
        whole = table(rows, starts, degrees * (pieces == 0), first, pieces)
        chunks = table(hub, starts[hub] + skipped, edges, first[hub], pieces[hub])
    shortness = degrees.clamp(max=255).to(torch.uint8) ^ 255
    order = (places(rows) // window * 256 + shortness if window else shortness).argsort(stable=True)
    return Tasks(whole.index_select(0, order), chunks)
