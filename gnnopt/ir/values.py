"""The language of fused regions: one row's work, as expressions over small values of fixed shape.

Values are immutable and interned, so equal expressions are one object. The constructors simplify as they build.
With `x` a row of 64 numbers on nodes and `w` a number on edges, a weighted sum over neighbours is

    edge_sum(mul(gather(x, "src"), expand(w)), "dst")
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, Union
from weakref import WeakValueDictionary

import numpy as np

from gnnopt.graph.structure import Side
from gnnopt.ir.domain import Domain

Shape = tuple[int, ...]
Kind = Literal["real", "mask", "id", "seed"]
Operand = Union["Value", float]


class Op(StrEnum):
    """The operators of regions. The printers spell a function by its value."""

    # Leaves. The last five name what a derivative or an online softmax is given.
    INPUT, CONST, DEGREE, EDGE_ID = "input", "const", "degree", "edge_id"
    ENDS = "ends"
    KEPT, GRADIENT, SHIFT, DECAY, THEIR_DECAY = "kept", "gradient", "shift", "decay", "their_decay"
    # Pointwise.
    ADD, SUB, MUL, DIV, NEG, ABS, WHERE, POW = "add", "sub", "mul", "div", "neg", "abs", "where", "pow"
    EXP, EXPM1, LOG, LOG1P, SQRT = "exp", "expm1", "log", "log1p", "sqrt"
    TANH, SIGMOID, ERF, SIN, COS = "tanh", "sigmoid", "erf", "sin", "cos"
    GT, GE, EQ, NE, SAME_ID, AND, OR, NOT = "gt", "ge", "eq", "ne", "same_id", "and", "or", "not"
    SURVIVES = "survives"
    # Within a row.
    EXPAND, SUM, SLICE, PAD, PERMUTE = "expand", "sum", "slice", "pad", "permute"
    RESHAPE, DETACH, SPREAD = "reshape", "detach", "spread"
    # With a matrix that all rows share. An outer product stands only beneath a total.
    PRODUCT, OUTER = "product", "outer"
    # Between domains.
    GATHER, TOTAL = "gather", "total"
    EDGE_SUM, EDGE_MAX, EDGE_ARGMAX = "edge_sum", "edge_max", "edge_argmax"
    EDGE_AMAX, EDGE_AMAX0 = "edge_amax", "edge_amax0"


PREDICATES = frozenset({Op.GT, Op.GE, Op.EQ, Op.NE, Op.SAME_ID, Op.AND, Op.OR, Op.NOT})
FUNCTIONS = frozenset({Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.TANH, Op.SIGMOID, Op.ERF, Op.SIN, Op.COS})
"""Of one operand, and costly."""
POINTWISE = PREDICATES | FUNCTIONS | {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.WHERE, Op.POW}
LAYOUT = frozenset({Op.EXPAND, Op.SUM, Op.SLICE, Op.PAD, Op.PERMUTE})
IDENTITIES = frozenset({Op.RESHAPE, Op.DETACH, Op.SPREAD})
CONTRACTIONS = frozenset({Op.PRODUCT, Op.OUTER})
"""They are computed for a block of rows at once."""
AMAXIMA = frozenset({Op.EDGE_AMAX, Op.EDGE_AMAX0})
"""Maxima as torch takes them: see `ops.to_nodes`. They differ only in their derivatives."""
REDUCTIONS = AMAXIMA | {Op.EDGE_SUM, Op.EDGE_MAX, Op.EDGE_ARGMAX}
"""Over the edges of one node. The operator `total` sums over all rows."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    op: Op
    args: tuple["Value", ...]
    domain: Domain
    shape: Shape
    kind: Kind
    attr: Any

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.op}:{self.domain.value}{list(self.shape)}"

    def __add__(self, other: Operand) -> "Value":
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> "Value":
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> "Value":
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return apply(Op.DIV, other, self)

    def __neg__(self) -> "Value":
        return apply(Op.NEG, self)


_interned: WeakValueDictionary[tuple[Any, ...], Value] = WeakValueDictionary()


def make(op: Op, args: Sequence[Value], domain: Domain, shape: Shape, kind: Kind = "real", attr: Any = None) -> Value:
    key = (op, tuple(args), domain, shape, kind, repr(attr))
    return _interned.get(key) or _interned.setdefault(key, Value(op, tuple(args), domain, shape, kind, attr))


def argument(position: int, domain: Domain, shape: Shape, kind: Kind = "real") -> Value:
    return make(Op.INPUT, (), domain, shape, kind, position)


def const(number: float, shape: Shape = ()) -> Value:
    return make(Op.CONST, (), Domain.NONE, shape, attr=float(number))


def degree(side: Side, domain: Domain) -> Value:
    return make(Op.DEGREE, (), domain, (), attr=side)


def is_const(x: Value, number: float) -> bool:
    return x.op is Op.CONST and x.attr == number


def apply(op: Op, *operands: Operand) -> Value:
    """A pointwise operator, broadcasting as NumPy does."""
    args = [x if isinstance(x, Value) else const(x) for x in operands]
    shapes = {x.shape for x in args}
    shape = np.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes.pop()
    args = [expand(x, shape) for x in args]
    if op in (Op.MUL, Op.DIV) and is_const(args[1], 1):
        return args[0]
    if op is Op.MUL and is_const(args[0], 1):
        return args[1]
    if op is Op.NEG and args[0].op is Op.NEG:
        return args[0].args[0]
    if args and all(x.op in (Op.EXPAND, Op.CONST) for x in args):
        narrow = [const(x.attr) if x.op is Op.CONST else x.args[0] for x in args]
        if np.broadcast_shapes(*(x.shape for x in narrow)) != shape:
            return expand(apply(op, *narrow), shape)
    domain = next((x.domain for x in args if x.domain is not Domain.NONE), Domain.NONE)
    return make(op, args, domain, shape, "mask" if op in PREDICATES else "real")


def where(mask: Value, then: Operand, otherwise: Operand) -> Value:
    return apply(Op.WHERE, mask, then, otherwise)


def _like(op: Op, x: Value, shape: Shape, attr: Any = None) -> Value:
    return make(op, (x,), x.domain, shape, x.kind, attr)


def detach(x: Value) -> Value:
    return _like(Op.DETACH, x, x.shape)


def spread(x: Value, domain: Domain) -> Value:
    """Give every row of `domain` a shared value."""
    return x if x.domain is domain else make(Op.SPREAD, (x,), domain, x.shape, x.kind)


def reshape(x: Value, shape: Shape) -> Value:
    if x.op is Op.CONST:
        return const(x.attr, shape)
    x = x.args[0] if x.op is Op.RESHAPE else x
    return x if x.shape == shape else _like(Op.RESHAPE, x, shape)


def expand(x: Value, shape: Shape) -> Value:
    if x.op is Op.CONST:
        return const(x.attr, shape)
    if x.shape == shape:
        return x
    x = x.args[0] if x.op is Op.EXPAND else x
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else _like(Op.EXPAND, x, shape)


def sum_to(x: Value, shape: Shape) -> Value:
    """Sum over the axes on which `shape`, of the same rank, is 1."""
    if x.shape == shape:
        return x
    if x.op is Op.NEG:
        return -sum_to(x.args[0], shape)
    # A factor that is constant along the summed axes multiplies the narrow result instead.
    for position in {Op.MUL: (1, 0), Op.DIV: (1,)}.get(x.op, ()):
        factor = x.args[position]
        narrow = const(factor.attr) if factor.op is Op.CONST else factor.args[0] if factor.op is Op.EXPAND else factor
        if np.broadcast_shapes(narrow.shape, shape) == shape:
            return apply(x.op, sum_to(x.args[1 - position], shape), narrow)
    return _like(Op.SUM, x, shape)


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def narrow(x: Value, axis: int, start: int, length: int) -> Value:
    return x if length == x.shape[axis] else _like(Op.SLICE, x, _resized(x.shape, axis, length), (axis, start))


def pad(x: Value, axis: int, start: int, length: int) -> Value:
    """Place `x` at `start` in zeros of that length along `axis`."""
    return x if length == x.shape[axis] else _like(Op.PAD, x, _resized(x.shape, axis, length), (axis, start))


def permute(x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, shape) if moved == sorted(moved) else _like(Op.PERMUTE, x, shape, tuple(order))


def product(x: Value, matrix: Value, *, transposed: bool) -> Value:
    """The last axis of `x` times a shared matrix, or times its transpose."""
    return make(Op.PRODUCT, (x, matrix), x.domain, (*x.shape[:-1], matrix.shape[not transposed]), attr=transposed)


def outer(a: Value, b: Value) -> Value:
    """Of their last axes, summed over the others."""
    return make(Op.OUTER, (a, b), a.domain, (a.shape[-1], b.shape[-1]))


def walk(roots: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """The roots and all that they depend on, operands first. A value in `stop` is listed but not entered."""
    done: dict[Value, None] = {}
    stack: list[tuple[Any, Iterator[Value]]] = [(None, iter(roots))]
    while stack:
        for x in stack[-1][1]:
            if x not in done:
                if x.args and x not in stop:
                    stack.append((x, iter(x.args)))
                    break
                done[x] = None
        else:
            done[stack.pop()[0]] = None
    return list(done)[:-1]


def substitute(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """The same expressions, unsimplified, so that they round exactly as before."""
    new = dict(replacements)
    for x in walk(roots, replacements):
        if x not in new:
            new[x] = make(x.op, [new[arg] for arg in x.args], x.domain, x.shape, x.kind, x.attr)
    return [new[root] for root in roots]


def beneath(x: Value, ops: Container[Op]) -> Value:
    """The first value, following first operands, that none of `ops` makes."""
    while x.op in ops:
        x = x.args[0]
    return x


def under_layout(x: Value, build: Callable[[Value], Value]) -> Value:
    """Apply `build`, which treats columns alike, beneath any reshaping and broadcasting of `x`."""
    if x.op is Op.RESHAPE:
        return reshape(under_layout(x.args[0], build), x.shape)
    if x.op is Op.EXPAND:
        return expand(under_layout(x.args[0], build), x.shape)
    return build(x)
