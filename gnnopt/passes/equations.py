"""One form for a contraction, however it is spelt: factors with a letter for each axis, and the result's letters.

bmm(x[:, None], w)      einsum("ei,eio->eo", x, w)      (x[:, :, None] * w).sum(1)      ->      x: ei, w: eio -> eo
"""

import math
import string
from typing import NamedTuple

import torch

from gnnopt.ir import ops
from gnnopt.ir.program import Node, arguments, calls, has_effect, is_static, is_tensor, shape, value

aten = torch.ops.aten

ONE = "."
"""Stands for the letter of any axis of length one."""


class Term(NamedTuple):
    factor: float
    node: Node


class Factor(NamedTuple):
    node: Node
    names: str


class Contraction(NamedTuple):
    factors: list[Factor]
    wanted: str
    number: float = 1
    """It multiplies the result."""
    added: Node = None
    """It is added after that."""


class Product(NamedTuple):
    number: float
    above: list[Node]
    below: list[Node]
    """The divisors."""


def by_number(node: Node) -> Term | None:
    """For `c * x`, `x / c` and `-x`."""
    if calls(node, aten.neg.default):
        return Term(-1, node.args[0])
    if not calls(node, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar):
        return None
    x, number = node.args
    if type(number) not in (int, float) or not 1e-12 < abs(number) < 1e12 or value(x).dtype != value(node).dtype:
        return None
    return Term(number if calls(node, aten.mul.Tensor, aten.mul.Scalar) else 1 / number, x)


def product_of(root: Node) -> Product:
    """A tree of multiplications and divisions, opened down to the values that something else uses too."""
    sides: tuple[list[Node], list[Node]] = [], []
    number, pending = 1.0, [(root, False)]
    while pending:
        node, divides = pending.pop()
        is_own = (node is root or len(node.users) == 1) and not has_effect(node)
        is_plain = is_own and all(is_tensor(x) and value(x).dtype == value(node).dtype for x in node.args)
        if is_own and (term := by_number(node)):
            number *= 1 / term.factor if divides else term.factor
            pending.append((term.node, divides))
        elif is_plain and calls(node, aten.mul.Tensor, aten.div.Tensor):
            pending += [(node.args[1], divides != calls(node, aten.div.Tensor)), (node.args[0], divides)]
        elif is_plain and calls(node, aten.reciprocal.default):
            pending.append((node.args[0], not divides))
        else:
            sides[divides].append(node)
    return Product(number, *sides)


def _named(x: Node, names: str) -> Factor:
    """The last letters are its own, as in broadcasting."""
    own = names[len(names) - len(shape(x)) :]
    return Factor(x, "".join(ONE if size == 1 else name for name, size in zip(own, shape(x), strict=True)))


def contraction(node: Node) -> Contraction | None:
    if not is_tensor(node) or has_effect(node):
        return None
    if calls(node, ops.contract):
        given, wanted = node.args[0].split("->")
        return Contraction(list(map(_named, node.args[1:], given.split(","))), _named(node, wanted).names)
    if calls(node, aten.sum.dim_IntList, aten.mean.dim):
        return _summed_product(node)
    is_added = calls(node, aten.baddbmm.default) and arguments(node)["beta"] == 1
    if not (is_added or calls(node, aten.matmul.default, aten.bmm.default)):
        return None
    a, b = node.args[is_added : is_added + 2]
    if min(len(shape(a)), len(shape(b))) < 2:
        return None
    batch = string.ascii_uppercase[: len(shape(node)) - 2]
    found = Contraction([_named(a, f"{batch}ik"), _named(b, f"{batch}kj")], _named(node, f"{batch}ij").names)
    return found._replace(number=arguments(node)["alpha"], added=node.args[0]) if is_added else found


def _summed_product(node: Node) -> Contraction | None:
    whole, given = node.args[0], arguments(node)
    if not calls(whole, aten.mul.Tensor, aten.div.Tensor) or len(whole.users) > 1 or not shape(whole):
        return None
    names, (number, above, below) = string.ascii_letters[: len(shape(whole))], product_of(whole)
    summed = {names[dim]: shape(whole)[dim] for dim in given["dim"] or []}
    if below or not summed or not is_static(tuple(summed.values())) or value(node).dtype != value(whole).dtype:
        return None
    factors = [_named(x.args[0] if calls(x, ops.expand_rows) else x, names) for x in above]
    if set(_named(whole, names).names) - {ONE, *(name for x in factors for name in x.names)} or 0 in summed.values():
        return None
    wanted = "".join(name for name in names if name not in summed or given["keepdim"])
    count = math.prod(summed.values()) if calls(node, aten.mean.dim) else 1
    return Contraction(factors, _named(node, wanted).names, number / count)
