"""The public graph type."""

import dataclasses
from collections import UserDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from gnnopt.graph.interface import Interface
from gnnopt.graph.messages import Batch, Lazy
from gnnopt.graph.schema import Relation, Schema
from gnnopt.graph.structure import Structure

_FORMAT = 2
"""The second adds a batch's sizes, and is written only for a batch."""


class Count(int):
    """A number that can also be called, as DGL's method of the same name is."""

    def __call__(self, name: Any = None) -> int:
        return int(self)


class _Features(UserDict[str, Tensor]):
    def __init__(self, rows: int, unit: str) -> None:
        super().__init__()
        self._rows, self._unit = rows, unit

    def scoped(self, *, empty: bool = False) -> "_Features":
        return _Features(self._rows, self._unit) if empty else self.__copy__()

    def check_rows(self, tensor: Tensor, what: str) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.dim() == 0:
            raise TypeError(f"{what} must be a tensor with at least one dimension")
        if len(tensor) != self._rows:
            raise ValueError(
                f"{what} has {len(tensor)} rows of features, but the number of {self._unit} is {self._rows}"
            )
        return tensor

    def __setitem__(self, key: str, tensor: Tensor) -> None:
        self.data[key] = self.check_rows(tensor, f"the feature {key!r}")


class Graph(Interface):
    """A directed graph whose edge `i` runs from `src[i]` to `dst[i]`, with DGL's message-passing methods.

    The ids are checked and copied, so later edits to the arguments do not change the graph.
    """

    _batch: tuple[Tensor, Tensor] | None = None
    """The nodes and the edges of each of its graphs, if there are several."""

    def __init__(self, src: Any, dst: Any, num_nodes: int) -> None:
        edges = Structure(src, dst, num_nodes, num_nodes)
        device = src.device if isinstance(src, Tensor) else torch.device("cpu")
        relation = Relation(("_N", "_E", "_N"), 0, 0, edges)
        self._schema = Schema(["_N"], [edges.counts["dst"]], {"_N": 0}, {"_N": 0}, [relation], device)
        self._node_frames = [_Features(edges.counts["dst"], "nodes")]
        self._edge_frames = [_Features(edges.num_edges, "edges")]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_format": _FORMAT if self._batch else 1}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Graphs that were saved with no format are of the first."""
        if (version := state.pop("_format", 1)) > _FORMAT:
            raise ValueError(f"this graph was saved in format {version}; upgrade gnnopt to load it")
        vars(self).update(state)

    @property
    def _structure(self) -> Structure:
        return self._schema.relations[0].edges

    @property
    def src(self) -> Tensor:
        """A copy of the source ids."""
        return self._structure.ids("src", self.device).long()

    @property
    def dst(self) -> Tensor:
        """A copy of the destination ids."""
        return self._structure.ids("dst", self.device).long()

    @property
    def num_nodes(self) -> Count:
        return Count(self._structure.counts["dst"])

    @property
    def num_edges(self) -> Count:
        return Count(self._structure.num_edges)

    @property
    def batch_size(self) -> int:
        return len(self._batch[0]) if self._batch else 1

    def batch_num_nodes(self, ntype: str | None = None) -> Tensor:
        """The nodes of each graph, which lie one graph after another."""
        return (self._batch[0].clone() if self._batch else torch.tensor([self.num_nodes])).to(self.device)

    def batch_num_edges(self, etype: Any = None) -> Tensor:
        return (self._batch[1].clone() if self._batch else torch.tensor([self.num_edges])).to(self.device)

    def to(self, device: Any) -> "Graph":
        """The same edges and cached formats, with features, ids and degrees on `device`."""
        moved = self.local_var()
        moved._schema = dataclasses.replace(self._schema, device=torch.empty(0, device=device).device)
        for frame in moved._node_frames + moved._edge_frames:
            frame.update({key: tensor.to(device) for key, tensor in frame.items()})
        return moved

    def reverse(self, copy_ndata: bool = True, copy_edata: bool = False) -> "Graph":
        graph = super().reverse(copy_ndata, copy_edata)
        edges = self._structure.reversed()
        graph._schema = dataclasses.replace(self._schema, relations=[self._relation()._replace(edges=edges)])
        graph._batch = None  # As in DGL.
        return graph

    def _call(self, op: Callable[..., Tensor], edges: Any, *args: Any) -> Tensor:
        return op(edges, *args)

    def _refuse(self, reason: str, cure: str = "") -> NoReturn:
        raise NotImplementedError(f"{reason}, which a gnnopt.Graph does not support")

    def _reduce(self, relation: Relation, function: Any, messages: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Nodes of one degree at a time, each with its messages in edge order. A node with none gets zeros."""
        edges = self._structure.adjacency("dst")
        offsets, edge_ids = torch.from_numpy(edges.offsets).long(), torch.from_numpy(edges.edge_ids).long()
        degrees, buckets, parts = offsets.diff(), [], defaultdict(list)
        # With no edges, an empty bucket still gives the results' shapes.
        for degree in degrees[degrees > 0].unique().tolist() or [1]:
            buckets.append(nodes := (degrees == degree).nonzero()[:, 0])
            places = edge_ids[offsets[nodes, None] + torch.arange(degree)]
            data, mailbox = _rows(self.ndata, nodes), _rows(messages, places)
            for key, part in function(Batch(_size=len(nodes), data=data, mailbox=mailbox, ntype="_N")).items():
                parts[key].append(part)
        reduced = {key: torch.cat(tensors) for key, tensors in parts.items()}
        rows = (torch.cat(buckets),)
        return {key: x.new_zeros(len(degrees), *x.shape[1:]).index_put(rows, x) for key, x in reduced.items()}

    @classmethod
    def from_dgl(cls, graph: Any) -> "Graph":
        """The structure of a homogeneous `DGLGraph`, in its edge order. A batch stays one."""
        if not graph.is_homogeneous:
            raise ValueError("from_dgl needs a graph with one node type and one edge type")
        src, dst = graph.edges()
        made = cls(src, dst, graph.num_nodes())
        if graph.batch_size > 1:
            sizes = graph.batch_num_nodes(), graph.batch_num_edges()
            made._batch = sizes[0].to("cpu", torch.int64, copy=True), sizes[1].to("cpu", torch.int64, copy=True)
        return made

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


def _rows(features: Mapping[str, Tensor], rows: Tensor) -> Lazy:
    return Lazy(features, lambda x: x[rows])
