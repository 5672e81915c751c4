"""The operators that programs hold beside ATen's. Each function is its operator's reference implementation.

On fake tensors and a symbolic graph they give their shape rules. torch's autograd gives their reference gradients.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from gnnopt.graph.structure import Side, Structure

Reduce = Literal["sum", "mean", "max", "min", "amax", "amin", "amax0", "amin0"]
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def accumulation_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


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
    if not isinstance(graph, Structure):
        return _result_like(x, graph.num_edges)
    return x.index_select(0, graph.index(side, x.device))


def to_nodes(graph: Edges, e: Tensor, side: Side, reduce: Reduce) -> Tensor:
    """Reduce the rows of each node's edges; zero for a node with none.

    As in DGL, max and min skip NaN and give the whole gradient to the first of several winners. As in torch, amax and
    amin pass NaN on and share the gradient among winners. With amax0 and amin0, a result of zero has one more winner.
    """
    if not isinstance(graph, Structure):
        return _result_like(e, graph.counts[side])
    if (wide := accumulation_type(e.dtype)) != e.dtype:
        return to_nodes(graph, e.to(wide), side, reduce).to(e.dtype)
    if "min" in reduce:
        return 0 - to_nodes(graph, -e, side, mirrored(reduce))
    if reduce == "amax0":
        return _scatter(graph, e, side, "amax", 0, include_self=False)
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
        return _result_like(e, graph.num_edges)
    if (wide := accumulation_type(e.dtype)) != e.dtype:
        return edge_softmax(graph, e.to(wide), side).to(e.dtype)
    weights = (e - to_edges(graph, _scatter(graph, e.detach(), side, "amax", -torch.inf), side)).exp()
    return weights / to_edges(graph, to_nodes(graph, weights, side, "sum"), side)


def degree(graph: Edges, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor:
    return graph.degree(side, dtype, device).clone()


def ends(graph: Edges, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor:
    return graph.index(side, device).to(dtype, copy=True)


def make_graph(src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> Structure:
    return Structure(src, dst, num_src, num_dst)


def filled(
    graph: Edges, side: Side | None, shape: Sequence[int], number: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """One number in a row for each node on `side`, or for each edge."""
    return torch.full((graph.counts[side] if side else graph.num_edges, *shape), number, dtype=dtype, device=device)


def mailbox(graph: Edges, e: Tensor, side: Side, degree: Any) -> Tensor:
    """What a user's reducer sees, as if all nodes had one degree. It has a shape only: capture rewrites it away."""
    return e.new_empty((graph.counts[side], degree, *e.shape[1:]))


def per_degree(
    graph: Edges, side: Side, formula: Callable[[int], float], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A function of each node's degree, taken as one where there is no edge."""
    if not isinstance(graph, Structure):
        return graph.degree(side, dtype, device)
    degrees, places = np.unique(graph.degree(side, torch.int64, torch.device("cpu")).numpy(), return_inverse=True)
    return torch.tensor([formula(max(degree, 1)) for degree in degrees.tolist()], dtype=dtype)[places].to(device)


def lookup(ids: Tensor, table: Tensor) -> Tensor:
    """`table[ids]`, as a row-wise function of the ids."""
    return table.index_select(0, ids)


def typed_linear(x: Tensor, types: Tensor, weights: Tensor) -> Tensor:
    """Each row of `x` times the matrix of its type, with one product for each type."""
    if is_fake(x) or not len(x):
        return x @ weights[0]
    ordered, order = types.sort(stable=True)
    present, counts = (ids.tolist() for ids in ordered.unique_consecutive(return_counts=True))
    if present[0] < 0 or present[-1] >= len(weights):
        raise IndexError(f"types run from {present[0]} to {present[-1]}, but there are weights for {len(weights)}")
    matrices = weights.unbind()
    products = [
        part @ matrices[kind] for kind, part in zip(present, x.index_select(0, order).split(counts), strict=True)
    ]
    return torch.cat(products).index_select(0, order.argsort())


class CheckFailed(Exception):
    """The model is about to raise an error of its own."""


def check(condition: Tensor, expected: bool) -> None:
    if bool(condition) != expected:
        raise CheckFailed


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


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def edge_dropout(e: Tensor, p: float, seed: Tensor) -> Tensor:
    """Dropout whose mask is a hash of the seed, the edge's id and the column, so that it need not be stored."""
    if is_fake(e):
        return _result_like(e, e.shape[0])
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


def _result_like(x: Tensor, rows: Any) -> Tensor:
    """An operator's shape rule. It needs a gradient where `x` does, since the model may ask."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Shaped.apply(x, rows)
    return torch.empty((rows, *x.shape[1:]), dtype=x.dtype, device=x.device)


class _Shaped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Any) -> Tensor:
        return _result_like(x, rows)


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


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
