"""Which operators compute each row of their result from the same row of their operands."""

from gnnopt.ir.program import Node, has_effect, is_static, is_tensor, shape
from gnnopt.ir.registry import entry_of
from gnnopt.ir.registry.entry import pointwise


def is_pointwise_operator(target: object) -> bool:
    return entry_of(target).rows is pointwise


def is_pointwise(node: Node) -> bool:
    return is_pointwise_operator(node.target)


def row_operands(node: Node) -> list[Node] | None:
    """The operands that a deterministic row-wise operator reads row by row, or None for any other operator.

    Its remaining operands are shared by all rows.
    """
    if node.op != "call_function" or not is_tensor(node) or has_effect(node) or not shape(node):
        return None
    rule = entry_of(node.target).rows
    operands = rule(node) if rule else []
    if not operands or any(shape(operand)[:1] != shape(node)[:1] for operand in operands):
        return None
    shared = [other for other in node.all_input_nodes if other not in operands]
    return None if any(is_tensor(other) and not is_static(shape(other)) for other in shared) else operands
