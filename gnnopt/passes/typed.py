"""A product with a matrix for each type is taken once for each (type, row) pair that occurs.

    x[src] @ W[kind]   ->   tiled_product(x[pairs.rows], W[pairs.types])[pairs.of_items]

The product may have any spelling that equations.py reads, and either operand may be rearranged first.
The last lookup then joins the graph as a key, so that nothing is stored for an edge and no matrix is copied to one.
"""

import math
import operator
from typing import Any, NamedTuple

import sympy
import torch

from gnnopt.compat import operators as private
from gnnopt.compat.symbols import typical
from gnnopt.ir import ops, typed
from gnnopt.ir.program import Node, Program, calls, has_effect, is_static, is_tensor, shape, sort_nodes, value
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.rowwise import row_operands
from gnnopt.passes.combinations import times
from gnnopt.passes.equations import ONE, Factor, by_number, contraction

aten = torch.ops.aten

MIN_MATRIX = 256
"""Numbers for each type. A kernel multiplies by fewer on the edge itself."""
_ALONG_AXES = (aten.transpose.int, aten.slice.Tensor, aten.select.int)


class _Operand(NamedTuple):
    source: Node
    steps: list[Node]
    """What is done to each of its rows before the product. A row may be cut into several on the way."""
    names: str
    """Of the axes after those steps. The first counts the pieces of a row."""


class _Typed(NamedTuple):
    x: _Operand
    matrices: _Operand
    wanted: str
    sizes: dict[str, int]


def multiply_pairs(program: Program) -> None:
    made: dict[Any, list[Node]] = {}
    for node in list(program.graph.nodes):
        if is_tensor(node) and value(node).is_floating_point() and shape(node) and is_static(shape(node)[1:]):
            with program.replacing(node):
                replacement = _rewritten(program, node, made)
            if replacement is not None:
                node.replace_all_uses_with(replacement)
                note = "a typed product over the pairs that occur"
                program.note_rewrite("reorder", note, node, RewriteKind.TYPED_PAIRS)
    if made:
        program.may_not_suit = True
        sort_nodes(program.graph)
        program.list_graphs()


def _rewritten(program: Program, node: Node, made: dict[Any, list[Node]]) -> Node | None:
    if calls(node, ops.typed_linear) and len(shape(node)) == 2 and is_static(shape(node.args[2])):
        x, types, weights = node.args
        matrices = _Operand(program.emit(ops.lookup, types, weights, shape(weights)[0]), [], "ekn")
        sizes = dict(zip("ekn", (1, *shape(weights)[1:]), strict=True))
        return _on_pairs(program, node, _Typed(_Operand(x, [], "ek"), matrices, "en", sizes), made)
    # Rows may be merged with blocks for the product, and parted again after it.
    product = node.args[0] if calls(node, aten.reshape.default) else node
    if not (spelt := contraction(product)) or (product is not node and calls(product, aten.baddbmm.default)):
        return None
    rows, row = shape(node)[0], spelt.wanted[:1]
    if not row or not all(x.names[:1] == row and is_static(shape(x.node)[1:]) for x in spelt.factors):
        return None
    sizes = {
        name: size for x in spelt.factors for name, size in zip(x.names, shape(x.node), strict=True) if name != ONE
    }
    sizes[row] = _pieces(product, rows)
    outside = [x for x in spelt.factors if len(spelt.factors) > 2 and set(x.names) <= {row, ONE}]
    inside = [_peeled(x, rows) for x in spelt.factors if x not in outside]
    if len(inside) != 2 or not sizes[row] or 0 in sizes.values() or (outside and product is not node):
        return None
    for x, matrices in (inside, inside[::-1]):
        if _suits(found := _Typed(x, matrices, spelt.wanted, sizes), product, rows):
            result = _on_pairs(program, node, found, made)
            for scale in outside:
                scale = _reshaped(program, scale.node, (1,) * (len(shape(node)) - 1))
                result = program.emit(aten.mul.Tensor, result, scale)
            result = times(program, spelt.number, result)
            return result if spelt.added is None else program.emit(aten.add.Tensor, result, spelt.added)
    return None


def _pieces(node: Node, rows: Any) -> int:
    """Into how many each row is cut; 0 if its first axis is no multiple of the rows."""
    if not shape(node) or not is_static(shape(node)[1:]) or rows == 0:
        return 0
    ratio = sympy.sympify(shape(node)[0]) / rows
    return int(ratio) if ratio.is_Integer else 0


def _is_reshape(node: Node) -> bool:
    return calls(node, ops.reshape_rows, aten.reshape.default, aten.alias.default, aten.clone.default) or has_role(
        node, Role.RESHAPE
    )


def _peeled(factor: Factor, rows: Any) -> _Operand:
    node, steps = factor.node, list[Node]()
    best = _Operand(node, [], factor.names)
    while not has_effect(node) and _pieces(node, rows):
        is_arranged = calls(node, aten.permute.default, *_ALONG_AXES) and row_operands(node) and not node.kwargs
        is_cast = calls(node, private.to_copy.default) and value(node).device == value(node.args[0]).device
        if not (_is_reshape(node) or is_arranged or is_cast or by_number(node)):
            break
        node, steps = node.args[0], [node, *steps]
        if _pieces(node, rows) == 1 and value(node).is_floating_point():
            best = _Operand(node, steps, factor.names)
    return best


def _suits(found: _Typed, product: Node, rows: Any) -> bool:
    x, matrices, wanted, sizes = found
    table = matrices.source
    if not calls(table, ops.lookup) or not is_static(shape(table.args[1])) or shape(table)[0] != rows:
        return False
    own, other = (set(y.names) - {ONE} for y in (matrices, x))
    if shape(x.source)[0] != rows or not (own ^ other) <= set(wanted):
        return False
    # Without a matrix, a product and a sum cost a kernel no more than the lookup of their result would.
    if calls(product, aten.sum.dim_IntList, aten.mean.dim) and not (own - other and own - set(wanted)):
        return False
    return math.prod(sizes[name] for name in own) >= MIN_MATRIX


def _reshaped(program: Program, x: Node, row: tuple[int, ...]) -> Node:
    x = x.args[0] if calls(x, ops.reshape_rows) else x
    return x if shape(x)[1:] == row else program.emit(ops.reshape_rows, x, row)


def _arranged(program: Program, x: Node, names: str, groups: list[list[str]], sizes: dict[str, int]) -> Node:
    """The rows, and then one axis for each group."""
    have = [name for name in names if sizes.get(name, 1) > 1]
    order = [have.index(name) + 1 for group in groups for name in group if name in have]
    if order != sorted(order):
        x = program.emit(aten.permute.default, _reshaped(program, x, tuple(sizes[y] for y in have)), [0, *order])
    return _reshaped(program, x, tuple(math.prod(sizes[name] for name in group) for group in groups))


def _replayed(program: Program, x: Node, operand: _Operand) -> Node:
    """The operand's steps, on other rows. The pieces of a row get an axis of their own."""
    for step in [step for step in operand.steps if not _is_reshape(step)]:
        before, args = step.args[0], list(step.args[1:])
        x = _reshaped(program, x, (_pieces(before, shape(operand.source)[0]), *shape(before)[1:]))
        if calls(step, aten.permute.default):
            args = [[0, *(axis % len(shape(before)) + 1 for axis in args[0])]]
        elif calls(step, *_ALONG_AXES):
            count = 1 + calls(step, aten.transpose.int)
            args[:count] = [axis % len(shape(before)) + 1 for axis in args[:count]]
        kwargs = {name: given for name, given in step.kwargs.items() if name != "memory_format"}
        x = program.emit(step.target, x, *args, **kwargs)
    return x


def _on_pairs(program: Program, node: Node, found: _Typed, made: dict[Any, list[Node]]) -> Node:
    emit, (left, right, wanted, sizes) = program.emit, found
    x, (types, weights, _) = left.source, right.source.args
    ids, size, count = None, None, shape(weights)[0]
    if calls(x, ops.to_edges):
        graph, x, side = x.args
        ids = emit(ops.ends, graph, side, torch.int64, value(types).device)
        size = program.emit_as(value(x).shape[0], ops.num_rows, graph, side)
    elif calls(x, ops.lookup):
        ids, x, size = x.args
    if (key := (types, ids and (ids.args if calls(ids, ops.ends) else ids), count)) not in made:
        made[key] = _pairs(program, types, ids, count)
    of_items, rows, of_tiles, places = made[key]

    a, b = ([name for name in y.names if name != ONE] for y in (left, right))
    blocks, k = [name for name in a if name in b and name in wanted], [name for name in a if name not in wanted]
    m, n = [name for name in a if name not in b], [name for name in b if name not in a]
    matrices = _arranged(program, _replayed(program, weights, right), right.names, [blocks, k, n], sizes)
    operand = _replayed(program, emit(ops.lookup, rows, x, size), left)
    operand = _arranged(program, operand, left.names, [blocks, m, k], sizes)
    row = (*shape(operand)[1:3], shape(matrices)[-1])
    result = program.stand_in((value(places), *row), value(node).dtype, value(node).device)
    products = program.emit_as(result, typed.tiled_product, operand, emit(ops.lookup, of_tiles, matrices, count))
    products = _arranged(program, products, "".join(blocks + m + n), [[y for y in wanted if y in sizes]], sizes)
    return emit(ops.lookup, of_items, _reshaped(program, products, shape(node)[1:]), places)


def _pairs(program: Program, types: Node, ids: Node | None, count: int) -> list[Node]:
    """The fields of `Pairs`, and the number of places."""
    items = value(types).shape[0]
    # Work on the products is no more than on the items.
    places, tiles = program.new_size(typical(items)), program.new_size(count)
    fields = [program.stand_in([size], torch.int64, value(types).device) for size in (items, places, tiles)]
    whole = program.emit_as(fields, typed.pairs, types, ids, count)
    nodes = [program.emit_as(field, operator.getitem, whole, i) for i, field in enumerate(fields)]
    return [*nodes, program.emit_as(places, len, nodes[1])]
