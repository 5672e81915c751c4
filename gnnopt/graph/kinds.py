"""Reads a `Graph` and a `DGLGraph` alike."""

from typing import Any

from gnnopt.graph.dgl_graphs import Topology, dgl_topology, is_dgl_graph
from gnnopt.graph.graph import Graph
from gnnopt.graph.structure import Structure


def is_graph(candidate: object) -> bool:
    return isinstance(candidate, Graph) or is_dgl_graph(candidate)


def topology_of(graph: Any) -> Topology:
    return Topology(graph._schema.counts, [graph._structure]) if isinstance(graph, Graph) else dgl_topology(graph)


def structure_of(graph: Any) -> Structure:
    if not isinstance(graph, Graph) and not is_dgl_graph(graph):
        raise TypeError(f"graph must be a gnnopt.Graph or a DGLGraph, not {type(graph).__name__}")
    structure, *others = topology_of(graph).structures
    if others:
        raise ValueError("the graph has several edge types; choose one, as graph[etype]")
    return structure
