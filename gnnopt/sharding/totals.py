"""Statistics and extremes over rows that several ranks hold, in plain torch and differentiable collectives."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.graph.operators import Reduce, accumulation_type, mirrored, reshape_rows
from gnnopt.graph.structure import Side, Structure
from gnnopt.ir import statistics
from gnnopt.sharding.collectives import boundary, collect, crosses, extend, row_bytes, start, total
from gnnopt.sharding.part import Part

_LAST = 2**62


def _bytes_left(part: Part, x: Tensor, dims: list[int], *_: Any) -> int:
    return math.prod(size for axis, size in enumerate(x.shape) if axis not in dims) * x.element_size()


def _mean(part: Part, x: Tensor, dims: list[int], count: int, *_: Any) -> Tensor:
    return total(part, x.sum(dims, True)) / count


def _variance(part: Part, x: Tensor, dims: list[int], count: int, correction: float | None) -> Tensor:
    squares = total(part, (x - _mean(part, x, dims, count)).square().sum(dims, True))
    return squares / max(count - (1 if correction is None else correction), 0)


def _extreme_along(reduce: Reduce, part: Part, x: Tensor, dims: list[int], _: int, order: Any = None) -> Tensor:
    rows = x.movedim(tuple(dims), tuple(range(len(dims)))).flatten(0, len(dims) - 1)
    best = _extreme(part, rows.new_zeros(len(rows), dtype=torch.int64), 1, False, rows, reduce, order)
    return best.reshape([1 if axis in dims else size for axis, size in enumerate(x.shape)])


def _norm(part: Part, x: Tensor, dims: list[int], count: int, order: float) -> Tensor:
    if math.isinf(order):
        return _extreme_along("amax" if order > 0 else "amin", part, x.abs(), dims, count)
    powers = total(part, (x.abs().pow(order) if order else (x != 0).to(x.dtype)).sum(dims, True))
    # As in torch, the gradient at the origin is zero.
    return powers.where(powers != 0, 1).pow(1 / (order or 1)).where(powers != 0, 0)


def _log_sum(part: Part, x: Tensor, dims: list[int], count: int, *_: Any) -> Tensor:
    top = _extreme_along("amax", part, x.detach(), dims, count).nan_to_num(math.nan, 0, 0)
    return total(part, (x - top).exp().sum(dims, True)).log() + top


STATISTICS: dict[str, Callable[..., Tensor]] = {
    "sum": lambda part, x, dims, *_: total(part, x.sum(dims, True)),
    "nansum": lambda part, x, dims, *_: total(part, x.nansum(dims, True)),
    "mean": _mean,
    "any": lambda part, x, dims, *_: total(part, (x != 0).sum(dims, True)) > 0,
    "all": lambda part, x, dims, *_: total(part, (x == 0).sum(dims, True)) == 0,
    "count_nonzero": lambda part, x, dims, *_: total(part, (x != 0).sum(dims, True)),
    **dict.fromkeys(("var", "var_mean"), _variance),
    **dict.fromkeys(("std", "std_mean"), lambda *args: _variance(*args).sqrt()),
    **dict.fromkeys(("amax", "max"), partial(_extreme_along, "amax")),
    **dict.fromkeys(("amin", "min"), partial(_extreme_along, "amin")),
    "first_max": partial(_extreme_along, "first_max"),
    "first_min": partial(_extreme_along, "first_min"),
    "linalg_vector_norm": _norm,
    "logsumexp": _log_sum,
    "log_softmax": lambda part, x, *args: x - _log_sum(part, x, *args),
    "softmax": lambda part, x, *args: (x - _log_sum(part, x, *args)).exp(),
}
"""By torch's name. Each takes the axes, the count along them on all ranks, and an option. The axes stay."""


@crosses("a statistic of all rows", _bytes_left)
def statistic(
    part: Part, x: Tensor, dims: list[int], name: str, count: int, option: Any, rank: int, dtype: torch.dtype
) -> Tensor:
    result = STATISTICS[name](part, x.to(accumulation_type(x.dtype)), dims, count, option)
    return (result if rank == x.dim() else result.squeeze(tuple(dims))).to(dtype)


@crosses("batch statistics", lambda part, x, _: 2 * x.shape[1] * accumulation_type(x.dtype).itemsize)
def moments(part: Part, x: Tensor, count: int) -> Tensor:
    """Each channel's mean and biased variance."""
    x, dims = x.to(accumulation_type(x.dtype)), [0, *range(2, x.dim())]
    mean = _mean(part, x, dims, count)
    return torch.stack([mean, _mean(part, (x - mean).square(), dims, count)]).flatten(1)


def track(mean: Tensor, variance: Tensor, latest: Tensor, count: int, momentum: float) -> None:
    unbiased = latest.detach() * latest.new_tensor([[1], [count / (count - 1)]])
    statistics.track(mean, variance, unbiased.to(mean.dtype), momentum)


@crosses(
    "extremes over all ranks",
    lambda part, graph, e, side, _, has_halo, __: (
        (sum(part.received) if has_halo else graph.counts[side]) * row_bytes(e)
    ),
)
def extreme(
    part: Part, graph: Structure, e: Tensor, side: Side, reduce: Reduce, has_halo: bool, order: Tensor | None
) -> Tensor:
    """`to_nodes` over all ranks' edges, to own nodes or to a table. `order` has the edges' ids, which break ties."""
    return _extreme(part, graph.index(side, e.device), graph.counts[side], has_halo, e, reduce, order)


def _extreme(part: Part, ids: Tensor, count: int, has_halo: bool, e: Tensor, reduce: Reduce, order: Any) -> Tensor:
    if not e.is_floating_point() and e.dtype != torch.int64:
        return _extreme(part, ids, count, has_halo, e.long(), reduce, order).to(e.dtype)
    if "min" in reduce:
        return 0 - _extreme(part, ids, count, has_halo, -e, mirrored(reduce), order)

    def column(x: Tensor) -> Tensor:
        return reshape_rows(x, (1,) * (e.dim() - 1))

    def scattered(start: Tensor, at: Tensor, x: Tensor) -> Tensor:
        return start.scatter_reduce(0, column(at).expand_as(x), x, "amax")

    def greatest(x: Tensor) -> Tensor:
        ours = scattered(x.new_full((count, *x.shape[1:]), -math.inf if x.is_floating_point() else -_LAST), ids, x)
        if not has_halo:
            return part.ranks.stacked(ours, "compares extremes").amax(0)
        own, halo = ours.split([len(part.ids["nodes"]), len(part.ids["halo"])])
        return scattered(own, part.on("boundary", x.device), start(part, halo, is_return=True)())

    def added(x: Tensor) -> Tensor:
        return (collect if has_halo else total)(part, x.new_zeros(count, *x.shape[1:]).index_add(0, ids, x))

    def on_edges(x: Tensor) -> Tensor:
        return (extend(part, x) if has_halo else x).index_select(0, ids)

    plain = e.detach()
    best = greatest(plain := plain.where(plain > -math.inf, -math.inf) if reduce == "max" else plain)
    if e.requires_grad and torch.is_grad_enabled():
        wins = (plain == on_edges(best)) & ((plain > -math.inf) | reduce.startswith("a"))
        if not reduce.startswith("a"):
            wins &= -column(order) == on_edges(greatest(torch.where(wins, -column(order), -_LAST)))
        ties = added(wins.long()) + (best == 0) * (reduce == "amax0")
        best = _Carry.apply(best, added(e.where(wins, 0)) / ties.clamp(min=1))
    return best.where(added(column(torch.ones_like(ids))) > 0, 0)


class _Carry(torch.autograd.Function):
    """The first operand's value, whose gradient goes to the second."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, receiver: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient


@crosses("rows that every rank picks", lambda part, x, places, axis: len(places) * row_bytes(x.movedim(axis, 0)))
def picked(part: Part, x: Tensor, places: Tensor, axis: int) -> Tensor:
    """Whole rows of a split tensor. Each is at one of these places on the rank that owns it."""
    (ours,) = ((places >= 0) & (places < x.shape[axis])).nonzero(as_tuple=True)
    start = x.new_zeros(*x.shape[:axis], len(places), *x.shape[axis + 1 :])
    return total(part, start.index_copy(axis, ours, x.index_select(axis, places[ours])))


@crosses("a histogram", lambda part, ids, weights, least: 8 * least)
def histogram(part: Part, ids: Tensor, weights: Tensor | None, least: int) -> Tensor:
    """`bincount`, whole."""
    ours = torch.bincount(ids, weights, least)
    length = max(theirs for (theirs,) in part.ranks.meet("counts ids", [len(ours)]))
    ours = ours.to(
        torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.double
    )
    return total(part, torch.nn.functional.pad(ours, (0, length - len(ours))))


def untouched(part: Part, degree: Tensor, of_nodes: bool) -> tuple[bool, ...]:
    """Whether some rank has a row of degree zero, whether some has no other, and whether one may be in a halo."""
    ours = not degree.all(), not degree.any(), not (of_nodes and boundary(part, degree).all())
    return tuple(map(any, zip(*part.ranks.meet("looks for nodes without edges", ours), strict=True)))


def stand_ins(degree: Tensor) -> Tensor:
    """For `touched`: each row's own place, or that of a row which some edge reads."""
    return torch.where(degree > 0, torch.arange(len(degree), device=degree.device), degree.argmax())


@crosses("a row for the nodes without edges", lambda part, x, degree: row_bytes(x))
def touched(part: Part, x: Tensor, degree: Tensor) -> Tensor:
    """`ops.touched`, where some rank has no row of its own that an edge reads."""
    ours = x.detach()[degree > 0][:1]
    lender = part.ranks.meet("looks for a row that an edge reads", [len(ours)]).index([1])
    row = part.ranks.stacked(ours if len(ours) else x.new_zeros(1, *x.shape[1:]), "lends a row")[lender]
    return x.where(reshape_rows(degree > 0, (1,) * (x.dim() - 1)), row)
