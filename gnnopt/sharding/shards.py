"""`gnnopt.shard`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.dgl_graphs import is_dgl_graph
from gnnopt.graph.graph import Graph
from gnnopt.graph.kinds import is_graph, structure_of
from gnnopt.graph.structure import Structure
from gnnopt.sharding import calls, cutting, folder
from gnnopt.sharding.holders import ShardedDGLGraph, ShardedGraph, ShardedIndex
from gnnopt.sharding.part import Part
from gnnopt.sharding.ranks import Ranks, RanksError, current, digest


@dataclass(frozen=True, eq=False)
class Shard:
    nodes: Tensor
    """The ids of the nodes that this rank owns, in rising order."""
    edges: Tensor
    """Those of their in-edges, likewise."""
    graph: Any
    """Goes where the whole graph went. A graph's `ndata` and `edata` hold this rank's rows."""
    edge_index: Tensor
    """The same graph, for a model that takes an `edge_index`."""


def shard(graph: Any, *, num_nodes: int | None = None) -> Shard:
    """This rank's share of a graph. Every rank of the default process group must call it.

    For a compiled model, `model(x[s.nodes], s.graph, e[s.edges])` then gives the rows `s.nodes` of the whole result.
    Parameter gradients add up over the ranks to the whole graph's.

    Args:
        graph: a `DGLGraph` with one type of node and of edge, a `gnnopt.Graph`, an `edge_index`, or the folder that
            `gnnopt partition` wrote, of which each rank reads only its own part.
        num_nodes: for an `edge_index`; by default its largest id plus one.
    """
    ranks = current()
    with ranks.together():
        if isinstance(graph, str | os.PathLike):
            part, features = _from_folder(ranks, Path(graph), num_nodes)
            made: Any = ShardedGraph(part, features, torch.device("cpu"))
        else:
            made = _in_place_of(graph, _from_whole(ranks, _structure(graph, num_nodes)))
    part, device = made._part, made.device
    index = made if isinstance(made, Tensor) else ShardedIndex(part, torch.int64, device)
    nodes, edges = (part.ids[unit].to(device, copy=True) for unit in ("nodes", "edges"))
    return Shard(nodes, edges, made, index)


def _structure(graph: Any, num_nodes: int | None) -> Structure:
    if isinstance(graph, ShardedGraph | ShardedIndex):
        raise TypeError("this graph is already a shard")
    if isinstance(graph, Tensor) and graph.layout == torch.strided:
        return structure_of(Graph.from_edge_index(graph, num_nodes))
    if not is_graph(graph):
        kind = "sparse tensor" if isinstance(graph, Tensor) else type(graph).__name__
        raise TypeError(f"graph must be a DGLGraph, a gnnopt.Graph, an edge_index or a folder of shards, not a {kind}")
    if not graph.is_homogeneous or graph.is_block:
        raise ValueError("only a graph with one node type and one edge type can be sharded; see dgl.to_homogeneous")
    _check_count(num_nodes, graph.number_of_nodes())
    return structure_of(graph)


def _check_count(given: int | None, count: int) -> None:
    if given not in (None, count):
        raise ValueError(f"num_nodes is {given!r}, but the graph has {count} nodes")


def _check_same(ranks: Ranks, nodes: int, edges: int, mark: int) -> None:
    first, *others = ranks.meet("shards a graph", [nodes, edges, mark])
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            ours, other = (f"{n:,} nodes and {e:,} edges" for n, e, _ in (first, theirs))
            other = "as many, but other edges, or in another order or partition" if other == ours else other
            raise RanksError(f"the ranks disagree on the graph: rank 0 has {ours}, and rank {rank} has {other}")


def _from_whole(ranks: Ranks, graph: Structure) -> Part:
    _check_same(ranks, graph.counts["dst"], graph.num_edges, mark := cutting.fingerprint(graph))
    # One rank decides, since METIS may not be everywhere, or be the same.
    owner = np.empty(graph.counts["dst"], np.int32) if ranks.rank else cutting.owners(graph, ranks.size)
    ranks.meet("waits for the partition")
    ranks.broadcast(torch.from_numpy(owner))
    return Part(ranks, cutting.cut(graph, owner, ranks.rank, ranks.size), digest(str(mark), owner), calls.run)


def _from_folder(ranks: Ranks, path: Path, num_nodes: int | None) -> tuple[Part, Any]:
    about = folder.read_index(path)
    _check_count(num_nodes, about.nodes)
    if about.parts != ranks.size:
        raise ValueError(f"{path} holds {about.parts} shards, but the process group has {ranks.size} ranks")
    _check_same(ranks, about.nodes, about.edges, about.mark)
    cut, *features = folder.read_part(path, about, ranks.rank)
    return Part(ranks, cut, about.mark, calls.run), features


def _in_place_of(graph: Any, part: Part) -> Any:
    if isinstance(graph, Tensor):
        return ShardedIndex(part, graph.dtype, graph.device)
    features: Any = [
        {name: x[part.on(unit, x.device)] for name, x in frame.items()}
        for frame, unit in ((graph.ndata, "nodes"), (graph.edata, "edges"))
    ]
    if not is_dgl_graph(graph):
        return ShardedGraph(part, features, graph.device)
    made = ShardedDGLGraph(part, features, graph.device, graph.canonical_etypes[0], graph.idtype)
    made._batch = graph.batch_num_nodes(), graph.batch_num_edges()
    return made
