"""Pointwise steps. A formula of reals is written in region values, and so has the derivatives that kernels have.

formula(lambda x, mean: (x - mean) * (x - mean), x, mean)
computed(("where", ("gt", 0, ids), ("add", ids, count), ids))
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gnnopt.ir import derivatives
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.values import Op, Value
from gnnopt.native.assembly import FUNCTIONS
from gnnopt.native.steps import CODES, FAILURES, NoForm, Step, Symbol, Var, constant, word_of

Tree = Any
"""A `Var`, a number, or a tuple of a function's name and further trees."""
_TESTS = ("gt", "ge", "eq", "ne")


def shape_of(x: Var) -> Var:
    return x.emit("shape", dtype=torch.int64, rank=1)


def sum_to(gradient: Var, shape: Var, rank: int) -> Var:
    return gradient.emit("sum_to", shape, rank=rank)


def _emit(dtype: torch.dtype, roots: Sequence[Tree], types: Sequence[torch.dtype]) -> list[Var]:
    operands: dict[Any, Var] = {}
    constants: dict[int, None] = {}
    code: dict[int, tuple[str, list[Any]]] = {}

    def place(tree: Tree) -> Any:
        if isinstance(tree, Var):
            return operands.setdefault(tree.key, tree).key
        if not isinstance(tree, tuple):
            constants[word := word_of(tree, dtype)] = None
            return "constant", word
        if id(tree) not in code:
            code[id(tree)] = tree[0], [*map(place, tree[1:])]
        return id(tree)

    results = [*map(place, roots)]
    registers = {x: i for i, x in enumerate([*operands, *(("constant", word) for word in constants), *code])}
    evaluate = Symbol(f"reals{8 * dtype.itemsize}", "evaluate") if dtype.is_floating_point else 0
    words: list[Any] = [CODES[dtype], evaluate, len(constants), *constants]
    for result, kind in zip(results, types, strict=True):
        words += CODES.get(kind, 0), registers[result]
    for name, args in code.values():
        words += FUNCTIONS.index(name), *(registers[x] for x in (args * 3)[:3])
    given = list(operands.values())
    step, rank = Step("map", given, words, len(roots)), max((x.rank for x in given), default=0)
    return [Var(step, i, kind, rank) for i, kind in enumerate(types)]


def computed(tree: Tree, dtype: torch.dtype | None = None, *, within: torch.dtype = torch.int64) -> Var:
    """It has no derivative. `within` is the type of its arithmetic, in which integers divide with a floor."""
    is_test = isinstance(tree, tuple) and tree[0] in _TESTS
    return _emit(within, [tree], [dtype or (torch.bool if is_test else within)])[0]


def number(tree: Tree, dtype: torch.dtype | None = None, *, within: torch.dtype = torch.int64) -> Var:
    return replace(computed(tree, dtype, within=within), is_number=True)


def cast(x: Any, dtype: torch.dtype) -> Var:
    if not isinstance(x, Var):
        return constant(x, dtype)
    if x.dtype == dtype:
        return replace(x, is_number=False) if x.is_number else x
    within = next((kind for kind in (dtype, x.dtype) if kind.is_floating_point), torch.int64)
    if within not in CODES:
        raise NoForm(f"a tensor of {dtype}")
    return computed(x, dtype, within=within).derived([x], lambda g: [cast(g, x.dtype)])


def _evaluated(
    values: Sequence[Value], given: dict[Value, Var], within: torch.dtype, types: Sequence[torch.dtype]
) -> list[Var]:
    trees: dict[Value, Tree] = dict(given)
    for x in V.walk(values, given):
        if x not in given:
            args = [trees[arg] for arg in x.args]
            trees[x] = x.attr if x.op is Op.CONST else args[0] if x.op in V.IDENTITIES else (x.op.value, *args)
    return _emit(within, [trees[x] for x in values], types)


@functools.cache
def _leaf(position: int, is_mask: bool) -> Value:
    return V.argument(position, Domain.NONE, (), "mask" if is_mask else "real")


@functools.lru_cache(1024)
def _derivatives(y: Value, wanted: tuple[Value, ...]) -> dict[Value, Value]:
    return derivatives.gradients([(y, _leaf(-1, False))], wanted, {y: _leaf(-2, False)} if y.args else {})


def formula(
    build: Callable[..., Value], *operands: Var, within: torch.dtype | None = None, dtype: torch.dtype | None = None
) -> Var:
    """By default in the first operand's type."""
    kind = within or operands[0].dtype
    given = {_leaf(i, x.dtype == torch.bool): x for i, x in enumerate(operands)}
    value = build(*given)
    if not set(given) <= set(V.walk([value])):
        raise NoForm("an operand that gives only its shape")
    (y,) = _evaluated([value], given, kind, [dtype or (torch.bool if value.kind == "mask" else kind)])
    is_broadcast = [any(other.rank and other.key != x.key for other in operands) for x in operands]
    shapes = {x: shape_of(x) for x, flag in zip(operands, is_broadcast, strict=True) if x.origin and flag}

    def backward(g: Var) -> list[Var | None]:
        found = _derivatives(value, tuple(leaf for leaf, x in given.items() if x.origin))
        known = given | {_leaf(-1, False): g, _leaf(-2, False): y}
        hard = [leaf for leaf, part in found.items() if part not in known]
        parts = _evaluated([found[x] for x in hard], known, kind, [given[x].dtype for x in hard]) if hard else []
        whole = {leaf: cast(known[part], given[leaf].dtype) for leaf, part in found.items() if part in known}
        whole |= dict(zip(hard, parts, strict=True))
        return [
            sum_to(whole[leaf], shapes[x], x.rank) if leaf in whole and x in shapes else whole.get(leaf)
            for leaf, x in given.items()
        ]

    return y.derived(operands, backward)


def add(a: Var, b: Var) -> Var:
    return formula(Value.__add__, a, b) if a.dtype.is_floating_point else computed(("add", a, b), a.dtype)


def where(mask: Var, a: Var, b: Any) -> Var:
    if not a.dtype.is_floating_point:
        return computed(("where", mask, a, b), a.dtype)
    return formula(V.where, mask, a, constant(b), within=a.dtype)


def relu(x: Var) -> Var:
    """Backward reads the result, which the next layer keeps anyway."""
    y = computed(("where", ("ge", 0, x), 0, x), within=x.dtype)
    return y.derived([x], lambda g: [computed(("where", ("ge", 0, y), 0, g), within=x.dtype)])


def provided(x: Var, condition: Var, failure: str, message: str) -> Var:
    """`x`, if the condition holds everywhere."""
    attributes = FAILURES.index(failure) + 1, message
    return replace(x, step=Step("require", (condition, x), attributes), position=0)
