"""The operators that move rows between nodes and edges, in plain torch.

On fake tensors and a symbolic graph they give their shape rules. torch's autograd gives their reference gradients.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from gnnopt.graph.structure import Side, Structure

Reduce = Literal["sum", "mean", "max", "min", "amax", "amin", "amax0", "amin0", "first_max", "first_min"]
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def accumulation_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


class Edges(Protocol):
    """What operators need of a graph: a `Structure`, or its symbolic stand-in during capture."""

    @property
    def counts(self) -> Mapping[str, Any]: ...
    @property
    def num_edges(self) -> Any: ...
    def index(self, side: Side, device: torch.device) -> Tensor: ...
    def degree(self, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor: ...
    def touched_rows(self, sides: tuple[Side, ...], device: torch.device) -> Tensor | None: ...


def to_edges(graph: Edges, x: Tensor, side: Side) -> Tensor:
    """Give each edge the row of its endpoint."""
    if not isinstance(graph, Structure):
        return result_like(x, graph.num_edges)
    return x.index_select(0, graph.index(side, x.device))


def to_nodes(graph: Edges, e: Tensor, side: Side, reduce: Reduce) -> Tensor:
    """Reduce the rows of each node's edges; zero for a node with none.

    As in DGL, max and min skip NaN and give the whole gradient to the first of several winners. As in torch, amax and
    amin pass NaN on and share the gradient among winners. With amax0 and amin0, a result of zero has one more winner.
    first_max and first_min are torch's `max(dim)`: they pass NaN on, and the first winner takes the gradient.
    """
    if not isinstance(graph, Structure):
        return result_like(e, graph.counts[side])
    if (wide := accumulation_type(e.dtype)) != e.dtype:
        return to_nodes(graph, e.to(wide), side, reduce).to(e.dtype)
    if "min" in reduce:
        return 0 - to_nodes(graph, -e, side, mirrored(reduce))
    if reduce == "amax0":
        return _scatter(graph, e, side, "amax", 0, include_self=False)
    if reduce == "first_max":
        loud = to_nodes(graph, e.detach(), side, "amax")
        return torch.where(loud.isnan(), loud, to_nodes(graph, e, side, "max"))
    degrees = _column(graph.degree(side, e.dtype, e.device), e)
    if reduce in ("max", "amax"):
        best = _first_maximum(graph, e, side) if reduce == "max" else _scatter(graph, e, side, "amax", -torch.inf)
        return torch.where(degrees > 0, best, 0)
    total = e.new_zeros((graph.counts[side], *e.shape[1:])).index_add(0, graph.index(side, e.device), e)
    return total if reduce == "sum" else total / degrees.clamp(min=1)


def mirrored(reduce: Reduce) -> Any:
    """The reduction that gives minus this one's result from minus its operand."""
    return reduce.replace("min", "max") if "min" in reduce else reduce.replace("max", "min")


def edge_softmax(graph: Edges, e: Tensor, side: Side) -> Tensor:
    """Softmax over the edges that share an endpoint."""
    if not isinstance(graph, Structure):
        return result_like(e, graph.num_edges)
    if (wide := accumulation_type(e.dtype)) != e.dtype:
        return edge_softmax(graph, e.to(wide), side).to(e.dtype)
    weights = (e - to_edges(graph, _scatter(graph, e.detach(), side, "amax", -torch.inf), side)).exp()
    return weights / to_edges(graph, to_nodes(graph, weights, side, "sum"), side)


def degree(graph: Edges, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor:
    return graph.degree(side, dtype, device).clone()


def ends(graph: Edges, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor:
    return graph.index(side, device).to(dtype, copy=True)


def reshape_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(x.shape[0], *shape)


def result_like(x: Tensor, rows: Any) -> Tensor:
    """An operator's shape rule. It needs a gradient where `x` does, since the model may ask."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Shaped.apply(x, rows)
    return torch.empty((rows, *x.shape[1:]), dtype=x.dtype, device=x.device)


class _Shaped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Any) -> Tensor:
        return result_like(x, rows)


def _column(x: Tensor, like: Tensor) -> Tensor:
    return reshape_rows(x, (1,) * (like.dim() - 1))


def _scatter(graph: Edges, e: Tensor, side: Side, reduce: str, initial: Any, include_self: bool = True) -> Tensor:
    index = _column(graph.index(side, e.device), e).expand_as(e)
    start = e.new_full((graph.counts[side], *e.shape[1:]), initial)
    return start.scatter_reduce(0, index, e, reduce, include_self=include_self)


def _first_maximum(graph: Edges, e: Tensor, side: Side) -> Tensor:
    valid = e > -torch.inf
    best = _scatter(graph, torch.where(valid, e.detach(), -torch.inf), side, "amax", -torch.inf)
    ids = _column(torch.arange(e.shape[0], device=e.device), e)
    candidates = torch.where(valid & (e == to_edges(graph, best, side)), ids, e.shape[0])
    winners = _scatter(graph, candidates, side, "amin", e.shape[0])
    return torch.cat([e, e.new_full((1, *e.shape[1:]), -torch.inf)]).gather(0, winners)
