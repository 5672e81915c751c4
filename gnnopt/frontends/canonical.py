"""Gives a fresh trace one spelling for each thing that passes look for, once its domains are known."""

import operator

import torch

from gnnopt.capture.copies import order_of_fake
from gnnopt.capture.recorder import draws
from gnnopt.compat import operators as private
from gnnopt.frontends.contractions import as_products
from gnnopt.frontends.indexing.accesses import fill_of
from gnnopt.ir import ops
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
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
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import Role, has_role

aten = torch.ops.aten

_VIEWS = (aten.view.default, private.unsafe_view.default)
_MAX_PIECES = 4


def select_ids(program: Program) -> None:
    """`src, dst = index` gives the very ids that `index[0]` and `index[1]` do."""
    parts = [x for x in program.graph.nodes if calls(x, operator.getitem) and calls(x.args[0], aten.unbind.int)]
    for node in (parts := [x for x in parts if not value(x).is_floating_point() and not has_effect(x)]):
        with program.replacing(node):
            node.replace_all_uses_with(part_as_slice(program, *node.args) or node)
    if parts:
        program.prune()


def canonicalise(program: Program) -> None:
    for node in list(program.graph.nodes):
        if (
            node.op == "call_function"
            and is_tensor(node)
            and (not has_effect(node) or calls(node, aten.dropout.default))
        ):
            with program.replacing(node):
                replacement = _canonical(program, node)
            if replacement is not None:
                if replacement not in node.all_input_nodes and not calls(replacement, ops.filled):
                    info(replacement).mark = info(node).mark
                node.replace_all_uses_with(replacement)
                program.graph.erase_node(node)
    for node in [x for x in program.graph.nodes if has_effect(x) and is_tensor(x)]:
        _draw_in_eagers_order(program, node)
    sort_nodes(program.graph)


def _draw_in_eagers_order(program: Program, node: Node) -> None:
    """Random numbers fill memory in order, and a kernel's result is contiguous where eager's may not be."""
    place = int(calls(node, ops.on_copy))
    if not draws(node.args[0] if place else node.target) or not node.args or not is_tensor(x := node.args[place]):
        return
    if shape(x) == shape(node) and (order := order_of_fake(value(node))):
        with program.replacing(node):
            node.update_arg(place, program.emit_as(value(node), ops.held, x, order))


def _canonical(program: Program, node: Node) -> Node | None:
    emit, sizes, rows = program.emit, shape(node), program.rows(node)
    result = value(node)
    if (
        rows
        and result.is_floating_point()
        and not has_effect(node)
        and (number := fill_of(node)) is not None
        and node not in closure([rows.graph], "all_input_nodes")
    ):
        side = {Domain.EDGE: None, Domain.SRC: "src"}.get(rows.domain, "dst")
        return emit(ops.filled, rows.graph, side, sizes[1:], number, result.dtype, result.device)
    if has_role(node, Role.RESHAPE) or calls(node, aten.expand.default, aten.repeat.default, aten.slice.Tensor):
        x = node.args[0]
        if calls(node, *_VIEWS) and calls(x, aten.reshape.default) and program.rows(x.args[0]):
            x = x.args[0]
        if shape(x) == sizes and not calls(node, aten.repeat.default):
            return x
        if program.rows(node) and program.rows(x) and shape(x)[0] == sizes[0]:
            if has_role(node, Role.RESHAPE):
                return emit(ops.reshape_rows, x, sizes[1:])
            if calls(node, aten.expand.default) and len(shape(x)) == len(sizes):
                return emit(ops.expand_rows, x, sizes[1:])
            if calls(node, aten.repeat.default) and len(shape(x)) == len(sizes):
                return _repeat(program, x, sizes[1:])
    if calls(node, *_VIEWS):
        # A kernel's output need not have the strides that made the view possible.
        return emit(aten.reshape.default, *node.args)
    if calls(node, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default):
        # These read only their operand's type, which is no reason to keep the operand in memory.
        fill = node.args[2] if calls(node, aten.new_full.default) else fill_of(node)
        return emit(aten.full.default, node.args[1], fill, dtype=value(node).dtype, device=value(node).device)
    if (
        calls(node, aten.embedding.default)
        and len(sizes) == 2
        and list(arguments(node).values())[2:] == [-1, False, False]
        and is_static(shape(node.args[0]))
    ):
        return emit(ops.lookup, node.args[1], node.args[0], shape(node.args[0])[0])
    if calls(node, ops.contract):
        return as_products(program, node)
    if calls(node, aten.add.Tensor) and arguments(node)["alpha"] == 1:
        # Passes take care of a difference, which is exactly zero on a self loop.
        for x, other in (node.args[:2], node.args[1::-1]):
            if is_tensor(x) and (negated := _negated(program, other)) is not None:
                return emit(aten.sub.Tensor, x, negated)
    if found := _spelt_dropout(node):
        info(found[0]).effect = False
        dropout = emit(aten.dropout.default, *found[1:], True)
        info(dropout).effect = True
        return dropout
    if calls(node, aten.mm.default, aten.mv.default):
        return emit(aten.matmul.default, *node.args)
    is_dropout = calls(node, aten.dropout.default) and isinstance(node.args[1], float)
    if is_dropout and rows and rows.domain is Domain.EDGE and not value(rows.graph).is_pooling:
        seed = emit(ops.draw_seed, value(node).device)
        info(seed).effect = True
        return emit(ops.edge_dropout, *node.args[:2], seed)
    return part_as_slice(program, *node.args) if calls(node, operator.getitem) else None


def _spelt_dropout(node: Node) -> tuple[Node, Node, float] | None:
    """The operator that draws, the operand and the rate."""
    if calls(node, aten.mul.Tensor) and (draw := _dropout_mask(node)):
        return draw, node.args[0], 1 - draw.args[2]
    if calls(node, operator.getitem) and calls(both := node.prev, aten.native_dropout.default):
        x, rate, is_training = both.args
        is_own = node.args == (both, 0) and all(y is node or not y.users for y in both.users)
        return (both, x, rate) if is_own and is_training and type(rate) is float and value(x).is_cpu else None
    return None


def _dropout_mask(node: Node) -> Node | None:
    """The draw in `x * (empty_like(x).bernoulli_(q) / q)`, which is how dropout shows inside torch's own functions."""
    scaled, draw = node.prev, node.prev.prev
    if not calls(scaled, aten.div.Scalar) or not calls(draw, ops.on_copy) or draw.args[0] is not aten.bernoulli_.float:
        return None
    blank, rate = draw.args[1], scaled.args[1]
    is_own = list(draw.users) == [scaled] and list(scaled.users) == [node] and node.args[1] is scaled
    is_like = calls(blank, aten.empty_like.default) and blank.args == node.args[:1] and not blank.kwargs
    is_plain = type(rate) is float and 0 < rate == 1 - (1 - rate) < 1 and draw.args[2:] == (rate,) and not draw.kwargs
    return draw if is_own and is_like and is_plain and value(node).is_cpu else None


def _negated(program: Program, node: Node) -> Node | None:
    """x[ends], if the node is `-x[ends]` in either order."""

    def negates(x: Node) -> bool:
        is_product = calls(x, aten.mul.Tensor) and x.args[1] == -1 and value(x).dtype == value(x.args[0]).dtype
        return is_product or calls(x, aten.neg.default)

    if negates(node) and calls(node.args[0], ops.to_edges):
        return node.args[0]
    if calls(node, ops.to_edges) and negates(node.args[1]):
        return program.emit(ops.to_edges, node.args[0], node.args[1].args[0], node.args[2])
    return None


def _repeat(program: Program, x: Node, sizes: tuple[int, ...]) -> Node:
    pairs = list(zip(sizes, shape(x)[1:], strict=True))
    x = program.emit(ops.reshape_rows, x, tuple(n for _, size in pairs for n in (1, size)))
    x = program.emit(ops.expand_rows, x, tuple(n for total, size in pairs for n in (total // max(size, 1), size)))
    return program.emit(aten.clone.default, program.emit(ops.reshape_rows, x, sizes))


def part_as_slice(program: Program, whole: Node, position: int) -> Node | None:
    """One piece of a split as a slice."""
    if not has_role(whole, Role.SPLIT):
        return None
    x, dim = whole.args[0], arguments(whole)["dim"]
    if not is_static((shape(x)[dim],)):
        return _rows_as_slice(program, whole, position)
    if calls(whole, aten.unbind.int):
        return program.emit(aten.select.int, x, dim, position)
    lengths = [int(part.shape[dim]) for part in value(whole)]
    return program.emit(aten.slice.Tensor, x, dim, sum(lengths[:position]), sum(lengths[: position + 1]))


def _rows_as_slice(program: Program, whole: Node, position: int) -> Node | None:
    """Only where a few pieces are used and others are not, since the gradient of each slice is padded to the whole."""
    used = {x.args[1] for x in whole.users if x.users}
    if calls(whole, aten.unbind.int) or len(used) > min(_MAX_PIECES, len(value(whole)) - 1):
        return None
    x, sizes, dim = arguments(whole).values()
    lengths = sizes if isinstance(sizes, list | tuple) else [sizes] * len(value(whole))
    ends = [0]
    for length in lengths[: position + 1]:
        are_numbers = isinstance(length, int) and isinstance(ends[-1], int)
        ends.append(
            length
            if ends[-1] == 0
            else ends[-1] + length
            if are_numbers
            else program.emit(operator.add, ends[-1], length)
        )
    return program.emit_as(value(whole)[position], aten.slice.Tensor, x, dim, *ends[-2:])
