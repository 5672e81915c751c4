"""Writes an `einsum` over rows as products of two operands, in the cheapest order, with the rows kept first.

"eui,ej,ijk->euk"   ->   t = y @ c            "ej,ijk->eik": a product with a matrix that all rows share
                         m = x @ t            "eui,eik->euk": each row has a matrix of its own
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch

from gnnopt.ir import ops
from gnnopt.ir.program import Node, Program, is_static, shape

aten = torch.ops.aten

_MANY_ROWS = 10_000
_MAX_OPERANDS = 6


class _Operand(NamedTuple):
    node: Node
    names: str


def as_products(program: Program, node: Node) -> Node | None:
    given, wanted = node.args[0].split("->")
    operands = [_Operand(*pair) for pair in zip(node.args[1:], given.split(","), strict=True)]
    sizes = {name: size for x in operands for name, size in zip(x.names, shape(x.node), strict=True)}
    if not program.rows(node) or not is_static(tuple(sizes[x] for x in sizes if x != wanted[0])):
        return None
    if len(operands) > _MAX_OPERANDS or 0 in sizes.values():
        return None
    products = _Products(program, wanted[0], sizes)
    for first, second, kept in _cheapest(tuple(x.names for x in operands), wanted, sizes | {wanted[0]: _MANY_ROWS}):
        b, a = operands.pop(second), operands.pop(first)
        operands.append(products.pair(a, b, kept))
    return products.arranged(operands[0], [[x] for x in wanted[1:]])


def _cheapest(names: tuple[str, ...], wanted: str, sizes: dict[str, int]) -> list[tuple[int, int, str]]:
    """Each step takes two operands, by position, and appends their product with the axes that are still needed."""

    @functools.cache
    def search(left: tuple[str, ...]) -> tuple[int, list[tuple[int, int, str]]]:
        options = []
        for i, j in itertools.combinations(range(len(left)), 2):
            others, both = left[:i] + left[i + 1 : j] + left[j + 1 :], dict.fromkeys(left[i] + left[j])
            kept = "".join(x for x in both if x in wanted + "".join(others))
            cost, steps = search((*others, kept))
            work = math.prod(sizes[x] for x in both) + math.prod(sizes[x] for x in kept)
            options.append((cost + work, [(i, j, kept), *steps]))
        return min(options, default=(0, []))

    return search(names)[1]


class _Products(NamedTuple):
    program: Program
    row: str
    sizes: dict[str, Any]

    def arranged(self, x: _Operand, groups: list[list[str]]) -> Node:
        """The rows, if it has them, and then one axis for each group. Axes that no group names are summed."""
        emit, (node, names) = self.program.emit, x
        order = [name for name in [self.row, *itertools.chain(*groups)] if name in names]
        if spare := [i for i, name in enumerate(names) if name not in order]:
            node, names = emit(aten.sum.dim_IntList, node, spare), "".join(name for name in names if name in order)
        if order != list(names):
            node = emit(aten.permute.default, node, [names.index(name) for name in order])
        sizes = tuple(math.prod(self.sizes[name] for name in group if name in names) for group in groups)
        if self.row not in names:
            return emit(aten.reshape.default, node, sizes)
        return node if shape(node)[1:] == sizes else emit(ops.reshape_rows, node, sizes)

    def pair(self, a: _Operand, b: _Operand, kept: str) -> _Operand:
        emit, row = self.program.emit, self.row
        if row not in a.names + b.names:
            return _Operand(emit(ops.contract, f"{a.names},{b.names}->{kept}", a.node, b.node), kept)
        a, b = (a, b) if row in a.names else (b, a)
        both = [x for x in a.names if x in b.names and x != row]
        batch, summed = [x for x in both if x in kept], [x for x in both if x not in kept]
        left, right = ([x for x in y.names if x in kept and x not in both and x != row] for y in (a, b))
        names = row + "".join(batch + left + right)
        if math.prod(self.sizes[x] for x in summed) == 1:
            each = [[x] for x in names[1:]]
            return _Operand(emit(aten.mul.Tensor, self.arranged(a, each), self.arranged(b, each)), names)
        if batch and row not in b.names:
            return _Operand(emit(ops.contract, f"{a.names},{b.names}->{names}", a.node, b.node), names)
        lead = [batch] * bool(batch)
        own = [left] if left or row in b.names else []
        result = emit(
            aten.matmul.default, self.arranged(a, [*lead, *own, summed]), self.arranged(b, [*lead, summed, right])
        )
        return _Operand(emit(ops.reshape_rows, result, tuple(self.sizes[x] for x in names[1:])), names)
