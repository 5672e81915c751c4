"""A loop that takes a tensor slice by slice, as code for typed nodes does, makes no copy of the whole at each turn.

for i, (a, b) in enumerate(bounds):         ->   out = write_slices(out, bounds, [
    out[a:b] = x[a:b] @ W[i]                         part @ w for part, w in zip(read_slices(x, bounds), W.unbind())])

With `out[a:b] += ...` the old numbers are read at once too, and each run checks that no two slices overlap.
"""

import operator
from collections import defaultdict

import torch
from torch import fx

from gnnopt.compat.symbols import example_of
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
    _simplify_writes(program)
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
    dim, *rest = (arguments(node)[name] for name in ("dim", "start", "end", "step"))
    return dim % len(shape(node)), *rest


def _is_write(node: Node) -> bool:
    return calls(node, aten.slice_scatter.default) and not has_effect(node) and value(node).is_floating_point()


def _are_alike(a: Node, b: Node) -> bool:
    return is_tensor(b) and len({(shape(x), value(x).dtype, value(x).device) for x in (a, b)}) == 1


def _simplify_writes(program: Program) -> None:
    """`x[a:b] = y`, `x[a:b] += z` and `x[a:b, :].add_(z)` each become one `slice_scatter` of the new numbers."""
    for node in (writes := list(filter(_is_write, program.graph.nodes))):
        x, y = node.args[:2]
        if calls(y, ops.on_copy) and y.args[0] is aten.copy_.default and _are_alike(y, y.args[2]):
            node.update_arg(1, y := y.args[2])
        if _is_write(x) and _span(x) == _span(node):
            node.update_arg(0, x := x.args[0])
        for read in _reads(node, _span(node)) if value(y).dtype == value(node).dtype else ():
            read.replace_all_uses_with(y)
        if _are_alike(node, y):
            # All is overwritten. Other strides, and shared memory, must not show.
            is_same = _is_write(y) and y.args[0] is x and len(y.users) == 1
            for user in [user for user in node.users if is_same or (_is_write(user) and user.args[0] is not node)]:
                user.replace_input_with(node, y)
    if writes:
        program.prune()


def _reads(x: Node, span: tuple[Node, ...]) -> list[Node]:
    return [y for y in x.users if calls(y, aten.slice.Tensor) and _span(y) == span and not may_edit(y)]


def _updated(write: Node) -> list[Node]:
    """The reads of the very slice that is then written."""
    return _reads(write.args[0], _span(write))


def _writes(last: Node) -> list[Node]:
    """The writes that end with this one, the first first, where nothing else reads between them."""

    def fits(node: Node) -> bool:
        return (
            _is_write(node)
            and _span(node)[::3] == (_span(last)[0], 1)
            and value(node.args[1]).dtype == value(node).dtype
        )

    chain = [last] * fits(last)
    while chain and fits(before := chain[-1].args[0]) and set(before.users) <= {chain[-1], *_updated(chain[-1])}:
        chain.append(before)
    return chain[::-1]


def _join_writes(program: Program, chain: list[Node]) -> None:
    x, dim, bounds = chain[0].args[0], _span(chain[0])[0], [_span(write)[1:3] for write in chain]
    reads = [(place, read) for place, write in enumerate(chain) for read in _updated(write)]
    if any(place for place, _ in reads):
        if any(y.op != "placeholder" for ends in bounds for y in ends if isinstance(y, fx.Node)):
            return
        if not slices.are_apart(fx.map_arg(bounds, lambda y: example_of(value(y))), example_of(value(x).shape[dim])):
            return
        with program.replacing(chain[0]):
            whole = program.emit_as([value(write.args[1]) for write in chain], slices.read_apart, x, dim, bounds)
            for place, read in reads:
                read.replace_all_uses_with(program.emit_as(value(read), operator.getitem, whole, place))
                program.graph.erase_node(read)
        program.may_not_suit = True
    with program.replacing(chain[-1]):
        args = x, dim, bounds, [write.args[1] for write in chain]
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
