"""Chooses the matrix products that kernels take. Any other is a library's, on whole tensors or on pieces.

The choice follows from shapes and from the size of the graph, never from a timing, so that results repeat.
"""

import math
from typing import NamedTuple

import torch

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.program import Node, Program, is_tensor, shape, value
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.rows import assign_rows
from gnnopt.ir.values import Op
from gnnopt.passes.fusable import lowered


class Limits(NamedTuple):
    """What a back end's kernels can multiply a block of rows by."""

    numbers: int = 0
    """In the largest matrix."""
    dtypes: tuple[torch.dtype, ...] = ()


NO_PRODUCTS = Limits()


def choose_products(program: Program, limits: Limits) -> None:
    """Sets `meta["in_kernel"]`, and `program.passed_on`."""
    rows = assign_rows(program)
    for node in [x for x in rows if has_role(x, Role.PRODUCT)]:
        if (result := lowered(node, rows[node])) is None:
            continue
        is_on_edges = rows[node].domain is Domain.EDGE and not value(rows[node].graph).is_pooling
        if not (matrices := [x.args[1] for x in V.walk([result]) if x.op is Op.PRODUCT]):
            node.meta["in_kernel"] = rows[node].domain is Domain.EDGE
            continue
        reason = _obstacle(node, matrices[0].size, limits) if is_on_edges else "it is on nodes"
        node.meta["in_kernel"] = node.meta["is_costly"] = reason is None
        if reason is None:
            program.passed_on = max(program.passed_on, *(math.prod(shape(x)[1:]) for x in (node, node.args[0])))
        elif is_on_edges:
            program.rewrites.append(("fuse", f"a product is left to the library: {reason}", node.meta.get("where", "")))


def _obstacle(node: Node, size: int, limits: Limits) -> str | None:
    if not limits.numbers:
        return "a value on all edges would take too much memory"
    if any(value(x).dtype not in limits.dtypes for x in node.all_input_nodes if is_tensor(x)):
        return f"kernels take no products in {value(node).dtype}"
    return f"its matrix has more than {limits.numbers:,} numbers" if size > limits.numbers else None
