"""Writes an `einsum` over rows as products of two operands, in the cheapest order, with the rows kept first.

"eui,ej,ijk->euk"   ->   t = y @ c            "ej,ijk->eik": a product with a matrix that all rows share
                         m = x @ t            "eui,eik->euk": each row has a matrix of its own
"""

import functools
import itertools
import math
import string
from typing import Any, NamedTuple

import torch

from gnnopt.compat.state import without_dispatch_modes
from gnnopt.ir import ops
from gnnopt.ir.coefficients import MAX_NUMBERS, is_coefficients, is_sparse
from gnnopt.ir.program import Node, Program, calls, is_static, shape

aten = torch.ops.aten

_MANY_ROWS = 10_000
_MAX_OPERANDS = 6


class _Operand(NamedTuple):
    node: Node
    names: str


def join_contractions(program: Program) -> None:
    """A chain of them that takes in coefficients becomes one. Its order was chosen with no thought of their zeros."""
    for node in [x for x in program.graph.nodes if calls(x, ops.contract)]:
        while inner := next((x for x in node.args[1:] if _joins(node, x)), None):
            join(program, node, inner)


def join(program: Program, node: Node, inner: Node) -> None:
    """Puts the operands of `inner` in its place."""
    given, wanted = node.args[0].split("->")
    names, position = given.split(","), node.args.index(inner)
    inner_given, inner_wanted = inner.args[0].split("->")
    summed = dict.fromkeys(x for x in inner_given if x not in inner_wanted + ",")
    renamed = dict(zip(summed, (x for x in string.ascii_letters if x not in given), strict=False))
    renamed |= zip(inner_wanted, names[position - 1], strict=True)
    names[position - 1] = inner_given.translate(str.maketrans(renamed))
    operands = (*node.args[1:position], *inner.args[1:], *node.args[position + 1 :])
    node.args = (f"{','.join(names)}->{wanted}", *operands)
    if not inner.users:
        program.graph.erase_node(inner)


def _joins(node: Node, inner: Node) -> bool:
    if not calls(inner, ops.contract) or node.args.count(inner) > 1:
        return False
    given, wanted = inner.args[0].split("->")
    # An outer product saves its several users nothing that they could not each do better.
    if len(inner.users) > 1 and set(given) - {*wanted, ","}:
        return False
    operands = [*node.args[1:], *inner.args[1:]]
    fits = len(operands) - 1 <= _MAX_OPERANDS and len(set(node.args[0])) + len(set(inner.args[0])) <= 52
    return fits and any(map(is_coefficients, operands))


def _density(node: Node) -> float:
    return int(node.target.tensor.count_nonzero()) / node.target.tensor.numel() if is_sparse(node) else 1


def as_products(program: Program, node: Node) -> Node | None:
    given, wanted = node.args[0].split("->")
    operands = [_Operand(*pair) for pair in zip(node.args[1:], given.split(","), strict=True)]
    sizes = {name: size for x in operands for name, size in zip(x.names, shape(x.node), strict=True)}
    if not program.rows(node) or not is_static(tuple(sizes[x] for x in sizes if x != wanted[0])):
        return None
    if len(operands) > _MAX_OPERANDS or 0 in sizes.values():
        return None
    products = _Products(program, wanted[0], sizes)
    with without_dispatch_modes():
        described = tuple((x.names, _density(x.node)) for x in operands)
    for first, second, kept in _cheapest(described, wanted, sizes | {wanted[0]: _MANY_ROWS}):
        b, a = operands.pop(second), operands.pop(first)
        operands.append(products.pair(a, b, kept))
    return products.arranged(operands[0], [[x] for x in wanted[1:]])


_Shapes = tuple[tuple[str, float], ...]
"""The axes of each operand, and the share of its numbers that are not known to be zero."""


def _cheapest(operands: _Shapes, wanted: str, sizes: dict[str, int]) -> list[tuple[int, int, str]]:
    """Each step takes two operands, by position, and appends their product with the axes that are still needed."""

    @functools.cache
    def search(left: _Shapes) -> tuple[float, list[tuple[int, int, str]]]:
        options = []
        for i, j in itertools.combinations(range(len(left)), 2):
            others, both = left[:i] + left[i + 1 : j] + left[j + 1 :], dict.fromkeys(left[i][0] + left[j][0])
            kept = "".join(x for x in both if x in wanted + "".join(names for names, _ in others))
            terms, size = math.prod(sizes[x] for x in both) * left[i][1] * left[j][1], math.prod(sizes[x] for x in kept)
            # Only a kernel skips zeros, and it takes only what has rows.
            share = min(terms / size, 1) if wanted[0] in both else 1
            cost, steps = search((*others, (kept, share)))
            if wanted[0] not in both and size > MAX_NUMBERS:
                cost += terms * _MANY_ROWS
            options.append((cost + terms + size * share, [(i, j, kept), *steps]))
        return min(options, default=(0, []))

    return search(operands)[1]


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
