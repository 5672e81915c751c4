"""Which operators compute each row of their result from the same row of their operands."""

from collections.abc import Iterable

import torch

from gnnopt.ir import ops
from gnnopt.ir.program import Node, arguments, calls, has_effect, is_static, is_tensor, shape

aten = torch.ops.aten

_ROW_PRESERVING = (
    ops.reshape_rows,
    ops.expand_rows,
    ops.lookup,
    aten.detach.default,
    aten.alias.default,
    aten._to_copy.default,
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.full_like.default,
)
# Pointwise, but not tagged so in every supported torch.
_BROADCASTING = (aten.leaky_relu.default, aten._prelu_kernel.default, aten.hardswish.default, aten.floor_divide.default)
_ALONG_DIM = (
    aten.sum.dim_IntList,
    aten.mean.dim,
    aten.amax.default,
    aten.amin.default,
    aten.linalg_vector_norm.default,
    aten._softmax.default,
    aten._log_softmax.default,
    aten.cumsum.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.glu.default,
    aten.var.correction,
    aten.std.correction,
    aten.logsumexp.default,
    aten.prod.dim_int,
)


def is_pointwise_operator(target: object) -> bool:
    return torch.Tag.pointwise in getattr(target, "tags", ()) or target in _BROADCASTING


def is_pointwise(node: Node) -> bool:
    return is_pointwise_operator(node.target)


def row_operands(node: Node) -> list[Node] | None:
    """The operands that a deterministic row-wise operator reads row by row, or None for any other operator.

    Its remaining operands are shared by all rows.
    """
    if node.op != "call_function" or not is_tensor(node) or has_effect(node) or not shape(node):
        return None
    operands = _candidates(node)
    if not operands or any(shape(operand)[:1] != shape(node)[:1] for operand in operands):
        return None
    shared = [other for other in node.all_input_nodes if other not in operands]
    return None if any(is_tensor(other) and not is_static(shape(other)) for other in shared) else operands


def _candidates(node: Node) -> list[Node]:
    if is_pointwise(node):
        rank, rows = len(shape(node)), shape(node)[0]
        return [x for x in node.all_input_nodes if is_tensor(x) and len(shape(x)) == rank and shape(x)[0] == rows]
    if not node.all_input_nodes or not is_tensor(first := node.all_input_nodes[0]):
        return []
    rank = len(shape(first))
    if calls(node, *_ROW_PRESERVING):
        return [first]
    if calls(node, aten.linear.default, aten.matmul.default):
        other = node.args[1]
        if len(shape(other)) == rank >= 3 and shape(other)[0] == shape(first)[0]:
            return node.all_input_nodes
        return [first] if other is not first and rank >= 2 and len(shape(other)) <= 2 else []
    if calls(node, ops.typed_linear):
        return list(node.args[:2])
    if calls(node, aten.linalg_cross.default):
        return node.all_input_nodes if _spares_rows([arguments(node)["dim"]], rank) else []
    if calls(node, aten.bmm.default):
        return node.all_input_nodes
    if calls(node, aten.layer_norm.default):
        return [first] if len(node.args[1]) < rank else []
    if calls(node, aten.permute.default):
        return [first] if node.args[1][0] % rank == 0 else []
    if calls(node, aten.transpose.int):
        return [first] if _spares_rows(node.args[1:], rank) else []
    if calls(node, aten.cat.default, aten.stack.default):
        return node.all_input_nodes if _spares_rows([arguments(node)["dim"]], len(shape(node))) else []
    if calls(node, *_ALONG_DIM):
        dim = arguments(node)["dim"]
        return [first] if _spares_rows([dim] if isinstance(dim, int) else dim, rank) else []
    return []


def _spares_rows(dims: Iterable[int] | None, rank: int) -> bool:
    return bool(dims) and rank > 0 and all(dim % rank != 0 for dim in dims or ())
