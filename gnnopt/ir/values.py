"""The language of fused regions: one row's work, as expressions over small values of fixed shape.

Values are immutable and interned, so equal expressions are one object. The constructors simplify as they build.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Union
from weakref import WeakValueDictionary

import numpy as np

from gnnopt.graph.structure import Side
from gnnopt.ir.domain import Domain

Shape = tuple[int, ...]
Kind = Literal["real", "mask", "id", "seed"]
Operand = Union["Value", float]

PREDICATES = frozenset({"gt", "ge", "eq", "ne", "same_id", "and", "or", "not"})
POINTWISE = PREDICATES | {
    *("add", "sub", "mul", "div", "neg", "abs", "where", "pow"),
    *("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos"),
}
LAYOUT = frozenset({"expand", "sum", "slice", "pad", "permute"})
IDENTITIES = frozenset({"reshape", "detach", "spread"})
AMAXIMA = frozenset({"edge_amax", "edge_amax0"})
"""Maxima as torch takes them: see `ops.to_nodes`. They differ only in their derivatives."""
REDUCTIONS = AMAXIMA | {"edge_sum", "edge_max", "edge_argmax"}
"""Over the edges of one node. The operator `total` sums over all rows."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    op: str
    args: tuple["Value", ...]
    domain: Domain
    shape: Shape
    kind: Kind
    attr: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.op}:{self.domain.value}{list(self.shape)}"

    def __add__(self, other: Operand) -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return apply("div", other, self)

    def __neg__(self) -> "Value":
        return apply("neg", self)


_interned: WeakValueDictionary[tuple[Any, ...], Value] = WeakValueDictionary()


def make(op: str, args: Sequence[Value], domain: Domain, shape: Shape, kind: Kind = "real", attr: Any = None) -> Value:
    key = (op, tuple(args), domain, shape, kind, repr(attr))
    return _interned.setdefault(key, Value(op, tuple(args), domain, shape, kind, attr))


def argument(position: int, domain: Domain, shape: Shape, kind: Kind = "real") -> Value:
    return make("input", (), domain, shape, kind, position)


def const(number: float, shape: Shape = ()) -> Value:
    return make("const", (), Domain.NONE, shape, attr=float(number))


def degree(side: Side, domain: Domain) -> Value:
    return make("degree", (), domain, (), attr=side)


def is_const(x: Value, number: float) -> bool:
    return x.op == "const" and x.attr == number


def apply(op: str, *operands: Operand) -> Value:
    """A pointwise operator, broadcasting as NumPy does."""
    args = [x if isinstance(x, Value) else const(x) for x in operands]
    shape = np.broadcast_shapes(*(x.shape for x in args))
    args = [expand(x, shape) for x in args]
    if op in ("mul", "div") and is_const(args[1], 1):
        return args[0]
    if op == "mul" and is_const(args[0], 1):
        return args[1]
    if op == "neg" and args[0].op == "neg":
        return args[0].args[0]
    if args and all(x.op in ("expand", "const") for x in args):
        narrow = [const(x.attr) if x.op == "const" else x.args[0] for x in args]
        if np.broadcast_shapes(*(x.shape for x in narrow)) != shape:
            return expand(apply(op, *narrow), shape)
    domain = next((x.domain for x in args if x.domain is not Domain.NONE), Domain.NONE)
    return make(op, args, domain, shape, "mask" if op in PREDICATES else "real")


def where(mask: Value, then: Operand, otherwise: Operand) -> Value:
    return apply("where", mask, then, otherwise)


def _like(op: str, x: Value, shape: Shape, attr: Any = None) -> Value:
    return make(op, (x,), x.domain, shape, x.kind, attr)


def detach(x: Value) -> Value:
    return _like("detach", x, x.shape)


def spread(x: Value, domain: Domain) -> Value:
    """Give every row of `domain` a shared value."""
    return x if x.domain is domain else make("spread", (x,), domain, x.shape, x.kind)


def reshape(x: Value, shape: Shape) -> Value:
    if x.op == "const":
        return const(x.attr, shape)
    x = x.args[0] if x.op == "reshape" else x
    return x if x.shape == shape else _like("reshape", x, shape)


def expand(x: Value, shape: Shape) -> Value:
    if x.op == "const":
        return const(x.attr, shape)
    if x.shape == shape:
        return x
    x = x.args[0] if x.op == "expand" else x
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else _like("expand", x, shape)


def sum_to(x: Value, shape: Shape) -> Value:
    """Sum over the axes on which `shape`, of the same rank, is 1."""
    if x.shape == shape:
        return x
    if x.op == "neg":
        return -sum_to(x.args[0], shape)
    # A factor that is constant along the summed axes multiplies the narrow result instead.
    for position in {"mul": (1, 0), "div": (1,)}.get(x.op, ()):
        factor = x.args[position]
        narrow = const(factor.attr) if factor.op == "const" else factor.args[0] if factor.op == "expand" else factor
        if np.broadcast_shapes(narrow.shape, shape) == shape:
            return apply(x.op, sum_to(x.args[1 - position], shape), narrow)
    return _like("sum", x, shape)


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def narrow(x: Value, axis: int, start: int, length: int) -> Value:
    return x if length == x.shape[axis] else _like("slice", x, _resized(x.shape, axis, length), (axis, start))


def pad(x: Value, axis: int, start: int, length: int) -> Value:
    """Place `x` at `start` in zeros of that length along `axis`."""
    return x if length == x.shape[axis] else _like("pad", x, _resized(x.shape, axis, length), (axis, start))


def permute(x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, shape) if moved == sorted(moved) else _like("permute", x, shape, tuple(order))


def walk(roots: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """The roots and all that they depend on, operands first. A value in `stop` is listed but not entered."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        x, entered = stack.pop()
        if entered or x in stop:
            done[x] = None
        elif x not in done:
            stack.append((x, True))
            stack.extend((arg, False) for arg in reversed(x.args))
    return list(done)


def substitute(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """The same expressions, unsimplified, so that they round exactly as before."""
    new = dict(replacements)
    for x in walk(roots, replacements):
        if x not in new:
            new[x] = make(x.op, [new[arg] for arg in x.args], x.domain, x.shape, x.kind, x.attr)
    return [new[root] for root in roots]


def beneath(x: Value, ops: Container[str]) -> Value:
    """The first value, following first operands, that none of `ops` makes."""
    while x.op in ops:
        x = x.args[0]
    return x


def under_layout(x: Value, build: Callable[[Value], Value]) -> Value:
    """Apply `build`, which treats columns alike, beneath any reshaping and broadcasting of `x`."""
    if x.op == "reshape":
        return reshape(under_layout(x.args[0], build), x.shape)
    if x.op == "expand":
        return expand(under_layout(x.args[0], build), x.shape)
    return build(x)
