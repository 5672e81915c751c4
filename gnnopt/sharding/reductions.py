"""Operators that work along a split axis: each becomes one on this rank's rows, and a total over the ranks.

x.mean(0)   ->   total(x.sum(0)) / nodes            x.T @ y   ->   total(x.T @ y)
"""

import math
import operator
from typing import Any

import torch

from gnnopt.ir import gradients
from gnnopt.ir.program import Node, calls, has_effect, shape, value
from gnnopt.sharding import collectives, totals
from gnnopt.sharding.axes import as_equation, call_of, named
from gnnopt.sharding.placement import Placed, Placement

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)
"""A loss's `reduction`."""
_LOSSES = (aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.binary_cross_entropy)


def reduction(p: Placement, old: Node) -> Any:
    """Where its results lie; None if it is not such an operator."""
    packet, given = call_of(old)
    name = getattr(packet, "__name__", "").lstrip("_")
    if calls(old, gradients.gradient):
        return _gradient(p, old)
    if name in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"):
        return _batch_norm(p, old, *old.args)
    if packet in (*_LOSSES, aten.binary_cross_entropy_with_logits):
        return _loss(p, old, given)
    if packet is aten.nll_loss_forward:
        return _likelihood(p, old, given)
    if packet is aten.bincount and p.is_split(ids := given["self"]):
        weights = given["weights"] and p.split(given["weights"], 0, p.placed[ids].layout)
        return Placed(
            p.emit_on_part(value(old), totals.histogram, p.numbers(ids), weights, p.whole(given["minlength"]))
        )
    if (product := as_equation(old)) is not None:
        return _contraction(p, old, *product)
    if name in totals.STATISTICS and [x for x in old.all_input_nodes if p.is_split(x)] == [given["self"]]:
        return _statistic(p, old, name, given)
    return None


def _total(p: Placement, x: Node) -> Node:
    return p.emit_on_part(value(x), collectives.total, x)


def _statistic(p: Placement, old: Node, name: str, given: dict[str, Any]) -> Any:
    x, placed, named_dims = given["self"], p.placed[given["self"]], given.get("dim")
    rank, result = len(shape(x)), value(old)
    dims = sorted({dim % rank for dim in ([named_dims] if isinstance(named_dims, int) else named_dims or range(rank))})
    if placed.axis not in dims:
        return None
    count, local = p.size(math.prod(value(x).shape[dim] for dim in dims)), p.numbers(x)
    option = p.whole(given.get("correction", given.get("ord")))
    if name in ("max", "min") and named_dims is not None:
        name, result = f"first_{name}", result[:1]
        option = p.own_ids(placed.layout, value(x).device)
    if name.endswith("softmax"):
        result = p.resized(result, placed.axis, p.count(placed.layout))
    results = []
    for position, like in enumerate(result if isinstance(result, list | tuple) else [result]):
        own = "mean" if position else name
        source = p.cast(local, like.dtype) if like.dtype.itemsize > value(x).dtype.itemsize else local
        node = p.emit_on_part(like, totals.statistic, source, dims, own, count, option, like.dim(), like.dtype)
        results.append(Placed(node, *placed[1:3]) if name.endswith("softmax") else Placed(node))
    return results if isinstance(result, list | tuple) else results[0]


def _batch_norm(p: Placement, old: Node, x: Node, weight: Any, bias: Any, *rest: Any) -> list[Placed] | None:
    mean, variance, is_training, momentum, eps = p.whole(rest)
    if not p.is_split(x) or (placed := p.placed[x]).axis == 1:
        return None
    like, local = value(x), p.numbers(x)
    dims, channels = [0, *range(2, like.dim())], [-1, *[1] * (like.dim() - 2)]
    if is_training:
        count = p.size(math.prod(like.shape[dim] for dim in dims))
        wide = torch.promote_types(like.dtype, torch.float32)
        moments = p.emit_on_part(
            p.program.stand_in([2, like.shape[1]], wide, like.device), totals.moments, local, count
        )
        if has_effect(old):
            p.copied(old, None, totals.track, (mean, variance, moments, count, momentum), {})
        mean, variance = (p.emit(aten.select.int, moments, 0, i) for i in range(2))

    def by_channel(y: Node) -> Node:
        return p.emit(aten.reshape.default, y, channels)

    scale = p.emit(aten.rsqrt.default, p.emit(aten.add.Tensor, variance, eps))
    scale = scale if weight is None else p.emit(aten.mul.Tensor, scale, p.whole(weight))
    y = p.emit(aten.mul.Tensor, p.emit(aten.sub.Tensor, local, by_channel(mean)), by_channel(scale))
    y = y if bias is None else p.emit(aten.add.Tensor, y, by_channel(p.whole(bias)))
    return [placed._replace(node=p.cast(y, like.dtype))]


def _contraction(p: Placement, old: Node, operands: list[Node], names: list[str], wanted: str) -> Placed | None:
    x, own = next((x, own) for x, own in zip(operands, names, strict=True) if p.is_split(x))
    name, layout = own[p.placed[x].axis], p.placed[x].layout
    adds_something = calls(old, aten.addmm.default) or (calls(old, aten.linear.default) and len(operands) > 2)
    if (
        name in wanted
        or adds_something
        or (axes := named(operands, names, name)) is None
        or len(axes) < len(set(operands))
    ):
        return None
    local = {y: p.split(y, axis, layout) for y, axis in axes.items()}
    return Placed(_total(p, p.copied(old, value(old), old.target, torch.fx.map_arg(old.args, local.get), {})))


def _rowwise_arguments(p: Placement, given: dict[str, Any], by_row: tuple[str, ...]) -> tuple[Placed, dict[str, Any]]:
    first = next(p.placed[x] for x in given.values() if p.is_split(x))
    rows = shape(given["self"])[first.axis]

    def operand(name: str, x: Any) -> Any:
        if not isinstance(x, torch.fx.Node) or name not in by_row:
            return p.whole(x)
        axis = first.axis if "ignore_index" in given else first.axis - len(shape(given["self"])) + len(shape(x))
        return p.split(x, axis, first.layout) if axis >= 0 and shape(x)[axis] == rows else p.whole(x)

    return first, {name: operand(name, x) for name, x in given.items()}


def _loss(p: Placement, old: Node, given: dict[str, Any]) -> Placed:
    first, local = _rowwise_arguments(p, given, tuple(given))
    if given["reduction"] == _NONE:
        return first._replace(node=p.emit(old.target, *local.values()))
    total = _total(p, p.emit(old.target, *(local | {"reduction": _SUM}).values()))
    count = p.size(math.prod(torch.broadcast_shapes(*(value(given[x]).shape for x in ("self", "target")))))
    return Placed(total if given["reduction"] == _SUM else p.emit(aten.div.Tensor, total, count))


def _likelihood(p: Placement, old: Node, given: dict[str, Any]) -> list[Placed] | None:
    if len(shape(given["self"])) != 2 or any(p.placed[x].axis for x in given.values() if p.is_split(x)):
        return None
    first, local = _rowwise_arguments(p, given, ("self", "target"))
    both = p.emit(old.target, *(local | {"reduction": given["reduction"] and _SUM}).values())
    loss, weight = (p.emit(operator.getitem, both, i) for i in range(2))
    if given["reduction"] == _NONE:
        return [first._replace(node=loss)]
    loss = _total(p, loss)
    return [Placed(loss if given["reduction"] == _SUM else p.emit(aten.div.Tensor, loss, _total(p, weight)))]


def _gradient(p: Placement, old: Node) -> list[Placed]:
    """Each rank differentiates its share of a whole result, and a whole input's gradient is their total."""
    outputs, inputs, seeds, create_graph, _ = old.args
    ends, given = [], []
    for y, seed in zip(outputs, seeds, strict=True):
        if (placed := p.placed[y]).layout:
            ends.append(placed.node)
            given.append(seed and p.split(seed, *placed[1:3]))
        else:
            ends.append(p.emit_on_part(value(y), collectives.share, placed.node))
            given.append(p.whole(seed))
    placements = [p.placed[x] for x in inputs]
    starts = [x.node for x in placements]
    found = p.copied(old, [value(x) for x in starts], old.target, (ends, starts, given, create_graph, []), {})
    results = [x._replace(node=p.emit(operator.getitem, found, i)) for i, x in enumerate(placements)]
    return [x if x.layout else Placed(_total(p, x.node)) for x in results]
