"""Translates a program's operators into region values. An operator can be fused if it has a rule here."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from gnnopt.ir import movement as M
from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain, node_domain
from gnnopt.ir.elementwise import ELEMENTWISE, NotFusable
from gnnopt.ir.program import Node, arguments, calls, is_tensor, shape, value
from gnnopt.ir.rowwise import row_operands
from gnnopt.ir.values import Value

aten = torch.ops.aten

MAX_FUSED_WEIGHT = 512
"""The largest matrix, in elements, that is multiplied inside a kernel; the library GEMM is faster beyond it."""


def streamed(node: Node) -> list[Node] | None:
    """The operands that a kernel would read row by row; None for an operator that has no rows to stream."""
    if calls(node, *ops.GRAPH_OPS):
        return [node.args[1]]
    if calls(node, ops.filled):
        return []
    return [node.args[0]] if calls(node, ops.edge_dropout) else row_operands(node)


def lower(node: Node, domain: Domain, read: Callable[[Node, bool], Value]) -> Value:
    """The value of `node`, whose rows are `domain`. `read(operand, by_row)` gives its operands' values."""
    rows = streamed(node)
    if rows is None:
        raise NotFusable
    if calls(node, ops.filled):
        number = V.const(node.args[3], shape(node)[1:])
        return V.spread(number if value(node).is_floating_point() else V.apply("ne", number, 0), domain)
    if calls(node, *ops.GRAPH_OPS):
        graph, x, side, *rest = node.args
        return _MOVES[node.target](read(x, True), side, node_domain(side, value(graph).bipartite), *rest)

    def operand(x: Node) -> Any:
        if not is_tensor(x):
            raise NotFusable
        return read(x, x in rows)

    out = shape(node)[1:]
    given = arguments(node).values() if hasattr(node.target, "_schema") else node.args
    args: Sequence[Any] = fx.map_arg(tuple(given), operand)
    packet = getattr(node.target, "overloadpacket", node.target)
    if packet in ELEMENTWISE:
        args = [V.reshape(x, x.shape[1:]) if isinstance(x, Value) and len(x.shape) > len(out) else x for x in args]
        if value(node).dtype != torch.bool and packet not in (aten.where, aten.masked_fill):
            args = [as_real(x) if isinstance(x, Value) else x for x in args]
        result = V.expand(ELEMENTWISE[packet](*args), out)
    elif packet in _SHAPED:
        result = V.reshape(_SHAPED[packet](out, *args), out)
    else:
        raise NotFusable
    if (result.kind == "mask") != (value(node).dtype == torch.bool):
        raise NotFusable
    return V.spread(result, domain)


def as_real(x: Value) -> Value:
    return V.where(x, 1, 0) if x.kind == "mask" else x


def _to_nodes(e: Value, side: Any, nodes: Domain, reduce: ops.Reduce) -> Value:
    if reduce not in ("sum", "mean"):
        op = f"edge_{reduce.replace('min', 'max')}"
        best = M.edge_max(e, side, nodes, op) if "max" in reduce else -M.edge_max(-e, side, nodes, op)
        return V.where(M.has_edges(side, nodes), best, 0)
    total = M.edge_sum(e, side, nodes)
    return total if reduce == "sum" else total / V.where(M.has_edges(side, nodes), V.degree(side, nodes), 1)


def _softmax(e: Value, side: Any, nodes: Domain) -> Value:
    weights = V.apply("exp", e - V.detach(M.gather(M.edge_max(e, side, nodes), side)))
    return weights / M.gather(M.edge_sum(weights, side, nodes), side)


def _axis(dim: int, rank: int) -> int:
    """A tensor's dimension as an axis of one row, which has `rank` axes."""
    return dim % (rank + 1) - 1


def _sum(x: Value, dims: Sequence[int]) -> Value:
    axes = {_axis(dim, len(x.shape)) for dim in dims}
    return V.sum_to(as_real(x), tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _norm(out: V.Shape, x: Value, order: float, dims: Sequence[int], *_: Any) -> Value:
    if order == 1:
        return _sum(V.apply("abs", x), dims)
    if order != 2:
        raise NotFusable
    squares = _sum(x * x, dims)
    # torch gives the norm a zero gradient at the origin, where a self loop's distance lies.
    origin = V.apply("eq", squares, 0)
    return V.where(origin, 0, V.apply("sqrt", V.where(origin, 1, squares)))


def _layer_norm(out: V.Shape, x: Value, over: V.Shape, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    if x.domain is not Domain.EDGE:
        raise NotFusable
    dims, count = range(-len(over), 0), math.prod(over)
    x = x - _sum(x, dims) / count
    x = x / V.apply("sqrt", _sum(x * x, dims) / count + eps) * (weight or 1)
    return x if bias is None else x + bias


def _slice(out: V.Shape, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    if step != 1:
        raise NotFusable
    axis = _axis(dim, len(x.shape))
    return V.narrow(x, axis, slice(start, end).indices(x.shape[axis])[0], out[axis])


def _select(out: V.Shape, x: Value, dim: int, index: int) -> Value:
    axis = _axis(dim, len(x.shape))
    return V.narrow(x, axis, index % x.shape[axis], 1)


def _cat(out: V.Shape, parts: Sequence[Value], dim: int) -> Value:
    axis, start, padded = _axis(dim, len(out)), 0, []
    for part in parts:
        padded.append(V.pad(as_real(part), axis, start, out[axis]))
        start += part.shape[axis]
    return functools.reduce(operator.add, padded)


def _stack(out: V.Shape, parts: Sequence[Value], dim: int) -> Value:
    axis = _axis(dim, len(out))
    return _cat(out, [V.reshape(part, (*out[:axis], 1, *out[axis + 1 :])) for part in parts], dim)


def _transpose(out: V.Shape, x: Value, first: int, second: int) -> Value:
    order = list(range(len(out)))
    a, b = _axis(first, len(out)), _axis(second, len(out))
    order[a], order[b] = b, a
    return V.permute(x, order)


def _matmul(out: V.Shape, x: Value, w: Value) -> Value:
    if x.domain is not Domain.EDGE or (w.domain is Domain.NONE and w.size > MAX_FUSED_WEIGHT):
        raise NotFusable
    if len(w.shape) == 1:
        return _sum(x * w, [-1])
    if w.shape[-1] < w.shape[-2]:
        # Keep the longer axis innermost, where the vector lanes are.
        w = _transpose(w.shape, w, -1, -2)
        return _sum(V.reshape(x, (*x.shape[:-1], 1, x.shape[-1])) * _per_matrix_row(w), [-1])
    return _sum(V.reshape(x, (*x.shape, 1)) * _per_matrix_row(w), [-2])


def _per_matrix_row(w: Value) -> Value:
    return w if len(w.shape) == 2 else V.reshape(w, (*w.shape[:-2], 1, *w.shape[-2:]))


def _linear(out: V.Shape, x: Value, w: Value, bias: Value | None) -> Value:
    product = V.reshape(_matmul(out, x, V.permute(w, range(len(w.shape))[::-1])), out)
    return product if bias is None else product + bias


def _dropout(out: V.Shape, e: Value, p: float, seed: Value) -> Value:
    return e * V.where(M.survives(seed, out, ops.dropout_threshold(p)), ops.dropout_scale(p), 0)


def _cast(out: V.Shape, x: Value, dtype: torch.dtype | None, layout: Any, device: Any, *_: Any) -> Value:
    if layout not in (None, torch.strided):
        raise NotFusable
    return x if dtype in (None, torch.bool) else as_real(x)


_MOVES: dict[Any, Callable[..., Value]] = {
    ops.to_edges: lambda x, side, nodes: M.gather(x, side),
    ops.to_nodes: _to_nodes,
    ops.edge_softmax: _softmax,
}

# Each rule takes the shape of a result row and then the operator's arguments in schema order.
_SHAPED: dict[Any, Callable[..., Value]] = {
    ops.reshape_rows: lambda out, x, _: x,
    ops.expand_rows: lambda out, x, _: V.expand(x, out),
    ops.edge_dropout: _dropout,
    aten.alias: lambda out, x: x,
    aten.clone: lambda out, x, _: x,
    aten.detach: lambda out, x: V.detach(x),
    aten._to_copy: _cast,
    aten.zeros_like: lambda out, *_: V.const(0, out),
    aten.ones_like: lambda out, *_: V.const(1, out),
    aten.full_like: lambda out, x, number, *_: V.const(number, out),
    aten.sum: lambda out, x, dims, *_: _sum(x, dims),
    aten.mean: lambda out, x, dims, *_: _sum(x, dims) / (x.size // math.prod(out)),
    aten.linalg_vector_norm: _norm,
    aten.layer_norm: _layer_norm,
    aten.slice: _slice,
    aten.select: _select,
    aten.cat: _cat,
    aten.stack: _stack,
    aten.transpose: _transpose,
    aten.permute: lambda out, x, dims: V.permute(x, [_axis(dim, len(out)) for dim in dims[1:]]),
    aten.matmul: _matmul,
    aten.bmm: _matmul,
    aten.linear: _linear,
}
