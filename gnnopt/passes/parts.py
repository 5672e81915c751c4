"""Parts of a row: taking one undoes the concatenation or the repetition that made it."""

import math

import torch

from gnnopt.ir import ops
from gnnopt.ir.program import Node, Program, arguments, calls, shape, value
from gnnopt.ir.rowwise import row_operands

aten = torch.ops.aten

_TAKES = (aten.select.int, aten.slice.Tensor)
_REARRANGES = (*_TAKES, ops.reshape_rows, ops.expand_rows, aten.clone.default, aten.permute.default, aten.transpose.int)
_MAX_ROW = 2**16


def take_from_parts(program: Program, node: Node) -> Node | None:
    """cat([a, b], i).select(j) -> cat([a.select(j), b.select(j)]) along another axis, when nothing needs the whole."""
    if not calls(node, *_TAKES) or not calls(whole := node.args[0], aten.cat.default):
        return None
    parts, dim = arguments(whole).values()
    rank = len(shape(whole))
    taken, dim = arguments(node)["dim"] % rank, dim % rank
    if 0 in (taken, dim) or taken == dim or not all(calls(user, *_TAKES) for user in whole.users):
        return None
    if any(len(shape(part)) != rank for part in parts):
        return None
    pieces = [program.emit(node.target, part, *node.args[1:], **node.kwargs) for part in parts]
    return program.emit(aten.cat.default, pieces, dim - (taken < dim and calls(node, aten.select.int)))


def undo_repetition(program: Program, node: Node) -> Node | None:
    """x.repeat(...).select(j) -> x: a chain of rearrangements that leaves each number where it was is a reshape."""
    if not calls(node, *_TAKES):
        return None
    chain, size = [node], math.prod(shape(node)[1:])
    while calls(chain[-1], *_REARRANGES) and row_operands(chain[-1]) and math.prod(shape(chain[-1])[1:]) <= _MAX_ROW:
        chain.append(chain[-1].args[0])
    for length in range(len(chain) - 1, 1, -1):
        source = chain[length]
        if program.rows(source) and math.prod(shape(source)[1:]) == size and value(source).dtype == value(node).dtype:
            places = torch.arange(size, device="cpu").view(1, *shape(source)[1:])
            for step in reversed(chain[:length]):
                places = step.target(places, *step.args[1:], **step.kwargs)
            if places.flatten().tolist() == list(range(size)):
                same = shape(source) == shape(node)
                return source if same else program.emit(ops.reshape_rows, source, shape(node)[1:])
    return None
