"""Moves between a tensor as the model has it and the same numbers with one axis of rows, which comes first."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gnnopt.capture.recorder import Recorder
from gnnopt.compat.symbols import example_of
from gnnopt.ir import ids, ops
from gnnopt.ir.ops import rows_back, rows_first
from gnnopt.ir.program import Node, Program, calls, extent, has_effect, shape, value
from gnnopt.ir.registry import Role, has_role

aten = torch.ops.aten

Axes = tuple[int, ...]


class Layout(NamedTuple):
    """Which axes of a tensor make up its rows, outermost first."""

    axes: Axes
    sizes: tuple[Any, ...]
    on_edges: bool = True

    def shifted(self, offset: int) -> "Layout":
        return self._replace(axes=tuple(axis + offset for axis in self.axes))

    def place(self, axis: int) -> int:
        """Where one of the other axes is when the rows are first."""
        return 1 + axis - sum(other < axis for other in self.axes)


def layout_of(node: Node) -> Layout | None:
    if not calls(node, rows_back):
        return None
    return Layout(node.args[2], tuple(value(node).shape[axis] for axis in node.args[2]), node.args[4])


def unspread(x: Node) -> Node:
    """What is left without the operators that only repeat it along axes of length one."""
    while not has_effect(x):
        source = x.args[0] if calls(x, aten.expand.default, aten.repeat.default, aten.clone.default) else None
        if source is None or len(shape(source)) != len(shape(x)):
            break
        if any(old not in (1, new) for old, new in zip(shape(source), shape(x), strict=True)):
            break
        if calls(x, aten.clone.default) and unspread(source) is source:
            break
        x = source
    return x


class Rows(NamedTuple):
    program: Program
    recorder: Recorder

    def sizes(self, sizes: Sequence[Any]) -> list[Any]:
        return [self.recorder.node(size) for size in sizes]

    def back(self, x: Node, layout: Layout, like: Node) -> Node:
        """`x` laid out as `like` is."""
        if layout.axes == (0,) and value(like).is_contiguous():
            return x
        strides = [example_of(step) for step in value(like).stride()]
        order = tuple(sorted(range(len(strides)), key=lambda axis: (strides[axis] != 0, -strides[axis])))
        order = tuple(range(len(order))) if value(like).is_contiguous() else order
        return self.program.emit(rows_back, x, self.sizes(layout.sizes), layout.axes, order, layout.on_edges)

    def kept_ids(self, layout: Layout, kept: Sequence[int], device: torch.device) -> Node:
        return self.program.emit(ids.kept_ids, self.sizes(layout.sizes), [layout.axes.index(x) for x in kept], device)

    def reduced(self, flat: Node, layout: Layout, kept: Sequence[int], reduce: str) -> Node:
        """One row for each place along the `kept` axes."""
        count = math.prod(layout.sizes[layout.axes.index(axis)] for axis in kept)
        dtype, device = value(flat).dtype, value(flat).device
        start = self.program.emit(aten.zeros.default, self.sizes([count, *shape(flat)[1:]]), dtype=dtype, device=device)
        return self.program.emit(ops.scatter_rows, start, self.kept_ids(layout, kept, device), flat, reduce, False)

    def first(self, x: Node, axes: Axes) -> Node:
        """`x` with those axes as its rows."""
        sizes = shape(x)
        row = tuple(size for axis, size in enumerate(sizes) if axis not in axes)
        if (layout := layout_of(x)) and layout.axes == axes:
            return x.args[0]
        if has_role(x, Role.RESHAPE) and not has_effect(x) and 1 not in (sizes[axis] for axis in axes):
            old, new = ([axis for axis, size in enumerate(y) if size != 1] for y in (shape(x.args[0]), sizes))
            if [shape(x.args[0])[axis] for axis in old] == [sizes[axis] for axis in new]:
                flat = self.first(x.args[0], tuple(old[new.index(axis)] for axis in axes))
                return flat if shape(flat)[1:] == row else self.program.emit(ops.reshape_rows, flat, row)
        return x if axes == (0,) else self.program.emit(rows_first, x, axes)

    def broadcast(self, x: Node, layout: Layout, rank: int) -> Node:
        """An operand of a tensor of that rank and layout. It has all its rows, or just one that they share."""
        emit, source, missing = self.program.emit, unspread(x), rank - len(shape(x))
        sizes = (1,) * missing + shape(source)
        row = tuple(size for axis, size in enumerate(sizes) if axis not in layout.axes)
        if not (kept := [axis for axis in layout.axes if sizes[axis] != 1]):
            return (
                emit(aten.reshape.default, source, row)
                if row != shape(source)[len(shape(source)) - len(row) :] or len(shape(source)) > len(row)
                else source
            )
        flat = self.first(source, tuple(axis - missing for axis in kept))
        if shape(flat)[1:] != row:
            flat = emit(ops.reshape_rows, flat, row)
        if len(kept) == len(layout.axes):
            return flat
        return emit(aten.index_select.default, flat, 0, self.kept_ids(layout, kept, value(x).device))

    def whole(self, x: Node, layout: Layout) -> Node:
        """An operand that has the layout's rows, with every number written out."""
        row = tuple(size for axis, size in enumerate(shape(x)) if axis not in layout.axes)
        if all(shape(unspread(x))[axis] == 1 for axis in layout.axes):
            return self.first(x, layout.axes)
        flat = self.broadcast(x, layout, len(shape(x)))
        return flat if shape(flat)[1:] == row else self.program.emit(ops.expand_rows, flat, row)

    def fits(self, x: Node, layout: Layout) -> bool:
        """Whether `x` has those rows, and a fixed shape within each."""
        sizes = shape(x)
        has_rows = all(sizes[axis] == extent(size) for axis, size in zip(layout.axes, layout.sizes, strict=True))
        return has_rows and all(isinstance(size, int) for axis, size in enumerate(sizes) if axis not in layout.axes)
