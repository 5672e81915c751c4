"""A GPU's division of rows into tasks. Tasks of a block advance together, so those of like length are neighbours."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gnnopt.graph.grouping import table

TASK_EDGES = 128
TASK_FIELDS = ("row", "first_edge", "edges", "first_chunk", "chunks")


class Rows(NamedTuple):
    """As int32."""

    ids: Tensor
    offsets: Tensor
    degrees: Tensor
    chunks: Tensor


class Tasks(NamedTuple):
    rows: Tensor
    """One for each row. An ordinary row has edges; a hub has the chunks that it merges."""
    chunks: Tensor
    """One for each piece of a hub, in edge order, with both its own edges and all the hub's chunks."""


@functools.cache
def _most_edges(task_edges: int, device: torch.device) -> Tensor:
    """That each number of chunks takes. A hub has no more chunks than edges in a chunk, so merging is no slower."""
    chunks = torch.arange(math.isqrt(2**31) + 1, dtype=torch.int32, device="cpu").clamp(min=1)
    return (chunks * chunks.clamp(min=task_edges)).to(device)


def chunks_of(degrees: Tensor) -> Tensor:
    """0 for an ordinary row."""
    return torch.bucketize(degrees, _most_edges(TASK_EDGES, degrees.device), out_int32=True)


def divide(rows: Rows, total: int, window: int = 0) -> Tasks:
    """The longest rows come first: of all, or within each `window` of rows, which keeps the graph's own locality.

    `total` is the sum of the rows' chunks. The host does not wait.
    """
    ids, offsets, degrees, chunks = rows
    ends = chunks.cumsum(0, dtype=torch.int32) if total else chunks
    whole = table(ids, offsets[:-1], degrees, ends - chunks if total else chunks, chunks)
    of_hubs = whole[:0]
    if total:
        numbers = torch.arange(total, dtype=torch.int32, device=ids.device)
        of_hubs = whole.index_select(0, torch.searchsorted(ends, numbers, right=True))
        _, start, edges, first, count = of_hubs.unbind(1)
        length = (edges - 1) // count + 1
        start += (skipped := (numbers - first) * length)
        edges.sub_(skipped).clamp_(max=length)
        whole[:, 2].masked_fill_(chunks > 0, 0)
    keys = degrees - (ids.long() // window << 31) if window else degrees
    return Tasks(whole.index_select(0, keys.argsort(descending=True, stable=True)), of_hubs)
