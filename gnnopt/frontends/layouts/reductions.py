"""An operator along some of the axes of rows, such as a table's neighbours, as reductions by the other axes."""

import torch

from gnnopt.compat import operators as private
from gnnopt.frontends.layouts.rows import Layout, Rows
from gnnopt.ir import ops
from gnnopt.ir.program import Node, arguments, calls, op_name, shape, value
from gnnopt.ir.registry import entry_of

aten = torch.ops.aten

_SOFTMAXES = (private.softmax.default, private.log_softmax.default)


def over_rows(rows: Rows, node: Node, result: Node, layout: Layout) -> tuple[Node, Layout] | None:
    """`result` is the node, or its first result."""
    emit, given, x = rows.program.emit, arguments(node), node.args[0]
    reduce = f"first_{op_name(node)}" if node is not result else entry_of(node.target).reduces
    if not (reduce or calls(node, *_SOFTMAXES)) or (not given["dim"] and given["dim"] != 0):
        return None
    dims = [dim % len(shape(x)) for dim in ([given["dim"]] if isinstance(given["dim"], int) else given["dim"])]
    kept, within = [axis for axis in layout.axes if axis not in dims], [dim for dim in dims if dim not in layout.axes]
    if len(kept) in (0, len(layout.axes)) or not value(x).is_floating_point() or value(result).dtype != value(x).dtype:
        return None
    flat = x.args[0]
    if reduce is None:

        def of_group(y: Node, how: str) -> Node:
            places = rows.kept_ids(layout, kept, value(x).device)
            return emit(aten.index_select.default, rows.reduced(y, layout, kept, how), 0, places)

        shifted = emit(aten.sub.Tensor, flat, of_group(emit(aten.detach.default, flat), "amax"))
        total = of_group(weights := emit(aten.exp.default, shifted), "sum")
        if calls(node, private.softmax.default):
            return emit(aten.div.Tensor, weights, total), layout
        return emit(aten.sub.Tensor, shifted, emit(aten.log.default, total)), layout
    if (within and reduce not in ("sum", "mean")) or 0 in [shape(x)[dim] for dim in dims]:
        return None
    for dim in dims:
        rows.recorder.sizes.require_several(value(x).shape[dim])
    flat = emit(node.target, flat, [layout.place(dim) for dim in within]) if within else flat
    axes = kept if given["keepdim"] else [axis - sum(dim < axis for dim in dims) for axis in kept]
    after = Layout(tuple(axes), tuple(value(x).shape[axis] for axis in kept), on_edges=False)
    row = tuple(size for axis, size in enumerate(shape(result)) if axis not in axes)
    flat = rows.reduced(flat, layout, kept, reduce)
    return flat if shape(flat)[1:] == row else emit(ops.reshape_rows, flat, row), after
