"""Operators that copy, rearrange or fill, and compute nothing."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from gnnopt.compat import operators as private
from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.program import Node, shape
from gnnopt.ir.registry.entry import NotFusable, Role, as_real, first_operand, register, row_axis, unless_along_rows
from gnnopt.ir.values import Value

aten = torch.ops.aten


def _slice(out: V.Shape, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    if step != 1:
        raise NotFusable
    axis = row_axis(dim, len(x.shape))
    return V.narrow(x, axis, slice(start, end).indices(x.shape[axis])[0], out[axis])


def _select(out: V.Shape, x: Value, dim: int, index: int) -> Value:
    axis = row_axis(dim, len(x.shape))
    return V.narrow(x, axis, index % x.shape[axis], 1)


def _cat(out: V.Shape, parts: Sequence[Value], dim: int) -> Value:
    axis, start, padded = row_axis(dim, len(out)), 0, []
    for part in parts:
        padded.append(V.pad(as_real(part), axis, start, out[axis]))
        start += part.shape[axis]
    return functools.reduce(operator.add, padded)


def _stack(out: V.Shape, parts: Sequence[Value], dim: int) -> Value:
    axis = row_axis(dim, len(out))
    return _cat(out, [V.reshape(part, (*out[:axis], 1, *out[axis + 1 :])) for part in parts], dim)


def transposed(out: V.Shape, x: Value, first: int, second: int) -> Value:
    order = list(range(len(out)))
    a, b = row_axis(first, len(out)), row_axis(second, len(out))
    order[a], order[b] = b, a
    return V.permute(x, order)


def _cast(out: V.Shape, x: Value, dtype: torch.dtype | None, layout: Any, device: Any, *_: Any) -> Value:
    if layout not in (None, torch.strided):
        raise NotFusable
    return x if dtype in (None, torch.bool) else as_real(x)


def _keeps_rows_first(node: Node) -> list[Node]:
    return [node.args[0]] if node.args[1][0] % len(shape(node)) == 0 else []


def _permute(out: V.Shape, x: Value, dims: Sequence[int]) -> Value:
    return V.permute(x, [row_axis(dim, len(out)) for dim in dims[1:]])


_copy = functools.partial(register, rows=first_operand, linear_in=(0,))
_copy(ops.reshape_rows, aten.alias.default, role=Role.ROW_VIEW, lower=lambda out, x, *_: x)
_copy(aten.detach.default, role=Role.ROW_VIEW, lower=lambda out, x: V.detach(x))
_copy(ops.expand_rows, role=Role.ROW_VIEW, only_repeats=True, lower=lambda out, x, _: V.expand(x, out))
_copy(aten.clone.default, lower=lambda out, x, _: x)
_copy(private.to_copy.default, lower=_cast)

register(aten.slice.Tensor, rows=unless_along_rows("dim"), linear_in=(0,), lower=_slice)
register(aten.select.int, rows=unless_along_rows("dim"), linear_in=(0,), lower=_select)
register(aten.cat.default, rows=unless_along_rows("dim", of_result=True), linear_in=(0,), lower=_cat)
register(aten.stack.default, rows=unless_along_rows("dim", of_result=True), lower=_stack)
register(aten.transpose.int, rows=unless_along_rows("dim0", "dim1"), lower=transposed)
register(aten.permute.default, rows=_keeps_rows_first, lower=_permute)

register(aten.view.default, private.unsafe_view.default, aten.unsqueeze.default, aten.squeeze, role=Role.RESHAPE)
register(aten.split, aten.split_with_sizes, aten.unbind, role=Role.SPLIT)

_fill_like = functools.partial(register, rows=first_operand, only_repeats=True)
_fill_like(aten.zeros_like.default, fill=0, lower=lambda out, *_: V.const(0, out))
_fill_like(aten.ones_like.default, fill=1, lower=lambda out, *_: V.const(1, out))
_fill_like(aten.full_like.default, lower=lambda out, x, number, *_: V.const(number, out))
register(aten.zeros, aten.new_zeros, aten.zero_, fill=0)
register(aten.ones, aten.new_ones, fill=1)
register(aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default, is_uninitialised=True)
