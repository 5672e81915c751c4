"""All that the compiler knows of each operator, in one entry.

    register(aten.silu.default, rows=pointwise, lower=lambda x: x * apply(Op.SIGMOID, x))

With `rows` an operator can move from edges to nodes. With `lower` it is also fused, and gets its derivatives and its
code in both back ends. An operator with no entry runs as torch has it.
"""

from gnnopt.ir.registry import graphs, indexing, pointwise, products, reductions, shapes, statistics  # noqa: F401
from gnnopt.ir.registry.entry import NotFusable, Operator, Role, entry_of, has_role

__all__ = ["NotFusable", "Operator", "Role", "entry_of", "has_role"]
