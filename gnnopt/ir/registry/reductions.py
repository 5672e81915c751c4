"""Operators that work along some axes of a row."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gnnopt.compat import operators as private
from gnnopt.ir import values as V
from gnnopt.ir.program import Node, shape
from gnnopt.ir.registry.entry import NotFusable, as_real, register, row_axis, unless_along_rows
from gnnopt.ir.values import Op, Value

aten = torch.ops.aten


def sum_over(x: Value, dims: Sequence[int]) -> Value:
    axes = {row_axis(dim, len(x.shape)) for dim in dims}
    return V.sum_to(as_real(x), tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _norm(out: V.Shape, x: Value, order: float, dims: Sequence[int], *_: Any) -> Value:
    if order == 1:
        return sum_over(V.apply(Op.ABS, x), dims)
    if order != 2:
        raise NotFusable
    squares = sum_over(x * x, dims)
    # torch gives the norm a zero gradient at the origin, where a self loop's distance lies.
    origin = V.apply(Op.EQ, squares, 0)
    return V.where(origin, 0, V.apply(Op.SQRT, V.where(origin, 1, squares)))


def _layer_norm(out: V.Shape, x: Value, over: V.Shape, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    dims, count = range(-len(over), 0), math.prod(over)
    x = x - sum_over(x, dims) / count
    x = x / V.apply(Op.SQRT, sum_over(x * x, dims) / count + eps) * (weight or 1)
    return x if bias is None else x + bias


def _normalises_within_rows(node: Node) -> list[Node]:
    return [node.args[0]] if len(node.args[1]) < len(shape(node)) else []


_ALONG_DIM = unless_along_rows("dim")

register(
    aten.sum.dim_IntList,
    rows=_ALONG_DIM,
    linear_in=(0,),
    reduces="sum",
    lower=lambda out, x, dims, *_: sum_over(x, dims),
)
register(
    aten.mean.dim,
    rows=_ALONG_DIM,
    reduces="mean",
    lower=lambda out, x, dims, *_: sum_over(x, dims) / (x.size // math.prod(out)),
)
register(aten.amax.default, rows=_ALONG_DIM, reduces="amax")
register(aten.amin.default, rows=_ALONG_DIM, reduces="amin")
register(aten.linalg_vector_norm.default, rows=_ALONG_DIM, lower=_norm)
register(aten.layer_norm.default, rows=_normalises_within_rows, lower=_layer_norm)
register(private.softmax.default, private.log_softmax.default, aten.logsumexp.default, rows=_ALONG_DIM)
register(aten.var.correction, aten.std.correction, aten.prod.dim_int, aten.cumsum.default, rows=_ALONG_DIM)
register(aten.glu.default, aten.linalg_cross.default, rows=_ALONG_DIM)
