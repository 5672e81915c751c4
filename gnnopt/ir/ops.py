"""The operators that programs hold beside ATen's. Each function is its operator's reference implementation.

They run on fake tensors too, which gives their shape rules, and torch's autograd gives their reference gradients.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from gnnopt.graph.structure import Side

Reduce = Literal["sum", "mean", "max", "min"]


class Edges(Protocol):
    """What operators need of a graph: a `Structure`, or its symbolic twin during capture."""

    @property
    def counts(self) -> Mapping[str, Any]: ...
    @property
    def num_edges(self) -> Any: ...
    def index(self, side: Side, device: torch.device) -> Tensor: ...
    def degree(self, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor: ...
    def touched_rows(self, sides: tuple[Side, ...], device: torch.device) -> Tensor | None: ...


def to_edges(graph: Edges, x: Tensor, side: Side) -> Tensor:
    """Give each edge the row of its endpoint."""
    return x.index_select(0, graph.index(side, x.device))


def to_nodes(graph: Edges, e: Tensor, side: Side, reduce: Reduce) -> Tensor:
    """Reduce the rows of each node's edges; zero for a node with none.

    As in DGL, max and min skip NaN and give the whole gradient to the first of several winners.
    """
    if reduce == "min":
        return 0 - to_nodes(graph, -e, side, "max")
    degrees = _column(graph.degree(side, e.dtype, e.device), e)
    if reduce == "max":
        return torch.where(degrees > 0, _first_maximum(graph, e, side), 0)
    total = e.new_zeros((graph.counts[side], *e.shape[1:])).index_add(0, graph.index(side, e.device), e)
    return total if reduce == "sum" else total / degrees.clamp(min=1)


def edge_softmax(graph: Edges, e: Tensor, side: Side) -> Tensor:
    """Softmax over the edges that share an endpoint."""
    weights = (e - to_edges(graph, _scatter(graph, e.detach(), side, "amax", -torch.inf), side)).exp()
    return weights / to_edges(graph, to_nodes(graph, weights, side, "sum"), side)


def degree(graph: Edges, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor:
    return graph.degree(side, dtype, device).clone()


def touched(graph: Edges, x: Tensor, sides: tuple[Side, ...]) -> Tensor:
    """Overwrite each row that no edge reads with one that some edge does.

    Work moved from edges to nodes then sees only values that it saw before, so it makes no new NaN in a gradient.
    """
    rows = graph.touched_rows(sides, x.device)
    return x if rows is None else x.index_select(0, rows)


def centre(x: Tensor) -> Tensor:
    """A constant, finite row amid the rows of `x`: the median of a sample, which an outlier cannot drag away."""
    sample = x.detach().index_select(0, torch.arange(15, device=x.device) * x.shape[0] // 15)
    return sample.nanmedian(0, keepdim=True).values.nan_to_num(0, 0, 0)


def reshape_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(x.shape[0], *shape)


def expand_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(x.shape[0], *shape)


def draw_seed() -> Tensor:
    return torch.randint(2**62, ())


def edge_dropout(e: Tensor, p: float, seed: Tensor) -> Tensor:
    """Dropout whose mask is a hash of the seed, the edge's id and the column, so that it need not be stored."""
    seed = seed.to(e.device)
    edges = _mix(torch.arange(e.shape[0], device=e.device) ^ (seed & _WORD))
    columns = torch.arange(e.shape[1:].numel(), device=e.device) * 0x9E3779B9
    bits = _mix(((edges[:, None] + columns) & _WORD) ^ (seed >> 32))
    return e * (bits >> 8 >= dropout_threshold(p)).view(e.shape).to(e.dtype) * dropout_scale(p)


def dropout_threshold(p: float) -> int:
    return round(p * 2**24)


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def on_copy(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """An in-place operator, applied to a copy."""
    return op(x.clone(), *args, **kwargs)


GRAPH_OPS = (to_edges, to_nodes, edge_softmax)
_WORD = 2**32 - 1


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def _column(x: Tensor, like: Tensor) -> Tensor:
    return reshape_rows(x, (1,) * (like.dim() - 1))


def _scatter(graph: Edges, e: Tensor, side: Side, reduce: str, initial: Any) -> Tensor:
    index = _column(graph.index(side, e.device), e).expand_as(e)
    return e.new_full((graph.counts[side], *e.shape[1:]), initial).scatter_reduce(0, index, e, reduce)


def _first_maximum(graph: Edges, e: Tensor, side: Side) -> Tensor:
    valid = e > -torch.inf
    best = _scatter(graph, torch.where(valid, e.detach(), -torch.inf), side, "amax", -torch.inf)
    ids = _column(torch.arange(e.shape[0], device=e.device), e)
    candidates = torch.where(valid & (e == to_edges(graph, best, side)), ids, e.shape[0])
    winners = _scatter(graph, candidates, side, "amin", e.shape[0])
    return torch.cat([e, e.new_full((1, *e.shape[1:]), -torch.inf)]).gather(0, winners)
