"""Rewrites gathers by a table of ids, and gathers and scatters along a later axis, to work on whole rows."""

import math
from typing import Any

import torch

from gnnopt.frontends.indexing.accesses import Access, fill_of, match, may_count_from_the_end
from gnnopt.frontends.layouts.rows import Layout, Rows, layout_of, unspread
from gnnopt.frontends.layouts.sinking import regrouped
from gnnopt.ir import ids, ops
from gnnopt.ir.program import Node, arguments, calls, extent, has_effect, is_static, is_tensor, shape, value
from gnnopt.ir.registry import Role, has_role

aten = torch.ops.aten


class Gathers:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.emit = rows, rows.program.emit
        self._on_edges: set[Node] = set()
        """The values that are computed from gathered rows, and still have those rows."""

    def rewrite(self, node: Node) -> Node | None:
        if not is_tensor(node) or has_effect(node):
            return None
        if (access := match(node)) and access.axis:
            return self._along_later_axis(access)
        if (access and access.messages is None) or any(
            x in self._on_edges and shape(x)[:1] == shape(node)[:1] for x in node.all_input_nodes
        ):
            self._on_edges.add(node)
        elif has_role(node, Role.RESHAPE) and node.args[0] in self._on_edges:
            return self._split(node, node.args[0])
        if access or not value(node).is_floating_point():
            return None
        if calls(node, aten.index.Tensor):
            return self._indexed(node, *node.args)
        if calls(node, aten.embedding.default) and list(arguments(node).values())[2:] == [-1, False, False]:
            return self._indexed(node, node.args[0], [node.args[1]]) if len(shape(node)) > 2 else None
        return self._by_element(node, *node.args[:3]) if calls(node, aten.gather.default) and not node.kwargs else None

    def _along_later_axis(self, access: Access) -> Node:
        node, axes = access.node, (access.axis,)
        for axis, size in enumerate(value(access.rows).shape):
            if axis != access.axis:
                int(size)  # Kernels are specialised on widths.
        layout = Layout(axes, (value(node).shape[access.axis],), access.messages is None)
        rows = self.rows.first(access.rows, axes)
        if access.messages is None and may_count_from_the_end(node):
            return self.rows.back(self.emit(aten.index.Tensor, rows, [access.ids]), layout, node)
        if access.messages is None:
            return self.rows.back(self.emit(aten.index_select.default, rows, 0, access.ids), layout, node)
        rows, messages = self._keeping_fill(access.rows, rows), self.rows.first(access.messages, axes)
        if may_count_from_the_end(node):
            return self.rows.back(self.emit(aten.index_put.default, rows, [access.ids], messages, True), layout, node)
        result = self.emit(ops.scatter_rows, rows, access.ids, messages, access.reduce, access.include_self)
        return self.rows.back(result, layout, node)

    def _keeping_fill(self, x: Node, flat: Node) -> Node:
        if (number := fill_of(x)) is None:
            return flat
        options = {"dtype": value(x).dtype, "device": value(x).device}
        return self.emit(aten.full.default, self.rows.sizes(value(flat).shape), number, **options)

    def _split(self, node: Node, x: Node) -> Node | None:
        """x[ids].view(N, k, -1)"""
        layout = regrouped(x, Layout((0,), (value(x).shape[0],)), node)
        if layout is None or not self.rows.fits(node, layout):
            return None
        row = tuple(size for axis, size in enumerate(shape(node)) if axis not in layout.axes)
        return self.rows.back(self.emit(ops.reshape_rows, x, row), layout, node)

    def _gathered(self, node: Node, x: Node, axes: tuple[int, ...], indices: list[Node], layout: Layout) -> Node | None:
        """Row i of the result is the row of `x` that element i of the indices names, along those axes."""
        if not self.rows.fits(node, layout) or not layout.axes:
            return None
        counts = self.rows.sizes([value(x).shape[axis] for axis in axes])
        places = self.emit(ids.flat_ids, indices, counts, calls(node, aten.index.Tensor))
        flat = self.emit(aten.index_select.default, self.rows.first(x, axes), 0, places)
        row = tuple(size for axis, size in enumerate(shape(node)) if axis not in layout.axes)
        return self.rows.back(flat if shape(flat)[1:] == row else self.emit(ops.reshape_rows, flat, row), layout, node)

    @staticmethod
    def _layout(node: Node, axes: Any) -> Layout:
        kept = tuple(axis for axis in axes if shape(node)[axis] != 1)
        return Layout(kept, tuple(value(node).shape[axis] for axis in kept))

    def _indexed(self, node: Node, x: Node, indices: list[Node | None]) -> Node | None:
        """x[table] and x[batch, table]"""
        axes = tuple(axis for axis, index in enumerate(indices) if index is not None)
        given = [index for index in indices if index is not None]
        rank = len(shape(node)) - len(shape(x)) + len(axes)
        # Picking single numbers, as in `scores[arange(n), labels]`, passes no message.
        if rank < 2 and math.prod(shape(node)[1:]) == 1:
            return None
        if rank > 1:
            _fix_widths(x, axes)
        # The indices' axes come first if a slice lies between two of them.
        first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        return self._gathered(node, x, axes, given, self._layout(node, range(first, first + rank)))

    def _by_element(self, node: Node, x: Node, dim: int, index: Node) -> Node | None:
        """x.gather(1, table[..., None].expand(-1, -1, width)), where `x` too may be expanded."""
        table, source, dim = unspread(index), unspread(x), dim % len(shape(x))
        if any(a != b for axis, (a, b) in enumerate(zip(shape(x), shape(index), strict=True)) if axis != dim):
            return None
        varying = [axis for axis, size in enumerate(shape(table)) if size != 1]
        within = [axis for axis in range(len(shape(x))) if axis not in varying]
        if dim not in varying or shape(source)[dim] != shape(x)[dim] or layout_of(table):
            return None
        if len(varying) > 1:
            _fix_widths(x, tuple(varying))
        row = tuple(shape(source)[axis] for axis in within)
        if not is_static(row) or math.prod(row) == 1 or row != tuple(shape(x)[axis] for axis in within):
            return None
        axes = tuple(axis for axis in varying if axis == dim or shape(source)[axis] != 1)
        indices = [table if axis == dim else self._coordinates(table, axis) for axis in axes]
        return self._gathered(node, source, axes, indices, self._layout(node, varying))

    def _coordinates(self, table: Node, axis: int) -> Node:
        (count,) = self.rows.sizes([value(table).shape[axis]])
        steps = self.emit(aten.arange.default, count, device=value(table).device)
        return self.emit(
            aten.reshape.default, steps, [-1 if other == axis else 1 for other in range(len(shape(table)))]
        )


def _fix_widths(x: Node, indexed: tuple[int, ...]) -> None:
    """Kernels are specialised on widths. The first axis is none, and neither is a dense adjacency's other side."""
    counts = {shape(x)[axis] for axis in (0, *indexed)}
    for size in value(x).shape:
        if extent(size) not in counts:
            int(size)
