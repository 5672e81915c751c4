"""Prints region values as Triton, on demand, each in the outermost scope that can hold it."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from gnnopt.graph.structure import opposite
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.recursion import shallow
from gnnopt.ir.values import Op, Shape, Value
from gnnopt.kernels.plan import Kernel, stored_as
from gnnopt.kernels.triton.blocks import MIN_DOT, block, padded, padded_size, per_row, same_padding, strides, tuple_of

_INFIX = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|"},
    **{Op.GT: ">", Op.GE: ">=", Op.EQ: "==", Op.NE: "!=", Op.SAME_ID: "=="},
}
_PREFIX = {Op.NEG: "-", Op.NOT: "~"}
_OURS = {Op.EXPM1: "expm1", Op.LOG1P: "log1p", Op.TANH: "tanh", Op.SIGMOID: "sigmoid", Op.POW: "power"}


@dataclass
class Scope:
    live: str | None = None
    """The mask of the rows that have work here."""
    lines: list[str] = field(default_factory=list)
    known: dict[Any, str] = field(default_factory=dict)
    loads: list[str] | None = None
    """Where its loads are printed, if ahead of its other lines."""
    suffix: str = ""
    """Tells apart the ids of the edges that an unrolled step takes."""


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def _scaled(name: str, factor: int) -> str:
    return name if factor == 1 else f"{name} * {factor}"


class Expressions:
    def __init__(self, kernel: Kernel, buffers: dict[Value, str], real: str, narrow: dict[Value, str]) -> None:
        """`narrow` has the type of each buffer of 16 bits."""
        self.kernel, self.buffers, self.real, self._narrow = kernel, buffers, real, narrow
        self.program, self.row, self.edge = Scope(), Scope("has_row"), Scope("has_edge")
        self.indices: set[str] = set()
        """Which of an edge's ids the present sweep reads."""
        self.calls: set[str] = set()
        self._reads = set(kernel.reads)
        self._numbers = itertools.count()

    def scope(self, x: Value) -> Scope:
        return self.program if x.domain is Domain.NONE else self.row if x.domain is self.kernel.domain else self.edge

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def let(self, scope: Scope, expression: str, stem: str = "t", lines: list[str] | None = None) -> str:
        if expression.isidentifier():
            return expression
        if expression not in scope.known:
            scope.known[expression] = self.fresh(stem)
            (scope.lines if lines is None else lines).append(f"{scope.known[expression]} = {expression}")
        return scope.known[expression]

    def index(self, kind: str) -> str:
        """The name of the present "row", "edge" or "neighbour"."""
        self.indices.add(kind)
        return kind if kind == "row" else kind + self.edge.suffix

    def axis(self, shape: Shape, axis: int) -> str:
        """The position along one axis."""
        view = ", ".join(":" if other == axis else "None" for other in range(-1, len(shape)))
        return self.let(self.program, f"tl.arange(0, {padded(shape)[axis]})[{view}]", "i")

    def columns(self, shape: Shape, steps: Shape | None = None) -> str:
        """Each element's offset in a row."""
        steps = steps or strides(shape)
        terms = [_scaled(self.axis(shape, axis), steps[axis]) for axis, size in enumerate(shape) if size > 1]
        return self.let(self.program, " + ".join(terms) or f"tl.zeros({(1, *shape)}, tl.int32)", "i")

    def _inside(self, shape: Shape, axes: Any = None) -> list[str]:
        ragged = [axis for axis in axes or range(len(shape)) if shape[axis] != padded(shape)[axis]]
        return [self.let(self.program, f"{self.axis(shape, axis)} < {shape[axis]}", "inside") for axis in ragged]

    def access(self, start: str, shape: Shape, live: str | None, steps: Shape | None = None) -> tuple[str, str]:
        """The addresses of a value's elements, and the mask argument that goes with them."""
        conditions = ([per_row(live, shape)] if live else []) + self._inside(shape)
        return f"{start} + {self.columns(shape, steps)}", f", mask={' & '.join(conditions)}" if conditions else ""

    def load(self, start: str, shape: Shape, live: str | None, steps: Shape | None = None) -> str:
        addresses, mask = self.access(start, shape, live, steps)
        return f"tl.load({addresses}{mask}{', other=0' * bool(mask)})"

    def store(self, start: str, shape: Shape, name: str, scope: Scope) -> None:
        addresses, mask = self.access(start, shape, scope.live)
        scope.lines.append(f"tl.store({addresses}, {name}{mask})")

    def write(self, x: Value, scope: Scope) -> None:
        """To its buffer."""
        name = self.value(x)
        if self._narrow.get(x) == "bfloat16":
            self.calls.add("nearest_bfloat16")
            name = f"nearest_bfloat16({name})"
        self.store(self.row_of(x, x), x.shape, name, scope)

    @staticmethod
    def row_in(buffer: str, index: str, x: Value) -> str:
        return f"{buffer} + {_scaled(per_row(index, x.shape), x.size)}"

    def row_of(self, stored: Value, like: Value, index: str | None = None) -> str:
        """The address of the present row in the buffer of `stored`, seen with the shape of `like`."""
        if stored.domain is Domain.NONE:
            return self.buffers[stored]
        index = self.index(index or ("row" if stored.domain is self.kernel.domain else "edge"))
        return self.row_in(self.buffers[stored], index, like)

    def _in_memory(self, x: Value) -> tuple[Value, str | None, Scope] | None:
        """The buffer that holds the value's numbers in order, the index into it, and the scope that reads it."""
        if x in self._reads:
            return x, None, self.scope(x)
        if x.op is Op.GATHER and x.attr != self.kernel.side:
            is_further = self.kernel.side and x.attr != opposite(self.kernel.side)
            return stored_as(x.args[0]), f"{x.attr}_id" if is_further else "neighbour", self.edge
        return self._in_memory(x.args[0]) if x.op in (Op.RESHAPE, Op.DETACH, Op.GATHER) else None

    def _read(self, place: tuple[Value, str | None, Scope], whole: Value, shape: Shape, start: int = 0) -> str:
        """Load part of a value."""
        stored, index, scope = place
        address = self.row_of(stored, whole, index) + (f" + {start}" if start else "")
        widen = f".to({self.real})" if stored in self._narrow else ""
        return self.let(scope, self.load(address, shape, scope.live, strides(whole.shape)) + widen, lines=scope.loads)

    def value(self, x: Value) -> str:
        """The name of a block that holds the value."""
        scope = self.scope(x)
        if x not in scope.known:
            if place := self._in_memory(x):
                scope.known[x] = self._read(place, x, x.shape)
            else:
                scope.known[x] = self.let(scope, self._computed(x))
        return scope.known[x]

    @shallow
    def _computed(self, x: Value) -> str:
        edge = "edge" if self.kernel.sweeps else "row"
        if x.op is Op.CONST:
            return f"tl.full({block(x)}, {literal(x.attr)}, {self.real})"
        if x.op is Op.EDGE_ID:
            return self.index(edge)
        if x.op is Op.SURVIVES:
            self.calls.add("survives")
            ids = per_row(self.index(edge), x.shape)
            return f"survives({self.buffers[x.args[0]]}, {ids}, {self.columns(x.shape)}, {x.attr})"
        if x.op in V.POINTWISE:
            return self._pointwise(x)
        if x.op in (Op.DETACH, Op.GATHER):
            return self.value(x.args[0])
        if x.op in (Op.SPREAD, Op.EXPAND):
            return f"tl.broadcast_to({self.value(x.args[0])}, {block(x)})"
        return getattr(self, f"_{x.op}")(x, x.args[0])

    def _pointwise(self, x: Value) -> str:
        # Triton may round a literal to float32, and takes two of them for no block at all.
        is_plain = self.real == "tl.float32" and x.op in _INFIX and any(arg.op is not Op.CONST for arg in x.args)
        operands = [literal(arg.attr) if is_plain and arg.op is Op.CONST else self.value(arg) for arg in x.args]
        if x.op in _INFIX:
            return f" {_INFIX[x.op]} ".join(operands)
        if x.op in _PREFIX:
            return _PREFIX[x.op] + operands[0]
        if x.op in _OURS:
            self.calls.add(_OURS[x.op])
        return f"{_OURS.get(x.op, f'tl.{x.op}')}({', '.join(operands)})"

    def _sum(self, x: Value, operand: Value) -> str:
        axes = [axis for axis, size in enumerate(x.shape) if size != operand.shape[axis]]
        text = self.value(operand)
        if inside := self._inside(operand.shape, axes):
            text = f"tl.where({' & '.join(inside)}, {text}, 0)"
        for axis in reversed(axes):
            text = f"tl.sum({text}, {axis + 1}, keep_dims=True)"
        # A sum starts from zero, so it is never -0, which atan2 and division would tell apart.
        return f"{text} + 0"

    def _matrix(self, x: Value, live: str | None = None) -> str:
        """A value with one row for each vector along its last axis, and zeros wherever it has no numbers."""
        text, inside = self.value(x), [*([per_row(live, x.shape)] if live else []), *self._inside(x.shape)]
        text = f"tl.where({' & '.join(inside)}, {text}, 0)" if inside else text
        *others, last = padded(x.shape)
        rows = _scaled("ROWS", math.prod(others))
        return text if len(x.shape) == 1 else f"tl.reshape({text}, ({rows}, {last}))"

    def _product(self, x: Value, operand: Value) -> str:
        """The matrix is loaded where it is used, from the cache. Held for a whole loop, it would spill registers."""
        sizes = depth, width = operand.shape[-1], x.shape[-1]
        loaded = self.load(self.buffers[stored_as(x.args[1])], sizes, None, (1, depth) if x.attr else (width, 1))
        matrix = f"tl.reshape({loaded}.to({self.real}), {padded(sizes)})"
        text = _dot(self._matrix(operand), matrix, sizes)
        return text if len(x.shape) == 1 else f"tl.reshape({text}, {block(x)})"

    def outer(self, x: Value, scope: Scope) -> str:
        """Its total over the rows of a block."""
        first, second = (self._matrix(operand, scope.live) for operand in x.args)
        return f"{_dot(f'tl.trans({first})', second, x.shape)}[None, :, :]"

    def _permute(self, x: Value, operand: Value) -> str:
        return f"tl.permute({self.value(operand)}, {(0, *(axis + 1 for axis in x.attr))})"

    def _reshape(self, x: Value, operand: Value) -> str:
        if same_padding(x.shape, operand.shape):
            return f"tl.reshape({self.value(operand)}, {block(x)})"
        lead, column = "1" if x.domain is Domain.NONE else "ROWS", self.columns(x.shape)
        axes = zip(operand.shape, strides(operand.shape), strides(padded(operand.shape)), strict=True)
        source = " + ".join(_scaled(f"{column} // {old} % {size}", new) for size, old, new in axes if size > 1)
        source = self.let(self.program, f"tl.reshape({source}, (1, {padded_size(x)}))", "i")
        flat = f"tl.reshape({self.value(operand)}, ({lead}, {padded_size(operand)}))"
        return f"tl.reshape({_picked(x, flat, source, tuple_of([lead, padded_size(x)]), 1)}, {block(x)})"

    def _slice(self, x: Value, operand: Value) -> str:
        axis, start = x.attr
        if place := self._in_memory(operand):
            return self._read(place, operand, x.shape, start * strides(operand.shape)[axis])
        source_axis = f"tl.minimum({self.axis(x.shape, axis)} + {start}, {operand.shape[axis] - 1})"
        return _picked(x, self.value(operand), source_axis, block(x), axis + 1)

    def _pad(self, x: Value, operand: Value) -> str:
        axis, start = x.attr
        position = self.let(self.program, f"{self.axis(x.shape, axis)} - {start}", "i")
        inside = self.let(self.program, f"({position} >= 0) & ({position} < {operand.shape[axis]})", "inside")
        part = self.value(operand)
        if operand.shape[axis] > 1:
            part = _picked(x, part, f"tl.where({inside}, {position}, 0)", block(x), axis + 1)
        return f"tl.where({inside}, {part}, 0)"


def _dot(a: str, b: str, sizes: Shape) -> str:
    """Three passes through the tensor cores give float32's accuracy."""
    if min(padded(sizes)) >= MIN_DOT:
        return f'tl.dot({a}, {b}, input_precision="tf32x3")'
    return f"tl.sum({a}[:, :, None] * {b}[None, :, :], 1)"


def _picked(x: Value, source: str, positions: str, shape: str, axis: int) -> str:
    before, after = (".to(tl.int32)", ".to(tl.int1)") if x.kind == "mask" else ("", "")
    return f"tl.gather({source}{before}, tl.broadcast_to({positions}, {shape}), {axis}){after}"
