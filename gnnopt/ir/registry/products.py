"""Products of matrices."""

import torch

from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.program import Node, shape
from gnnopt.ir.registry.entry import NotFusable, Role, register
from gnnopt.ir.registry.reductions import sum_over
from gnnopt.ir.registry.shapes import transposed
from gnnopt.ir.values import Value

aten = torch.ops.aten


MAX_FUSED_WEIGHT = 512
"""The largest matrix, in elements, whose product is written out for one row. A larger one takes a block of rows."""


def _takes_blocks(w: Value) -> bool:
    if w.domain is not Domain.NONE or w.size <= MAX_FUSED_WEIGHT:
        return False
    if len(w.shape) != 2:
        raise NotFusable
    return True


def _matmul(out: V.Shape, x: Value, w: Value) -> Value:
    if _takes_blocks(w):
        return V.product(x, w, transposed=False)
    if len(w.shape) == 1:
        return sum_over(x * w, [-1])
    if w.shape[-1] < w.shape[-2]:
        # Keep the longer axis innermost, where the vector lanes are.
        w = transposed(w.shape, w, -1, -2)
        return sum_over(V.reshape(x, (*x.shape[:-1], 1, x.shape[-1])) * _per_matrix_row(w), [-1])
    return sum_over(V.reshape(x, (*x.shape, 1)) * _per_matrix_row(w), [-2])


def _per_matrix_row(w: Value) -> Value:
    return w if len(w.shape) == 2 else V.reshape(w, (*w.shape[:-2], 1, *w.shape[-2:]))


def _linear(out: V.Shape, x: Value, w: Value, bias: Value | None) -> Value:
    if _takes_blocks(w):
        product = V.product(x, w, transposed=True)
    else:
        product = V.reshape(_matmul(out, x, V.permute(w, range(len(w.shape))[::-1])), out)
    return product if bias is None else product + bias


def _rows(node: Node) -> list[Node]:
    """Those of the left operand; of both, if each row has a matrix of its own."""
    x, other = node.args[:2]
    if len(shape(other)) == len(shape(x)) >= 3 and shape(other)[0] == shape(x)[0]:
        return node.all_input_nodes
    return [x] if other is not x and len(shape(x)) >= 2 and len(shape(other)) <= 2 else []


def _contracted_rows(node: Node) -> list[Node]:
    given, wanted = node.args[0].split("->")
    having = {x: names for x, names in zip(node.args[1:], given.split(","), strict=True) if wanted[0] in names}
    return list(having) if len(node.args) == 3 and all(x[0] == wanted[0] for x in having.values()) else []


def _contract(out: V.Shape, equation: str, *operands: Value) -> Value:
    given, wanted = equation.split("->")
    if any(x.domain is Domain.NONE and x.size > MAX_FUSED_WEIGHT for x in operands):
        raise NotFusable
    order = list(dict.fromkeys(wanted + given.replace(",", "")))[1:]
    factors = []
    for x, names in zip(operands, given.replace(wanted[0], "").split(","), strict=True):
        sizes = dict(zip(names, x.shape, strict=True))
        x = V.permute(x, [names.index(name) for name in order if name in names])
        factors.append(V.reshape(x, tuple(sizes.get(name, 1) for name in order)))
    return sum_over(factors[0] * factors[1], range(len(wanted), len(order) + 1))


register(aten.linear.default, role=Role.PRODUCT, rows=_rows, lower=_linear)
register(aten.matmul.default, aten.bmm.default, role=Role.PRODUCT, rows=_rows, lower=_matmul)
register(ops.typed_linear, role=Role.PRODUCT, rows=lambda node: list(node.args[:2]))
register(ops.contract, role=Role.PRODUCT, rows=_contracted_rows, lower=_contract)
register(aten.addmm.default, role=Role.PRODUCT)
