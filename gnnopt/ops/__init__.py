"""Operators to call directly."""

from gnnopt.graph.interface import edge_softmax
from gnnopt.ops.sparse_product import spmm
from gnnopt.quant.bitmm import bitmm
from gnnopt.traversal.neighbours import k_hop, shortest_paths
from gnnopt.traversal.search import bfs

__all__ = ["bfs", "bitmm", "edge_softmax", "k_hop", "shortest_paths", "spmm"]
