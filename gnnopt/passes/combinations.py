"""One form for a weighted sum, however it is spelt, and the rule that its products of one operand are one product.

stack([a, b]).mean(0)    sum([a, b]) / 2    0.5 * a + b / 2     ->   the terms (0.5, a) and (0.5, b)
x @ V + y + linear(x, W, c)                                     ->   x @ (V + W.T) + y + c
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from gnnopt.ir import ops
from gnnopt.ir.program import (
    Node,
    Program,
    arguments,
    calls,
    has_effect,
    is_static,
    is_tensor,
    shape,
    sort_nodes,
    value,
)
from gnnopt.ir.recursion import closure
from gnnopt.ir.registry import Role, has_role
from gnnopt.passes.equations import Term, by_number, product_of

aten = torch.ops.aten


def is_wide(node: Node) -> bool:
    """In 16 bits, another order of additions would show."""
    return is_tensor(node) and value(node).dtype in (torch.float32, torch.float64) and not has_effect(node)


def open_sums(program: Program) -> None:
    """A sum over a stack, and a chain of `addmm`, become additions, which are row-wise and make no copy."""
    has_changed = False
    for node in list(program.graph.nodes):
        if (
            calls(node, aten.sum.dim_IntList, aten.mean.dim, aten.addmm.default)
            and is_wide(node)
            and program.rows(node)
        ):
            with program.replacing(node):
                total = (_from_addmm if calls(node, aten.addmm.default) else _from_stack)(program, node)
            if total is not None:
                node.replace_all_uses_with(total)
                has_changed = True
    if has_changed:
        program.prune()


def _from_addmm(program: Program, node: Node) -> Node | None:
    given = arguments(node)
    is_chain = calls(given["self"], aten.add.Tensor) or any(calls(x, aten.addmm.default) for x in node.users)
    if not is_chain or given["beta"] != 1 or shape(given["self"]) != shape(node):
        return None
    product = program.emit(aten.matmul.default, given["mat1"], given["mat2"])
    return combine(program, [Term(1, given["self"]), Term(given["alpha"], product)])


def _from_stack(program: Program, node: Node) -> Node | None:
    """(w * stack([a, b])).sum(0) -> w[0] * a + w[1] * b, where the weights are optional."""
    emit, x, given = program.emit, node.args[0], arguments(node)
    number, above, below = product_of(x)
    whole = next((y for y in above if calls(y, aten.stack.default, aten.cat.default)), None)
    if whole is None or below or len(above) > 2 or {len(x.users), len(whole.users)} != {1} or shape(whole) != shape(x):
        return None
    (parts, dim), rank = arguments(whole).values(), len(shape(x))
    if len(parts) < 2 or [axis % rank for axis in given["dim"] or []] != [dim := dim % rank]:
        return None
    if calls(whole, aten.cat.default):
        if not all(calls(y, ops.reshape_rows) or has_role(y, Role.RESHAPE) for y in parts):
            return None
        parts = [y.args[0] for y in parts]
    if any((shape(y), value(y).dtype) != (shape(x)[:dim] + shape(x)[dim + 1 :], value(node).dtype) for y in parts):
        return None
    for weights in [y for y in above if y is not whole]:
        if (1,) * (rank - len(shape(weights))) + shape(weights) != (1,) * dim + (len(parts),) + (1,) * (rank - dim - 1):
            return None
        weights = emit(aten.reshape.default, weights, [len(parts)])
        parts = [emit(aten.mul.Tensor, y, emit(aten.select.int, weights, 0, i)) for i, y in enumerate(parts)]
    total = times(program, number, combine(program, [Term(1, y) for y in parts]))
    total = emit(aten.div.Tensor, total, len(parts)) if calls(node, aten.mean.dim) else total
    return total if shape(total) == shape(node) else emit(ops.reshape_rows, total, shape(node)[1:])


def _is_zero(x: Any) -> bool:
    return x.args[3] == 0 if calls(x, ops.filled) else x == 0


def _opened(node: Node) -> list[Term]:
    if not is_wide(node) or not calls(node, aten.add.Tensor, aten.sub.Tensor):
        return [term] if is_wide(node) and (term := by_number(node)) else []
    if type(alpha := arguments(node)["alpha"]) not in (int, float):
        return []
    terms = [Term(1, node.args[0]), Term(alpha if calls(node, aten.add.Tensor) else -alpha, node.args[1])]
    terms = [term for term in terms if not _is_zero(term.node)]
    if not all(is_tensor(x) and value(x).dtype == value(node).dtype for _, x in terms) or node.args[0] is node.args[1]:
        return []
    return terms if any(shape(x) == shape(node) for _, x in terms) else []


class Combination:
    """A sum, opened down to the values that are no sums or that something else uses too."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.inner: set[Node] = set()
        self.terms = [term for term in self._walk(None) if shape(term.node) == shape(root)]
        """Without those that are broadcast."""

    def _walk(self, only: Collection[Node] | None) -> Iterator[Term]:
        pending = [Term(1, self.root)]
        while pending:
            factor, node = pending.pop()
            is_own = node is self.root or (len(node.users) == 1 and shape(node) == shape(self.root))
            if is_own and (only is None or node in only) and (parts := _opened(node)):
                self.inner.add(node)
                pending += [Term(factor * own, x) for own, x in reversed(parts)]
            else:
                yield Term(factor, node)

    def replace(self, program: Program, taken: Collection[Node], made: list[Term]) -> None:
        """A part that holds no taken term stays as written, since it may be an exact difference."""
        above = closure(taken, lambda x: x.users if x is not self.root else ())
        terms = made + [term for term in self._walk(above) if term.node not in taken]
        shared = [term for term in terms if is_static(shape(term.node)) and shape(term.node) != shape(self.root)]
        if len(shared) > 1:
            terms = [term for term in terms if term not in shared] + [Term(1, sum_of_weights(program, shared))]
        self.root.replace_all_uses_with(combine(program, terms))


def combinations(program: Program) -> Iterator[Combination]:
    """The outermost ones, the last first."""
    seen: set[Node] = set()
    for root in reversed(list(program.graph.nodes)):
        if root not in seen and calls(root, aten.add.Tensor, aten.sub.Tensor) and _opened(root):
            seen |= (found := Combination(root)).inner
            yield found


def times(program: Program, factor: float, x: Node) -> Node:
    return x if factor == 1 else program.emit(aten.mul.Tensor, x, factor)


def combine(program: Program, terms: Iterable[Term]) -> Node:
    scaled = (times(program, *term) for term in terms)
    return functools.reduce(functools.partial(program.emit, aten.add.Tensor), scaled)


def sum_of_weights(program: Program, terms: Iterable[Term]) -> Node:
    """An addition gives both sides one gradient, and through views autograd would make it two parameters' `grad`.

    So even a factor of one is multiplied by, which gives each its own.
    """
    apart = [
        x if (factor, x.op) == (1, "placeholder") else program.emit(aten.mul.Tensor, x, factor) for factor, x in terms
    ]
    return combine(program, [Term(1, x) for x in apart])


def merge_products(program: Program) -> None:
    """x W + x V -> x (W + V). Both sides carry a product's rounding, so no exact difference is lost."""
    before = len(program.rewrites)
    for found in combinations(program):
        by_operand = defaultdict(list)
        for term in filter(_is_product, found.terms):
            by_operand[term.node.args[0]].append(term)
        if groups := [terms for terms in by_operand.values() if len(terms) > 1]:
            taken = {term.node for terms in groups for term in terms}
            with program.replacing(found.root):
                found.replace(program, taken, [Term(1, _merged(program, terms)) for terms in groups])
            program.note_rewrite("reorder", f"{len(taken)} products of one operand with summed weights", found.root)
    if len(program.rewrites) > before:
        sort_nodes(program.graph)
        program.prune()


def _is_product(term: Term) -> bool:
    node = term.node
    if not calls(node, aten.linear.default, aten.matmul.default) or len(node.users) > 1 or has_effect(node):
        return False
    return len(shape(node.args[1])) == 2 and is_static(shape(node.args[1]))


def _merged(program: Program, terms: list[Term]) -> Node:
    is_linear = any(calls(x, aten.linear.default) for _, x in terms)
    weights = [
        Term(
            factor, program.emit(aten.t.default, x.args[1]) if is_linear > calls(x, aten.linear.default) else x.args[1]
        )
        for factor, x in terms
    ]
    x, weight = terms[0].node.args[0], sum_of_weights(program, weights)
    if not is_linear:
        return program.emit(aten.matmul.default, x, weight)
    biases = [Term(factor, bias) for factor, y in terms if (bias := arguments(y).get("bias")) is not None]
    return program.emit(aten.linear.default, x, weight, sum_of_weights(program, biases) if biases else None)
