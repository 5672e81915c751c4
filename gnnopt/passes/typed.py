"""A product with a matrix for each type is taken once for each (type, row) pair that occurs.

    x[src] @ W[kind]   ->   tiled_product(x[pairs.rows], W[pairs.types])[pairs.of_items]

The last lookup then joins the graph as a key, so that nothing is stored for an edge and no matrix is copied to one.
"""

import math
import operator
from typing import Any, NamedTuple

import torch

from gnnopt.compat.symbols import typical
from gnnopt.ir import ops, typed
from gnnopt.ir.program import Node, Program, calls, is_static, is_tensor, shape, sort_nodes, value
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rewrites import RewriteKind

aten = torch.ops.aten

MIN_MATRIX = 256
"""Numbers for each type. A kernel multiplies by fewer on the edge itself."""
_SAME_ORDER = (ops.reshape_rows, aten.reshape.default, aten.alias.default)


class _Typed(NamedTuple):
    x: Node
    types: Node
    weights: Node
    sizes: tuple[int, ...]
    """Blocks, and the m, k and n of each block's product."""
    is_transposed: bool = False


def multiply_pairs(program: Program) -> None:
    made: dict[Any, list[Node]] = {}
    for node in list(program.graph.nodes):
        if is_tensor(node) and value(node).is_floating_point() and (found := _match(node)):
            with program.replacing(node):
                node.replace_all_uses_with(_on_pairs(program, node, found, made))
            program.note_rewrite("reorder", "a typed product over the pairs that occur", node, RewriteKind.TYPED_PAIRS)
    if made:
        program.may_not_suit = True
        sort_nodes(program.graph)
        program.list_graphs()


def _unshaped(node: Node) -> Node:
    while calls(node, *_SAME_ORDER) or has_role(node, Role.RESHAPE):
        node = node.args[0]
    return node


def _match(node: Node) -> _Typed | None:
    """Rows may be merged with blocks for the product, and parted again after it."""
    if calls(node, ops.typed_linear) and len(shape(node)) == 2 and is_static(shape(node.args[2])):
        return _Typed(node.args[0], node.args[1], node.args[2], (1, 1, *shape(node.args[2])[1:]))
    product = node.args[0] if calls(node, aten.reshape.default) else node
    if not calls(product, aten.bmm.default, aten.matmul.default):
        return None
    left, right = map(shape, product.args)
    if len(left) < 3 or left[:-2] != right[:-2] or not is_static(left[1:] + right[1:] + shape(node)[1:]):
        return None
    (m, k), n = left[-2:], right[-1]
    for x, matrices, is_transposed in ((*product.args, False), (*product.args[::-1], True)):
        x, matrices = _unshaped(x), _unshaped(matrices)
        if not calls(matrices, ops.lookup) or not is_static(shape(matrices.args[1])) or (is_transposed and n > 1):
            continue
        size = math.prod(shape(matrices)[1:])
        if size >= MIN_MATRIX and shape(x)[:1] == shape(matrices)[:1] == shape(node)[:1] and is_static(shape(x)[1:]):
            sizes = (size // (m * k), 1, k, m) if is_transposed else (size // (k * n), m, k, n)
            return _Typed(x, matrices.args[0], matrices.args[1], sizes, is_transposed)
    return None


def _on_pairs(program: Program, node: Node, found: _Typed, made: dict[Any, list[Node]]) -> Node:
    emit, (x, types, weights, (blocks, m, k, n), is_transposed) = program.emit, found
    ids, count = None, shape(weights)[0]
    if calls(x, ops.to_edges):
        ids, x = emit(ops.ends, x.args[0], x.args[2], torch.int64, value(types).device), x.args[1]
    elif calls(x, ops.lookup):
        ids, x = x.args[:2]
    if (key := (types, ids and (ids.args if calls(ids, ops.ends) else ids), count)) not in made:
        made[key] = _pairs(program, types, ids, count)
    of_items, rows, of_tiles, places = made[key]

    matrices = emit(aten.reshape.default, weights, (count, blocks, n, k) if is_transposed else (count, blocks, k, n))
    matrices = emit(ops.lookup, of_tiles, matrices, count)
    matrices = emit(aten.transpose.int, matrices, 2, 3) if is_transposed else matrices
    size = found.x.args[2] if calls(found.x, ops.lookup) else None
    if calls(found.x, ops.to_edges):
        size = program.emit_as(value(x).shape[0], ops.num_rows, found.x.args[0], found.x.args[2])
    operand = emit(ops.reshape_rows, emit(ops.lookup, rows, x, size), (blocks, m, k))
    result = program.stand_in((value(places), blocks, m, n), value(node).dtype, value(node).device)
    products = program.emit_as(result, typed.tiled_product, operand, matrices)
    return emit(ops.lookup, of_items, emit(ops.reshape_rows, products, shape(node)[1:]), places)


def _pairs(program: Program, types: Node, ids: Node | None, count: int) -> list[Node]:
    """The fields of `Pairs`, and the number of places."""
    items = value(types).shape[0]
    # Work on the products is no more than on the items.
    places, tiles = program.new_size(typical(items)), program.new_size(count)
    fields = [program.stand_in([size], torch.int64, value(types).device) for size in (items, places, tiles)]
    whole = program.emit_as(fields, typed.pairs, types, ids, count)
    nodes = [program.emit_as(field, operator.getitem, whole, i) for i, field in enumerate(fields)]
    return [*nodes, program.emit_as(places, len, nodes[1])]
