"""`ops.k_hop` and `ops.shortest_paths`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.graph import Graph
from gnnopt.graph.neighbourhoods import node_ids
from gnnopt.traversal.search import allocate, jobs, prepare


class Subgraph(NamedTuple):
    graph: Graph
    nodes: Tensor
    edges: Tensor
    """The whole graph's id of each node and each edge, both in ascending order."""
    hops: Tensor
    """Of each node, from the nearest of those asked for."""


def k_hop(graph: Any, nodes: Any, k: int, *, direction: str = "in", backend: str = "auto") -> Subgraph:
    """The nodes within `k` hops of some of `nodes`, with all the edges among them.

    Args:
        direction: "in" follows edges backwards, to the nodes whose messages arrive; "out" follows them forwards.
    """
    structure, engine, limit = prepare(graph, k, backend)
    if direction not in ("in", "out"):
        raise ValueError(f"direction must be 'in' or 'out', not {direction!r}")
    if k is None:
        raise ValueError("k must be a number of hops")
    seeds = node_ids("nodes", nodes, structure.counts["dst"])
    found = engine.neighbourhood(structure, "dst" if direction == "in" else "src", seeds, limit)
    subgraph, ids = (
        Graph(found.src, found.dst, len(found.nodes)),
        map(torch.from_numpy, (found.nodes, found.edges, found.hops)),
    )
    if graph.device.type == "cpu":
        return Subgraph(subgraph, *ids)
    return Subgraph(subgraph.to(graph.device), *(x.to(graph.device) for x in ids))


def shortest_paths(graph: Any, sizes: Any = None, *, max_hops: int | None = None, backend: str = "auto") -> Tensor:
    """For a batch of graphs, [graphs, n, n] hops from each node to each, where n is the largest graph's size.

    Padding, and a pair with no path, get -1.

    Args:
        sizes: the nodes of each graph, which lie one graph after another. By default a DGL batch's own, or one graph.
    """
    structure, engine, limit = prepare(graph, max_hops, backend)
    count = structure.counts["dst"]
    if sizes is None:
        sizes = graph.batch_num_nodes() if hasattr(graph, "batch_num_nodes") else [count]
    sizes = torch.as_tensor(sizes).numpy(force=True)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or sizes.min(initial=0) < 0 or sizes.sum() != count:
        raise ValueError(f"sizes must be integers that add up to the graph's {count} nodes")
    sizes, most = sizes.astype(np.int64), int(sizes.max(initial=0))
    src, dst = (np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[ids] for ids in structure.ends.values())
    if (src != dst).any():
        raise ValueError(f"edge {np.argmax(src != dst)} joins two graphs of the batch")
    hops = allocate((len(sizes), most, most), graph.device).fill_(-1)
    work = jobs(np.cumsum(sizes) - sizes, sizes, sizes, most * most, most)
    engine.search_many(structure, work, np.arange(count, dtype=np.int32), limit, hops)
    return hops
