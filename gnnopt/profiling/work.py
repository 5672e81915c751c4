"""What one step of a compiled program does, in words, and a count of its cost."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from gnnopt.compat.tensors import pytree, storage_of
from gnnopt.ir import gradients, ops, typed
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, op_name, value
from gnnopt.ir.region import FREE, Region
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.ir.values import Op
from gnnopt.runtime.executable import Runnable

_PRODUCTS = ("mm", "addmm", "baddbmm", "linear", "tiled_product", "conv", "scaled_dot_product_attention")
_OWN_OPERATORS = {
    "touched": "overwriting rows that no edge touches",
    "if_zero": "checking the lengths of edges",
    "rows_first": "transposing",
    "rows_back": "transposing",
    "dropout_rows": "dropout",
    "normalise": "batch_norm",
    "moments": "batch_norm",
    "lookup": "look-ups",
    "aggregate": "message passing in integers",
    "on_copy": "an in-place operator",
}
# Costs are in numbers that pass through memory. These many of each take as long as one of those.
_MULTIPLY_ADDS, _OPERATIONS, _GATHERS = 24, 6, 2
_CALL = 2**13


class Work(NamedTuple):
    kind: str
    """As `Cost.kind`."""
    what: str
    where: str


def home(node: Node) -> str:
    """A region's line is that of its message passing, and not of some activation that was fused after it."""
    work = node.target
    if isinstance(work, SubgraphLoop):
        return next((home(x) for x in reversed(work.program.graph.nodes) if isinstance(x.target, Region)), "")
    members = list(work.reference.graph.nodes) if isinstance(work, Region) and work.reference else []
    main = [x for x in members if calls(x, *ops.GRAPH_OPS)] or [x for x in members if has_role(x, Role.PRODUCT)]
    return info(main[-1] if main else node).where


def passes_messages(node: Node) -> bool:
    region = node.target
    return isinstance(region, Region) and any(x.op in {Op.GATHER, *V.REDUCTIONS} for x in V.walk(region.outputs))


def is_on_edges(program: Program, node: Node) -> bool:
    rows = program.rows(node)
    return rows is not None and rows.domain is Domain.EDGE and not value(rows.graph).is_pooling


def describe(runnable: Runnable, node: Node) -> Work:
    program, name, where = runnable.program, op_name(node).strip("_"), home(node)
    if isinstance(node.target, SubgraphLoop):
        return Work("operator", "gathering and adding up subgraphs", where)
    if isinstance(node.target, Region):
        has_products = any(x.op is Op.PRODUCT for x in V.walk(node.target.outputs))
        if value(node.args[0]).is_pooling:
            what = "pooling and look-ups" if passes_messages(node) else "work on nodes"
        else:
            has_edges = any(x.domain is Domain.EDGE for x in V.walk(node.target.outputs))
            what = "message passing" if passes_messages(node) else f"work on {'edges' if has_edges else 'nodes'}"
        if node.target not in runnable.fused:
            return Work("operator", f"{what} in plain torch", where)
        return Work("kernel", f"fused {what}{', with products' * has_products}", where)
    if hasattr(node.target, "bytes_moved"):
        return Work("exchange", "exchanges between ranks", where)
    if calls(node, gradients.gradient):
        return Work("autograd", "autograd, for the model's own gradient", where)
    rows = " on edges" if is_on_edges(program, node) else " on nodes" if program.rows(node) else ""
    if has_role(node, Role.PRODUCT) or name.startswith(_PRODUCTS):
        return Work("product", "dense attention" if "attention" in name else f"dense products{rows}", where)
    return Work("operator", _OWN_OPERATORS.get(name) or f"{name.removeprefix('native_')}{rows}", where)


def counted_cost(node: Node, work: Work, args: Any, result: Any) -> float:
    given, made = ([x for x in pytree.tree_leaves(xs) if isinstance(x, Tensor)] for xs in (args, result))
    given, made = ([x for x in xs if not x.is_sparse and not x.is_sparse_csr] for xs in (given, made))
    is_view = all(storage_of(x) in map(storage_of, given) for x in made) and work.kind != "product"
    if is_view or isinstance(node.target, SubgraphLoop):
        return 0
    written: float = sum(x.numel() for x in made)
    cost = _CALL + written + sum(min(x.numel(), written) if has_role(node, Role.GATHER) else x.numel() for x in given)
    if work.kind == "product":
        factors = [x for x in given if x.dim() > 1][-2:]
        depth = factors[0].shape[-1] if factors else 1
        if "attention" in work.what:
            depth = 2 * given[1].shape[-2]
        elif op_name(node).startswith("conv"):
            depth = math.prod(given[1].shape[1:])
        # Products by type copy their operands and results into and out of tiles.
        return (
            cost * (3 if calls(node, typed.tiled_product, ops.typed_linear) else 1) + written * depth / _MULTIPLY_ADDS
        )
    if isinstance(node.target, Region):
        cost += multiply_adds(node, args[0]) / _MULTIPLY_ADDS
        return cost + sum(_value_cost(x, args[0]) for x in V.walk(node.target.outputs))
    return cost


def multiply_adds(node: Node, graph: Any) -> int:
    """Of the dense products inside a region."""
    products = (x for x in V.walk(node.target.outputs) if x.op is Op.PRODUCT)
    return sum(_rows(x, graph) * x.size * x.args[0].shape[-1] for x in products)


def _rows(x: V.Value, graph: Any) -> int:
    if x.domain is Domain.EDGE or x.op in V.REDUCTIONS:
        return graph.num_edges
    return 0 if x.domain is Domain.NONE else graph.counts.get(x.domain.value, graph.counts["dst"])


def _value_cost(x: V.Value, graph: Any) -> float:
    if x.op is Op.GATHER:
        return _rows(x, graph) * x.size / _GATHERS
    return 0 if x.op in FREE | {Op.INPUT} else _rows(x, graph) * (x.args[0] if x.op is Op.SUM else x).size / _OPERATIONS
