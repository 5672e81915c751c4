"""Chooses the matrix products that kernels take. Any other is a library's, on whole tensors or on subgraphs.

The choice follows from shapes and from the size of the graph, never from a timing, so that results repeat.
"""

import math
from collections.abc import Iterable

import networkx as nx
import torch

from gnnopt.compat.symbols import typical
from gnnopt.ir import gradients, ops
from gnnopt.ir import values as V
from gnnopt.ir.coefficients import LEAST_CHANNELS, is_sparse
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.limits import Limits
from gnnopt.ir.lowering import streamed
from gnnopt.ir.program import Node, Program, Rows, calls, declared_rows, is_tensor, shape, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import Role, entry_of, has_role
from gnnopt.ir.registry.products import MAX_FUSED_WEIGHT
from gnnopt.ir.rows import assign_rows
from gnnopt.ir.values import Op
from gnnopt.passes.fusable import fusable_type, lowered

aten = torch.ops.aten

MIN_NUMBERS = 2**18
"""In a product's operand and result on nodes. Fewer stay in the cache between operators, and are not worth a build."""
_NARROW = 16
_CHEAP = (aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor, aten.sum.dim_IntList, aten.clone.default)


def choose_products(program: Program, limits: Limits) -> None:
    """Sets `in_kernel` on products, `is_dense` round those on nodes, and `program.passed_on`."""
    rows, on_nodes = assign_rows(program), []
    products = [x for x in rows if has_role(x, Role.PRODUCT)]
    sparse = [x for x in products if _is_written_out(x)]
    # Their results are large only until the small products after them.
    after = closure(sparse, lambda x: [y for y in x.users if y in rows and not declared_rows(y)])
    for node in products:
        if (result := lowered(node, rows[node])) is None:
            continue
        is_on_edges = rows[node].are_edges
        if node in sparse:
            info(node).in_kernel = True
        elif not (matrices := [x.args[1] for x in V.walk([result]) if x.op is Op.PRODUCT]):
            info(node).in_kernel = rows[node].domain is Domain.EDGE or node in after
        elif reason := _obstacle(node, matrices[0].size, limits, is_on_edges=is_on_edges):
            if is_on_edges:
                program.note_rewrite("fuse", f"a product is left to the library: {reason}", node)
        elif is_on_edges:
            info(node).in_kernel = info(node).is_costly = True
            if not _stays_in_one_kernel(program, node):
                program.passed_on = max(program.passed_on, _width(node), _width(node.args[0]))
        elif typical(value(node).shape[0]) * (_width(node) + _width(node.args[0])) >= MIN_NUMBERS:
            on_nodes.append(node)
    for chain in _dense_chains(program, on_nodes, rows):
        # Alone or with a scale, a product is as fast by itself, and the scale rides in the next gather.
        if any(x not in on_nodes and not has_role(x, Role.ROW_VIEW) and not calls(x, *_CHEAP) for x in chain):
            for x in chain:
                info(x).is_dense = True
                if x in on_nodes:
                    info(x).in_kernel = info(x).is_costly = True


def _is_written_out(product: Node) -> bool:
    """With a small matrix any product is. With a large one it needs coefficients, and channels to run along."""
    if not (known := [x for x in product.all_input_nodes if is_sparse(x)]):
        return False
    return math.prod(shape(known[0])) <= MAX_FUSED_WEIGHT or math.prod(shape(product)[1:-1]) >= LEAST_CHANNELS


def _width(node: Node) -> int:
    return math.prod(shape(node)[1:])


def _widens(product: Node, times: int) -> bool:
    return _width(product) >= times * _width(product.args[0])


def _stays_in_one_kernel(program: Program, product: Node) -> bool:
    """Whether it only helps to make the weights of rows from one end, for a sum. Its derivative then has one sweep."""
    if any(calls(x, gradients.gradient) and x.args[3] for x in program.graph.nodes):
        return False

    def on_edges(nodes: Iterable[Node]) -> list[Node]:
        return [x for x in nodes if program.domain(x) is Domain.EDGE]

    after = closure([product], lambda x: on_edges(x.users)) | {product}
    ends = {y for x in after for y in x.users} - after
    if not all(calls(x, ops.to_nodes) and x.args[3] in ("sum", "mean") for x in ends):
        return False
    if any(calls(x, ops.edge_softmax) for x in after) or len({x.args[2] for x in ends}) > 1:
        return False

    def wide_ends(nodes: Iterable[Node]) -> set[str]:
        before = closure(nodes, lambda x: on_edges(x.all_input_nodes))
        return {x.args[2] for x in before if calls(x, ops.to_edges) and _width(x) > _NARROW}

    widens = any(has_role(x, Role.PRODUCT) and _widens(x, 2) for x in after)
    return widens and not wide_ends([product]) and len(wide_ends(after)) <= 1


def _dense_chains(program: Program, products: list[Node], rows: dict[Node, Rows]) -> list[set[Node]]:
    """Products on nodes, with the row-wise work after them and the work before them that saves a tensor.

    They make regions of their own, with no work on edges, so that a region never grows to hold a whole model.
    """
    if not products:
        return []
    nodes = [x for x in program.graph.nodes if x in rows and not declared_rows(x)]
    operands = {x: streamed(x) or [] for x in nodes if x in products or fusable_type(x, rows[x])}
    dense, reduced = set(products), {x for x in rows if calls(x, ops.to_nodes)}
    for x, given in operands.items():
        if x not in dense and not reduced.isdisjoint(given):
            reduced.add(x)
        elif not dense.isdisjoint(given):
            dense.add(x)
    for x, given in reversed(operands.items()):
        merges = len(given) > 1 and sum(map(_width, given)) >= 2 * _width(x)
        if dense.issuperset(x.users) and not (merges and x in reduced):
            dense.add(x)
            continue
        # A last step costs nothing where it is used, if its operands are in memory anyway.
        is_last = x not in products and dense.isdisjoint(x.users) and not entry_of(x.target).takes_all_rows
        if is_last and all(y not in dense or not dense.issuperset(y.users) for y in given):
            dense.discard(x)
    links = nx.Graph((x, y) for x in dense for y in operands[x] if y in dense)
    return list(nx.connected_components(links))


def _obstacle(node: Node, size: int, limits: Limits, *, is_on_edges: bool) -> str | None:
    if not limits.numbers:
        return "a value on all edges would take too much memory"
    if any(value(x).dtype not in limits.dtypes for x in node.all_input_nodes if is_tensor(x)):
        return f"kernels take no products in {value(node).dtype}"
    most = max(limits.numbers, limits.widening * (is_on_edges and _widens(node, 4)))
    return f"its matrix has more than {most:,} numbers" if size > most else None
