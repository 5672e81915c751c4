"""The recompute pass: backward rebuilds what is cheaper to rebuild than to keep."""

from collections.abc import Sequence

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.program import Program
from gnnopt.ir.region import FREE, ROOTS, Region
from gnnopt.ir.values import Op, Value

_KEPT_DEPTH = 96
"""A product of longer rows takes several times as long to compute as to store and load."""


def recompute(program: Program) -> None:
    for node in program.graph.nodes:
        if isinstance(node.target, Region):
            node.target.policy = keep_roots if info(node).is_unrolled else keep_checkpoints


def keep_roots(region: Region, needed: Sequence[Value]) -> list[Value]:
    """For an unrolled region. Each component is smaller than its operands, though together they are far larger."""
    roots = {x for x in V.walk(needed) if _is_root(x)}
    return [x for x in V.walk(needed, roots) if x in roots]


def _is_root(x: Value) -> bool:
    return x.op in ROOTS or (x.op is Op.PRODUCT and x.args[0].shape[-1] >= _KEPT_DEPTH)


def keep_checkpoints(region: Region, needed: Sequence[Value]) -> list[Value]:
    """Keep the roots of what backward needs, or a computed value where that at least halves the bytes.

    The kernels are bound by memory, so the cost of a value is the bytes per row of its own domain that rebuilding it
    reads. On edges, node rows count for nothing, as there are far fewer and backward gathers them anyway; nor do the
    caller's own tensors. So an edge value is kept only in place of larger edge values.
    """
    keep: set[Value] = set()
    sources: dict[Value, frozenset[Value]] = {}
    roots = {x for x in V.walk(needed) if _is_root(x)}
    for x in V.walk(needed, roots):
        if x not in roots:
            sources[x] = frozenset().union(*(sources[arg] for arg in x.args if arg.domain is x.domain))
            paid = (y for y in sources[x] if not (y.domain is Domain.EDGE and y in region.resident))
            if x.op in FREE or x.domain is Domain.NONE or 2 * x.size > sum(y.size for y in paid):
                continue
        keep.add(x)
        sources[x] = frozenset({x})
    return [x for x in V.walk(needed, keep) if x in keep]
