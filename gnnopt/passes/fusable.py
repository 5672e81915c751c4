"""Which operators a kernel can compute, and in what type."""

import torch

from gnnopt.compat import operators as private
from gnnopt.graph.operators import accumulation_type
from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.lowering import lower, streamed
from gnnopt.ir.program import Node, Rows, calls, is_static, is_tensor, shape, value
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import NotFusable, Role, entry_of, has_role
from gnnopt.ir.rows import operand_rows
from gnnopt.ir.values import Op, Value
from gnnopt.passes.outline import input_value

DTYPES = (torch.float32, torch.float64)
# torch has faster versions, so these are fused only where that saves an edge tensor.
_SLOW = {torch.float32: {Op.POW}, torch.float64: {Op.ERF, Op.POW}}


def lowered(node: Node, rows: Rows) -> Value | None:
    """The operator by itself as a region value, if it has that form."""
    if (operands := streamed(node)) is None or not all(is_static(shape(x)[1:]) for x in [node, *operands]):
        return None
    if any(0 in shape(x) or value(x).device != value(node).device for x in _tensors(node)):
        return None
    try:
        domain = operand_rows(node, rows).domain
        return lower(node, rows.domain, lambda x, by_row: input_value(x, domain if by_row else Domain.NONE, 0))
    except NotFusable:
        return None


def fusable_type(node: Node, rows: Rows) -> torch.dtype | None:
    """The type in which a kernel would compute the operator, if one is to."""
    if has_role(node, Role.PRODUCT) and not info(node).in_kernel:
        return None
    if calls(node, private.to_copy.default) and _rounding_shows(node):
        return None
    dtype, *others = {accumulation_type(value(x).dtype) for x in _tensors(node)} - {torch.bool} or {torch.bool}
    if others or dtype not in (*DTYPES, torch.bool) or (result := lowered(node, rows)) is None:
        return None
    is_slow = rows.domain is not Domain.EDGE and any(x.op in _SLOW.get(dtype, ()) for x in V.walk([result]))
    return None if is_slow else dtype


def _rounding_shows(cast: Node) -> bool:
    """A kernel would skip the rounding of `x.half()`, which is the point of `x - x.half()` and `x.half() == y`."""
    dtype = value(cast).dtype
    if dtype not in (torch.float16, torch.bfloat16) or value(cast.args[0]).dtype in (dtype, torch.bool):
        return False

    def same_numbers(x: Node) -> bool:
        return is_tensor(x) and value(x).dtype == dtype and bool(entry_of(x.target).linear_in) and len(_tensors(x)) == 2

    reached = closure([cast], lambda x: x.users if x is cast or same_numbers(x) else ())
    return any(is_tensor(x) and value(x).dtype != dtype for x in reached)


def _tensors(node: Node) -> list[Node]:
    return [node, *(x for x in node.all_input_nodes if is_tensor(x) and not calls(x, ops.draw_seed))]
