"""Operators to call directly."""

from gnnopt.graph.interface import edge_softmax
from gnnopt.runtime.bitmm import bitmm
from gnnopt.runtime.spmm import spmm
from gnnopt.traversal.neighbours import k_hop, shortest_paths
from gnnopt.traversal.search import bfs

__all__ = ["bfs", "bitmm", "edge_softmax", "k_hop", "shortest_paths", "spmm"]
