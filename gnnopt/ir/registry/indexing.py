"""Operators that read or write the rows which ids name."""

import torch

from gnnopt.ir import ops
from gnnopt.ir.registry.entry import Role, first_operand, register

aten = torch.ops.aten

register(ops.lookup, rows=first_operand)
register(aten.index_select, aten.index, aten.gather, role=Role.GATHER)
for _name in ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_reduce", "index_put"):
    register(getattr(aten, _name), getattr(aten, f"{_name}_"), role=Role.SCATTER)
register(aten.segment_reduce, ops.scatter_rows, role=Role.SCATTER)
