"""The machine's form of each operator. A rule takes the operator's arguments, with a `Var` for each tensor or size."""

from gnnopt.native.rules import indexing, numbers, own, pointwise, reductions, shapes  # noqa: F401
from gnnopt.native.rules.table import lowered as lowered
