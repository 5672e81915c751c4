"""f(rows_back(a), b) -> rows_back(f'(a, rows_first(b))), where f' is f with its axes renamed."""

import math
import operator
import string
from typing import Any

import torch
from torch import fx

from gnnopt.compat.operators import schema_of
from gnnopt.frontends.canonical import part_as_slice
from gnnopt.frontends.layouts.reductions import over_rows
from gnnopt.frontends.layouts.rows import Layout, Rows, layout_of
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, arguments, calls, has_effect, is_tensor, op_name, shape, value
from gnnopt.ir.registry import Role, entry_of, has_role
from gnnopt.ir.registry.entry import first_operand
from gnnopt.ir.rowwise import is_pointwise, row_operands

aten = torch.ops.aten

_MAX_GROWN_ROW = 4096
"""Beyond this, an operator that widens a row is taken to pair all nodes, and stays as it is."""


def regrouped(x: Node, layout: Layout, result: Node) -> Layout | None:
    """The layout of a reshaping of `x`, if it merges and splits the axes of rows only among themselves."""
    if list(layout.axes) != sorted(layout.axes):
        return None
    runs: list[list[Any]] = []
    for axis, size in enumerate(shape(x)):
        if size != 1 and runs and runs[-1][0] == (axis in layout.axes):
            runs[-1][1] *= size
        elif size != 1:
            runs.append([axis in layout.axes, size])
    axes, product = [], 1
    for axis, size in enumerate(shape(result)):
        if size != 1 and runs:
            axes += [axis] * runs[0][0]
            if (product := product * size) == runs[0][1]:
                runs, product = runs[1:], 1
    return (
        None if runs or not axes else Layout(tuple(axes), tuple(value(result).shape[x] for x in axes), layout.on_edges)
    )


def _row(node: Node, layout: Layout) -> tuple[Any, ...]:
    return tuple(size for axis, size in enumerate(shape(node)) if axis not in layout.axes)


class Sinking:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.emit = rows, rows.program.emit

    def rewrite(self, node: Node) -> Node | None:
        """For an operator that has a `rows_back` among its operands."""
        x = max(node.all_input_nodes, key=lambda x: len(layout.axes) if (layout := layout_of(x)) else 0)
        layout = layout_of(x)
        assert layout is not None
        if "batch_norm" in op_name(node) and x is node.args[0] and 1 not in layout.axes:
            self._batch_norm(node, x, layout)
        elif calls(node, aten.dropout.default) and layout.on_edges and value(x).is_contiguous():
            self._dropout(node, x, layout)
        if not is_tensor(node) or has_effect(node):
            return None
        found = self._sunk(node, x, layout)
        return found and self.rows.back(*found, node)

    def rewrite_part(self, node: Node) -> Node | None:
        """For one result of such an operator."""
        whole = node.args[0] if calls(node, operator.getitem) else None
        if whole is None or not whole.args or not (layout := layout_of(whole.args[0])):
            return None
        if calls(whole, aten.max.dim, aten.min.dim) and node.args[1] == 0:
            found = over_rows(self.rows, whole, node, layout)
            return found and self.rows.back(*found, node)
        part = part_as_slice(self.rows.program, *node.args)
        return part and self.rewrite(part)

    def _sunk(self, node: Node, x: Node, layout: Layout) -> tuple[Node, Layout] | None:
        if is_pointwise(node):
            return self._pointwise(node, x, layout.shifted(len(shape(node)) - len(shape(x))))
        if has_role(node, Role.RESHAPE):
            return self._reshaped(node, x, layout)
        if calls(node, aten.permute.default, aten.transpose.int, aten.t.default):
            return self._permuted(node, x, layout)
        if calls(node, aten.convolution.default) and x is node.args[0]:
            return self._convolution(node, x, layout)
        if calls(node, aten.linear.default, aten.layer_norm.default) or (
            calls(node, aten.matmul.default) and len(shape(node.args[1])) <= 2 and x is not node.args[1]
        ):
            count = len(node.args[1]) if calls(node, aten.layer_norm.default) else 1
            is_within = x is node.args[0] and max(layout.axes) < len(shape(x)) - count and self.rows.fits(node, layout)
            return (self.emit(node.target, x.args[0], *node.args[1:]), layout) if is_within else None
        if calls(node, ops.contract, aten.matmul.default, aten.bmm.default):
            return self._contraction(node, x, layout)
        if not schema_of(node.target):
            return None
        if entry_of(node.target).rows is first_operand or (calls(node, aten.slice.Tensor) and shape(x) == shape(node)):
            kwargs = {name: given for name, given in node.kwargs.items() if name != "memory_format"}
            is_slice = calls(node, aten.slice.Tensor)
            return x.args[0] if is_slice else self.emit(node.target, x.args[0], *node.args[1:], **kwargs), layout
        return over_rows(self.rows, node, node, layout) or self._within_rows(node, x, layout)

    def _pointwise(self, node: Node, x: Node, layout: Layout) -> tuple[Node, Layout] | None:
        if not self.rows.fits(node, layout):
            return None
        if math.prod(_row(node, layout)) > max(math.prod(shape(x.args[0])[1:]), _MAX_GROWN_ROW):
            return None

        def operand(y: Node) -> Node:
            return self.rows.broadcast(y, layout, len(shape(node))) if is_tensor(y) and shape(y) else y

        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        flat, row = self.emit(node.target, *args, **kwargs), _row(node, layout)
        return flat if shape(flat)[1:] == row else self.emit(ops.expand_rows, flat, row), layout

    def _reshaped(self, node: Node, x: Node, layout: Layout) -> tuple[Node, Layout] | None:
        old, new = ([axis for axis, size in enumerate(shape(y)) if size != 1] for y in (x, node))
        if [shape(x)[axis] for axis in old] == [shape(node)[axis] for axis in new] and set(layout.axes) <= set(old):
            found: Layout | None = layout._replace(axes=tuple(new[old.index(axis)] for axis in layout.axes))
        else:
            found = regrouped(x, layout, node)
        if found is None or not self.rows.fits(node, found):
            return None
        return self.emit(ops.reshape_rows, x.args[0], _row(node, found)), found

    def _permuted(self, node: Node, x: Node, layout: Layout) -> tuple[Node, Layout]:
        rank = len(shape(x))
        order = [axis % rank for axis in node.args[1]] if calls(node, aten.permute.default) else list(range(rank))
        if not calls(node, aten.permute.default):
            a, b = node.args[1:] or (0, -1)
            order[a], order[b] = order[b], order[a]
        within = [0] + [layout.place(axis) for axis in order if axis not in layout.axes]
        flat = x.args[0] if within == sorted(within) else self.emit(aten.permute.default, x.args[0], within)
        return flat, layout._replace(axes=tuple(order.index(axis) for axis in layout.axes))

    def _moved(self, flat: Node, source: int, target: int) -> Node:
        order = list(range(len(shape(flat))))
        order.insert(target % len(order), order.pop(source))
        return flat if order == sorted(order) else self.emit(aten.permute.default, flat, order)

    def _convolution(self, node: Node, x: Node, layout: Layout) -> tuple[Node, Layout] | None:
        """One of size 1 is a linear layer over the channels."""
        _, weight, bias, stride, padding, _, is_transposed, _, groups = node.args
        if {*shape(weight)[2:], *stride, groups} != {1} or any(padding) or is_transposed or 1 in layout.axes:
            return None
        matrix = self.emit(aten.reshape.default, weight, shape(weight)[:2])
        flat = self.emit(aten.linear.default, self._moved(x.args[0], layout.place(1), -1), matrix, bias)
        return self._moved(flat, -1, layout.place(1)), layout

    def _in_place_of(self, node: Node, flat: Node, result: Node, restore: Any) -> None:
        """An operator with an effect keeps its place, and is given the flat operand."""
        node.update_arg(0, flat)
        with self.rows.program.graph.inserting_before(result.next):
            users, before = list(result.users), self.emit(aten.alias.default, result)
            info(node).value = self.rows.program.evaluate(node)
            info(result).value = value(node) if result is node else value(node)[0]
            back = restore(result, before)
        for user in users:
            user.replace_input_with(result, back)

    def _batch_norm(self, node: Node, x: Node, layout: Layout) -> None:
        channel = layout.place(1)
        for result in [user for user in node.users if user.args[1] == 0]:
            self._in_place_of(
                node,
                self._moved(x.args[0], channel, 1),
                result,
                lambda flat, like: self.rows.back(self._moved(flat, 1, channel), layout, like),
            )

    def _dropout(self, node: Node, x: Node, layout: Layout) -> None:
        if layout.axes == tuple(range(len(layout.axes))):
            self._in_place_of(node, x.args[0], node, lambda flat, like: self.rows.back(flat, layout, like))

    def _within_rows(self, node: Node, x: Node, layout: Layout) -> tuple[Node, Layout] | None:
        """An operator along other axes, which its argument `dim` names."""
        given, rank = arguments(node), max(len(shape(x)), len(shape(node)))
        if given.get("dim") is None or not entry_of(node.target).rows:
            return None
        dims = [dim % rank for dim in (given["dim"] if isinstance(given["dim"], list | tuple) else [given["dim"]])]
        is_growing, after = len(shape(node)) > len(shape(x)), layout
        if is_growing:
            after = layout._replace(axes=tuple(axis + (axis >= dims[0]) for axis in layout.axes))
        elif len(shape(node)) < rank:
            after = layout._replace(axes=tuple(axis - sum(dim < axis for dim in dims) for axis in layout.axes))
        named = after if is_growing else layout
        operands = [y for y in node.all_input_nodes if is_tensor(y)]
        if not dims or set(dims) & set(named.axes) or not self.rows.fits(node, after):
            return None
        if not all(len(shape(y)) == len(shape(x)) and self.rows.fits(y, layout) for y in operands):
            return None
        places = [named.place(dim) for dim in dims]
        given["dim"] = places if isinstance(given["dim"], list | tuple) else places[0]
        given = dict(fx.map_arg(given, lambda y: self.rows.whole(y, layout) if is_tensor(y) else y))
        keywords = {y.name: given.pop(y.name) for y in schema_of(node.target).arguments if y.kwarg_only}
        flat = self.emit(
            node.target, *given.values(), **{k: y for k, y in keywords.items() if k in node.kwargs or k == "dim"}
        )
        return (flat, after) if row_operands(flat) else None

    def _contraction(self, node: Node, x: Node, layout: Layout) -> tuple[Node, Layout] | None:
        """The axes of rows become one, and a sum over some of them a reduction."""
        if not (spelt := _equation(node)):
            return None
        names, wanted, operands = spelt
        letters = [names[operands.index(x)][axis] for axis in layout.axes]
        row = next(letter for letter in string.ascii_letters if letter not in "".join(names))
        sizes = {a: n for y, own in zip(operands, names, strict=True) for a, n in zip(own, shape(y), strict=True)}
        rest = "".join(letter for letter in wanted if letter not in letters)
        if not all(isinstance(n, int) for a, n in sizes.items() if a not in letters):
            return None
        if math.prod(sizes[a] for a in rest) > max(math.prod(shape(x.args[0])[1:]), _MAX_GROWN_ROW):
            return None
        if not (kept := [i for i, letter in enumerate(letters) if letter in wanted]):
            return None
        flats, terms = [], []
        for y, own in zip(operands, names, strict=True):
            having = [i for i, letter in enumerate(letters) if letter in own]
            flat = self.rows.first(y, tuple(own.index(letters[i]) for i in having)) if having else y
            if 0 < len(having) < len(letters):
                places = self.rows.kept_ids(layout, [layout.axes[i] for i in having], value(y).device)
                flat = self.emit(aten.index_select.default, flat, 0, places)
            flats.append(flat)
            terms.append(row * bool(having) + "".join(letter for letter in own if letter not in letters))
        flat = self.emit(ops.contract, f"{','.join(terms)}->{row}{rest}", *flats)
        is_whole = len(kept) == len(letters)
        after = Layout(
            tuple(wanted.index(letters[i]) for i in kept),
            tuple(layout.sizes[i] for i in kept),
            layout.on_edges and is_whole,
        )
        return flat if is_whole else self.rows.reduced(flat, layout, [layout.axes[i] for i in kept], "sum"), after


def _equation(node: Node) -> tuple[list[str], str, list[Node]] | None:
    """The names of the operands' axes and of the result's, and the operands."""
    if calls(node, ops.contract):
        given, wanted = node.args[0].split("->")
        return given.split(","), wanted, list(node.args[1:])
    a, b = node.args
    if len(shape(a)) < 2 or shape(a)[:-2] != shape(b)[:-2] or len(shape(a)) != len(shape(b)):
        return None
    batch = string.ascii_uppercase[: len(shape(a)) - 2]
    return [f"{batch}ik", f"{batch}kj"], f"{batch}ij", [a, b]
