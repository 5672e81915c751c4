"""Operators that make a new run of rows from those of a split value. Each rank does so with its own.

cat([index, loops], 1)   ->   its edges, then its nodes            x.flatten(0, 1)   ->   so many rows for each node
"""

import math

import sympy
import torch

from gnnopt.ir import ids, ops
from gnnopt.ir.program import Node, Program, calls, shape, value
from gnnopt.sharding.placement import Placed, Placement, Times

aten = torch.ops.aten


def spell_out_reshapes(program: Program) -> None:
    """Capture's operators for tables of neighbours, as the reshapes that they are."""
    for node in list(program.graph.nodes):
        with program.replacing(node):
            if (plain := _spelt_out(program, node)) is not None:
                node.replace_all_uses_with(plain)
    program.prune()


def _spelt_out(program: Program, node: Node) -> Node | None:
    emit = program.emit
    if calls(node, ops.rows_first) and len(axes := node.args[1]) > 1:
        moved = emit(aten.permute.default, node.args[0], _first(axes, len(shape(node.args[0]))))
        return emit(aten.flatten.using_ints, moved, 0, len(axes) - 1)
    if calls(node, ops.rows_back) and len(axes := node.args[2]) > 1:
        x, order = node.args[0], _first(axes, len(shape(node)))
        whole = emit(aten.reshape.default, x, [*node.args[1], *shape(x)[1:]])
        return emit(aten.permute.default, whole, [order.index(axis) for axis in range(len(order))])
    if calls(node, ids.flat_ids) and len(node.args[0]) == 1 and value(node.args[0][0]).dtype == torch.int64:
        (index,), (size,), may_be_negative = node.args
        index = emit(ids.wrapped, index, size) if may_be_negative else index
        return emit(aten.flatten.using_ints, emit(ids.within, index, size, "the index"))
    return None


def _first(axes: tuple[int, ...], rank: int) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def regrouped(p: Placement, old: Node, x: Node) -> Placed | None:
    """A reshape that joins the split axis to those round it, or parts them again."""
    _, axis, layout, _ = p.placed[x]
    outer, rows, inner = layout[0] if len(layout) == 1 and isinstance(layout[0], Times) else (1, layout, 1)
    before, length = (sympy.sympify(n) for n in (math.prod(shape(x)[:axis]) * outer, shape(x)[axis]))
    length /= outer * inner
    for place, size in enumerate(shape(old) if 0 not in shape(old) else ()):
        outer = before / math.prod(shape(old)[:place])
        inner = size / (outer * length)
        if outer.is_integer and inner.is_Integer:
            layout = rows if outer == inner == 1 else (Times(outer, rows, int(inner)),)
            sizes = [p.count(layout) if i == place else p.size(n) for i, n in enumerate(value(old).shape)]
            result = p.resized(value(old), place, sizes[place])
            return Placed(p.copied(old, result, aten.reshape.default, (p.numbers(x), sizes), {}), place, layout)
    return None


def concatenation(p: Placement, old: Node, operands: list[Node], axis: int) -> Placed:
    """Whole operands, such as self loops, are split first."""
    layouts = [p.placed[x].layout or p.layout_for(value(x).shape[axis]) for x in operands]
    if not all(layouts):
        p.refuse("this appends rows that are neither one for each node nor one for each edge")
    local, layout = [p.split(x, axis, own) for x, own in zip(operands, layouts, strict=True)], sum(layouts, ())
    result = p.resized(value(old), axis, p.count(layout))
    return Placed(p.copied(old, result, old.target, (local, axis), {}), axis, layout)
