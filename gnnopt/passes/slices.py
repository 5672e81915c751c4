"""A loop that takes a tensor slice by slice, as code for typed nodes does, makes no copy of the whole at each turn.

for i, (a, b) in enumerate(bounds):         ->   out = write_slices(out, bounds, [
    out[a:b] = x[a:b] @ W[i]                         part @ w for part, w in zip(read_slices(x, bounds), W.unbind())])
"""

import operator
from collections import defaultdict

import torch

from gnnopt.ir import ops, slices
from gnnopt.ir.program import (
    Node,
    Program,
    arguments,
    calls,
    has_effect,
    is_static,
    is_tensor,
    shape,
    sort_nodes,
    value,
)
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.rowwise import row_operands
from gnnopt.passes.fold import may_edit

aten = torch.ops.aten

_MIN_SLICES = 3


def join_slices(program: Program) -> None:
    before, done = len(program.rewrites), set[Node]()
    for node in reversed(list(program.graph.nodes)):
        if node not in done and len(chain := _writes(node)) >= _MIN_SLICES:
            done.update(chain)
            _join_writes(program, chain)
    if len(program.rewrites) > before:
        sort_nodes(program.graph)
    for node in list(program.graph.nodes):
        groups = defaultdict(list)
        for user in node.users if is_tensor(node) and len(node.users) >= _MIN_SLICES else ():
            if _is_read(program, user):
                groups[user.target, arguments(user)["dim"] % len(shape(node))].append(user)
        for (_, dim), reads in groups.items():
            if len(reads) >= _MIN_SLICES:
                _join_reads(program, node, dim, sorted(reads))
    if len(program.rewrites) > before:
        sort_nodes(program.graph)


def _span(node: Node) -> tuple[Node, ...]:
    return tuple(arguments(node)[name] for name in ("dim", "start", "end", "step"))


def _written(node: Node) -> Node | None:
    """y, if the node is `x[a:b] = y` for a y of that very shape."""
    if not calls(node, aten.slice_scatter.default) or has_effect(node) or not calls(copy := node.args[1], ops.on_copy):
        return None
    if copy.args[0] is not aten.copy_.default or _span(node)[-1] != 1 or not value(node).is_floating_point():
        return None
    y = copy.args[2]
    return (
        y
        if all(getattr(value(y), x) == getattr(value(copy), x) for x in ("dtype", "device")) and shape(y) == shape(copy)
        else None
    )


def _writes(last: Node) -> list[Node]:
    """The writes that end with this one, the first first, where nothing reads between them."""
    chain = [last] * (_written(last) is not None)
    while chain and _written(before := chain[-1].args[0]) and _span(before)[0] == _span(last)[0]:
        if set(before.users) - {chain[-1], chain[-1].args[1].args[1]}:
            break
        chain.append(before)
    return chain[::-1]


def _join_writes(program: Program, chain: list[Node]) -> None:
    args = chain[0].args[0], _span(chain[0])[0], [_span(x)[1:3] for x in chain], [_written(x) for x in chain]
    with program.replacing(chain[-1]):
        chain[-1].replace_all_uses_with(program.emit_as(value(chain[-1]), slices.write_slices, *args))
    program.note_rewrite("reorder", f"{len(chain)} slices written at once", chain[0], RewriteKind.SLICES_JOINED)


def _is_read(program: Program, node: Node) -> bool:
    """Not a part of a row, which a kernel takes, nor one that may be edited, which autograd forbids after a split."""
    if not calls(node, aten.slice.Tensor, aten.select.int) or not value(node).is_floating_point() or may_edit(node):
        return False
    if calls(node, aten.select.int):
        is_plain = isinstance(node.args[2], int) and is_static(shape(node.args[0]))
    else:
        is_plain = _span(node)[-1] == 1 and all(x.op == "placeholder" for x in node.all_input_nodes[1:])
        is_plain &= not is_static(shape(node.args[0]))
    return is_plain and not (program.rows(node) and row_operands(node))


def _join_reads(program: Program, x: Node, dim: int, reads: list[Node]) -> None:
    with program.replacing(reads[0]):
        if calls(reads[0], aten.select.int):
            whole = program.emit(aten.unbind.int, x, dim)
            places = [read.args[2] % shape(x)[dim] for read in reads]
        else:
            whole = program.emit_as(list(map(value, reads)), slices.read_slices, x, dim, [_span(y)[1:3] for y in reads])
            places = list(range(len(reads)))
        for read, place in zip(reads, places, strict=True):
            read.replace_all_uses_with(program.emit_as(value(read), operator.getitem, whole, place))
    program.note_rewrite("reorder", f"{len(reads)} slices read at once", reads[0], RewriteKind.SLICES_JOINED)
