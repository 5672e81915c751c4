"""Operators to call directly."""

from gnnopt.graph.interface import edge_softmax
from gnnopt.runtime.spmm import spmm

__all__ = ["edge_softmax", "spmm"]
