"""The public graph type."""

from typing import Any

import torch

from gnnopt.graph.structure import Structure


class Graph:
    """A directed graph whose edge `i` runs from `src[i]` to `dst[i]`.

    The ids are checked and copied, so later edits to the arguments do not change the graph.
    """

    def __init__(self, src: Any, dst: Any, num_nodes: int) -> None:
        self._structure = Structure(src, dst, num_nodes, num_nodes)

    @property
    def src(self) -> torch.Tensor:
        """A copy of the source ids."""
        return torch.tensor(self._structure.ends["src"], dtype=torch.int64)

    @property
    def dst(self) -> torch.Tensor:
        """A copy of the destination ids."""
        return torch.tensor(self._structure.ends["dst"], dtype=torch.int64)

    @property
    def num_nodes(self) -> int:
        return self._structure.counts["dst"]

    @property
    def num_edges(self) -> int:
        return self._structure.num_edges

    @classmethod
    def from_dgl(cls, graph: Any) -> "Graph":
        """The structure of a homogeneous `DGLGraph`, in its edge order."""
        if not graph.is_homogeneous:
            raise ValueError("from_dgl needs a graph with one node type and one edge type")
        src, dst = graph.edges()
        return cls(src, dst, graph.num_nodes())

    @classmethod
    def from_edge_index(cls, edge_index: Any, num_nodes: int | None = None) -> "Graph":
        """Sources in row 0 and destinations in row 1. `num_nodes` defaults to the largest id plus one."""
        index = torch.as_tensor(edge_index)
        if index.dim() != 2 or index.shape[0] != 2:
            raise ValueError(f"edge_index must have shape [2, E], not {list(index.shape)}")
        if num_nodes is None:
            num_nodes = max(int(index.max()) + 1, 0) if index.numel() else 0
        return cls(index[0], index[1], num_nodes)

    @classmethod
    def from_scipy(cls, matrix: Any) -> "Graph":
        """An edge from row to column for each stored entry of a square sparse matrix."""
        if matrix.shape != (matrix.shape[0],) * 2:
            raise ValueError(f"the matrix is not square: its shape is {matrix.shape}")
        entries = matrix.tocoo()
        return cls(entries.row, entries.col, matrix.shape[0])

    @classmethod
    def from_networkx(cls, graph: Any) -> "Graph":
        """Nodes are numbered in the order of `graph.nodes`. An undirected edge gives both directions."""
        number = {node: i for i, node in enumerate(graph.nodes)}
        edges = list(graph.to_directed(as_view=True).edges())
        return cls([number[u] for u, _ in edges], [number[v] for _, v in edges], len(number))

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"
