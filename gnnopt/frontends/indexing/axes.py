"""Models that keep their nodes on another axis than the first: their edge work is turned to have the rows first."""

import torch
from torch import Tensor, fx

from gnnopt.ir import ops
from gnnopt.ir.program import Node, Program, calls, has_effect, is_tensor, shape
from gnnopt.ir.rowwise import is_pointwise

aten = torch.ops.aten


def rows_back(x: Tensor, axis: int) -> Tensor:
    return x.movedim(0, axis).contiguous()


def rows_first(program: Program, x: Node, axis: int) -> Node:
    if calls(x, rows_back) and x.args[1] == axis:
        return x.args[0]
    return program.emit(aten.movedim.int, x, axis, 0) if axis else x


def keep_rows_first(program: Program) -> None:
    """f(rows_back(a), b) -> rows_back(f(a, rows_first(b))) for a pointwise f, until the two moves meet and cancel."""
    for node in list(program.graph.nodes):
        moved = next((x for x in node.all_input_nodes if calls(x, rows_back)), None)
        if moved is None or not is_tensor(node) or has_effect(node) or len(shape(moved)) != len(shape(node)):
            continue
        with program.replacing(node):
            if calls(node, aten.movedim.int) and node.args[1:] == (moved.args[1], 0):
                node.replace_all_uses_with(moved.args[0])
            elif is_pointwise(node):
                node.replace_all_uses_with(_turned(program, node, moved.args[1]))


def _turned(program: Program, node: Node, axis: int) -> Node:
    def operand(x: Node) -> Node:
        missing = len(shape(node)) - len(shape(x)) if is_tensor(x) else None
        if missing is None or missing > axis:
            return x
        if missing == axis:
            return program.emit(ops.reshape_rows, x, (1,) * axis + shape(x)[1:])
        for _ in range(missing):
            x = program.emit(aten.unsqueeze.default, x, 0)
        return rows_first(program, x, axis)

    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    return program.emit(rows_back, program.emit(node.target, *args, **kwargs), axis)
