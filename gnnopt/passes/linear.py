"""A linear map crosses concatenation, sums and scaling, until each piece can be hoisted."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from gnnopt.compat import operators as private
from gnnopt.ir import ops
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, arguments, calls, is_tensor, shape, value
from gnnopt.ir.recursion import shallow
from gnnopt.ir.rowwise import row_operands
from gnnopt.passes import costs
from gnnopt.passes.combinations import sum_of_weights
from gnnopt.passes.differences import is_beside_own_term, is_plain_sum, is_rounded, may_cancel, unless_short
from gnnopt.passes.equations import Term
from gnnopt.passes.hoist import has_fewer_rows

aten = torch.ops.aten

_WORTH_JOINING = 8
"""Two maps become one if that saves this many times what multiplying their matrices costs."""
_NARROW = 4
"""A difference of at most this many columns stays on the edge, where it is exact and cheap to multiply."""


@dataclass(frozen=True, eq=False)
class LinearMap:
    """A map of the last axis of `x`: a linear layer, a matrix product, or `(x * weight).sum(-1)`."""

    program: Program
    node: Node
    x: Node
    weight: Node
    bias: Node | None = None

    @classmethod
    def match(cls, program: Program, node: Node) -> "LinearMap | None":
        if calls(node, aten.linear.default, aten.matmul.default) and row_operands(node) == [node.args[0]]:
            return cls(program, node, *arguments(node).values())
        if not calls(node, aten.sum.dim_IntList) or not calls(product := node.args[0], aten.mul.Tensor):
            return None
        rows, dims = row_operands(product) or [], arguments(node)["dim"] or []
        if (
            len(rows) != 1
            or len(product.users) > 1
            or [dim % len(shape(product)) for dim in dims] != [len(shape(product)) - 1]
        ):
            return None
        weight = next((x for x in product.args if x is not rows[0] and is_tensor(x)), None)
        if weight is None or len(shape(product)) < 2 or shape(weight)[-1:] != shape(rows[0])[-1:]:
            return None
        return cls(program, node, rows[0], weight) if value(rows[0]).dtype == value(node).dtype else None

    def of(self, x: Node, start: int = 0) -> Node:
        """The map, without its bias, of the columns from `start` that `x` holds."""
        emit, weight = self.program.emit, self.weight
        if shape(x)[-1] != shape(self.x)[-1]:
            weight = emit(
                aten.slice.Tensor,
                weight,
                0 if calls(self.node, aten.matmul.default) else -1,
                start,
                start + shape(x)[-1],
            )
        if calls(self.node, aten.sum.dim_IntList):
            return emit(self.node.target, emit(aten.mul.Tensor, x, weight), *self.node.args[1:], **self.node.kwargs)
        return emit(self.node.target, x, weight)

    def biased(self, y: Node) -> Node:
        return y if self.bias is None else self.program.emit(aten.add.Tensor, y, self.bias)

    @property
    def keeps_rank(self) -> bool:
        return len(shape(self.node)) == len(shape(self.x))

    @shallow
    def moves(self, x: Node) -> bool:
        """Whether the map of `x` would end up wholly on nodes."""
        if may_cancel(x):
            is_wide = shape(x)[-1] > _NARROW and all(calls(term, ops.to_edges) for term in x.args)
            if not (is_wide and x is self.x and is_beside_own_term(self.node, x)):
                return False
        if is_plain_sum(x):
            return all(is_tensor(term) and shape(term) == shape(x) and self.moves(term) for term in x.args)
        return calls(x, ops.to_edges) and has_fewer_rows(x)


def split_concatenation(program: Program, node: Node) -> Node | None:
    """W [a, b] + c -> Wa a + Wb b + c, when some part can then move to nodes."""
    linear = LinearMap.match(program, node)
    if linear is None or not calls(linear.x, aten.cat.default):
        return None
    parts, dim = arguments(linear.x).values()
    if (dim + 1) % len(shape(linear.x)) or not any(linear.moves(part) for part in parts):
        return None
    if any(value(part).dtype != value(node).dtype or shape(part)[:-1] != shape(linear.x)[:-1] for part in parts):
        return None
    start, products = 0, []
    for part in parts:
        products.append(linear.of(part, start))
        start += shape(part)[-1]
    return linear.biased(functools.reduce(functools.partial(program.emit, aten.add.Tensor), products))


def cast_parts(program: Program, node: Node) -> Node | None:
    """cast([a, b]) -> [cast(a), cast(b)], which lays the concatenation open to a linear map under autocast."""
    if not calls(node, private.to_copy.default) or not calls(whole := node.args[0], aten.cat.default):
        return None
    parts, dim = arguments(whole).values()
    if not row_operands(whole) or not any(calls(part, ops.to_edges) for part in parts):
        return None
    return program.emit(aten.cat.default, [program.emit(node.target, x, **node.kwargs) for x in parts], dim)


def distribute_over_terms(program: Program, node: Node) -> Node | None:
    """W (a ± b) + c -> W a ± W b + c, when both products then move to nodes, and lose no digits there."""
    linear = LinearMap.match(program, node)
    if linear is None or not is_plain_sum(linear.x) or not linear.moves(linear.x):
        return None
    if may_cancel(linear.x) and not all(map(is_rounded, linear.x.args)):
        linear = replace(linear, weight=unless_short(program, linear.weight, linear.x))
    result = program.emit(linear.x.target, *map(linear.of, linear.x.args))
    info(result).is_regrouped = True
    return linear.biased(result)


def accumulate_product(program: Program, node: Node) -> Node | None:
    """(W a + c) + (V b + d) -> V b added onto W a + (c + d) as it is computed, on nodes, which saves a tensor."""
    if not is_plain_sum(node) or not calls(node, aten.add.Tensor) or program.domain(node) is Domain.EDGE:
        return None
    products = [x for x in node.all_input_nodes if calls(x, aten.linear.default, aten.matmul.default)]
    maps = [LinearMap.match(program, x) for x in products if len(x.users) == 1 and shape(x) == shape(node)]
    plain = [x for x in maps if x and len(shape(x.x)) == len(shape(x.weight)) == 2]
    if len(plain) < 2:
        return None
    first, second = sorted(plain, key=lambda x: x.bias is None)
    start = first.node
    if second.bias is not None:
        bias = sum_of_weights(program, [Term(1, first.bias), Term(1, second.bias)])
        start = program.emit(start.target, first.x, first.weight, bias)
    matrix = program.emit(aten.t.default, second.weight) if calls(second.node, aten.linear.default) else second.weight
    return program.emit(aten.addmm.default, start, second.x, matrix)


def scaled(node: Node) -> tuple[Any, Node] | None:
    """(s, x) if the node is `s * x`, where s is constant along the last axis and x has the node's type."""
    if calls(node, aten.mul.Tensor):
        for x, scale in (node.args, node.args[::-1]):
            whole = is_tensor(x) and (shape(x), value(x).dtype) == (shape(node), value(node).dtype)
            if whole and (not is_tensor(scale) or shape(scale)[-1:] in ((), (1,))):
                return scale, x
    return None


def cross_scale(program: Program, node: Node) -> Node | None:
    """W (s x) + c -> s (W x) + c, for a scalar s on each edge, when W x then moves to nodes."""
    linear = LinearMap.match(program, node)
    if linear is None or not linear.keeps_rank or not (parts := scaled(linear.x)) or not linear.moves(parts[1]):
        return None
    return linear.biased(program.emit(aten.mul.Tensor, linear.of(parts[1]), parts[0]))


def join_maps(program: Program, node: Node) -> Node | None:
    """V (s (W x + c)) + d -> s (V W) x + s V c + d, for a number s, when that takes fewer multiplications.

    The matrices are multiplied at each call, which costs little beside many rows and notices any change to them.
    """
    if not (outer := of_matrix(program, node)):
        return None
    scale, middle = (outer.x.args[1], outer.x.args[0]) if calls(outer.x, aten.mul.Tensor) else (1, outer.x)
    if is_tensor(scale) or type(scale) not in (int, float) or len(outer.x.users) > 1 or len(middle.users) > 1:
        return None
    if not (inner := of_matrix(program, middle)):
        return None
    first, between, last = (shape(x)[-1] for x in (inner.x, middle, node))
    rows = costs.numbers(node) // last
    if rows * (between * (first + last) - first * last) < _WORTH_JOINING * first * between * last + costs.REGION:
        return None
    emit = program.emit
    matrix = emit(aten.t.default, inner.weight) if calls(middle, aten.linear.default) else inner.weight
    matrix = emit(aten.t.default, emit(aten.mul.Tensor, outer.of(matrix), scale))
    bias = inner.bias and outer.biased(emit(aten.mul.Tensor, emit(node.target, inner.bias, outer.weight), scale))
    return emit(aten.linear.default, inner.x, matrix, bias or outer.bias)


def of_matrix(program: Program, node: Node) -> LinearMap | None:
    """In a type of 16 bits, the value between two maps is rounded."""
    found = None if calls(node, aten.sum.dim_IntList) else LinearMap.match(program, node)
    is_wide = value(node).dtype in (torch.float32, torch.float64) if found else False
    is_plain = found and len(shape(found.weight)) == 2 and (not found.bias or shape(found.bias) == shape(node)[-1:])
    return found if is_wide and is_plain and 0 not in shape(node) else None
