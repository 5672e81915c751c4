"""Prints region values as Triton, on demand, each in the outermost scope that can hold it."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.recursion import shallow
from gnnopt.ir.values import Op, Shape, Value
from gnnopt.kernels.plan import Kernel
from gnnopt.kernels.triton.blocks import WARP, block, padded, per_row, same_padding, strides
from gnnopt.kernels.triton.parts import Part
from gnnopt.kernels.triton.views import View, view_of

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


def plus(name: str, number: int) -> str:
    return f"{name} + {number}" if number else name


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
        buffer, offsets = f"{start} + {self.columns(shape, steps)}".split(" + ", 1)
        if live and 1 < math.prod(padded(shape)) < WARP:
            # Triton 3.6 repeats a short load in each layout that wants it, and can fail if a pointer is broadcast.
            offsets = f"({offsets})"
        return f"{buffer} + {offsets}", f", mask={' & '.join(conditions)}" if conditions else ""

    def load(self, start: str, shape: Shape, live: str | None, steps: Shape | None = None) -> str:
        addresses, mask = self.access(start, shape, live, steps)
        return f"tl.load({addresses}{mask}{', other=0' * bool(mask)})"

    def store(self, start: str, shape: Shape, name: str, scope: Scope, steps: Shape | None = None) -> None:
        addresses, mask = self.access(start, shape, scope.live, steps)
        scope.lines.append(f"tl.store({addresses}, {name}{mask})")

    def write(self, x: Value, part: Part, scope: Scope) -> None:
        """To the buffer of `x`."""
        name, shape = self.value(part.value), part.value.shape
        if self._narrow.get(x) == "bfloat16":
            name = self.call("nearest_bfloat16", name)
        self.store(self._address(View(x, (), part.start), shape), shape, name, scope, strides(x.shape))

    def call(self, function: str, *operands: object) -> str:
        """Of one in device.py."""
        self.calls.add(function)
        return f"{function}({', '.join(map(str, operands))})"

    @staticmethod
    def row_in(buffer: str, index: str, x: Value) -> str:
        return f"{buffer} + {_scaled(per_row(index, x.shape), x.size)}"

    def _address(self, view: View, shape: Shape) -> str:
        """Of the view's first number in the present row, ready for offsets of that shape."""
        stored, address = view.stored, self.buffers[view.stored]
        if stored.domain is not Domain.NONE:
            index = self.index(view.through or ("row" if stored.domain is self.kernel.domain else "edge"))
            address += f" + {_scaled(per_row(index, shape), stored.size)}"
        return plus(address, view.start)

    def _edge_id(self) -> str:
        return self.index("edge" if self.kernel.sweeps else "row")

    def _read(self, view: View, shape: Shape) -> str:
        stored, scope = view.stored, self.edge if view.through else self.scope(view.stored)
        if stored.op is Op.SURVIVES and stored not in self._reads:
            ids, columns = per_row(self._edge_id(), shape), plus(self.columns(shape, view.steps), view.start)
            return self.let(scope, self.call("survives", self.buffers[stored.args[0]], ids, columns, stored.attr))
        widen = f".to({self.real})" if stored in self._narrow else ""
        loaded = self.load(self._address(view, shape), shape, scope.live, view.steps)
        return self.let(scope, loaded + widen, lines=scope.loads)

    def value(self, x: Value) -> str:
        """The name of a block that holds the value."""
        scope = self.scope(x)
        if x not in scope.known:
            if view := view_of(x, self._reads, self.kernel.side):
                scope.known[x] = self._read(view, x.shape)
            else:
                scope.known[x] = self.let(scope, self._computed(x))
        return scope.known[x]

    @shallow
    def _computed(self, x: Value) -> str:
        if x.op is Op.CONST:
            return f"tl.full({block(x)}, {literal(x.attr)}, {self.real})"
        if x.op is Op.EDGE_ID:
            return self._edge_id()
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
        return self.call(_OURS[x.op], *operands) if x.op in _OURS else f"tl.{x.op}({', '.join(operands)})"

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
        sizes, view = (operand.shape[-1], x.shape[-1]), view_of(x.args[1], self._reads, self.kernel.side)
        assert view
        loaded = self.load(self._address(view, sizes), sizes, None, view.steps[::-1] if x.attr else view.steps)
        text = self.call("dot", self._matrix(operand), f"tl.reshape({loaded}.to({self.real}), {padded(sizes)})")
        return text if len(x.shape) == 1 else f"tl.reshape({text}, {block(x)})"

    def outer(self, x: Value, scope: Scope) -> str:
        """Its total over the rows of a block."""
        first, second = (self._matrix(operand, scope.live) for operand in x.args)
        return f"{self.call('dot', f'tl.trans({first})', second)}[None, :, :]"

    def _permute(self, x: Value, operand: Value) -> str:
        return f"tl.permute({self.value(operand)}, {(0, *(axis + 1 for axis in x.attr))})"

    def _reshape(self, x: Value, operand: Value) -> str:
        if same_padding(x.shape, operand.shape):
            return f"tl.reshape({self.value(operand)}, {block(x)})"
        column = self.columns(x.shape)
        axes = zip(operand.shape, strides(operand.shape), strict=True)
        return self._picked(x, operand, [f"{column} // {step} % {size}" for size, step in axes])

    def _slice(self, x: Value, operand: Value) -> str:
        return self._picked(x, operand, self._shifted(x, *x.attr))

    def _pad(self, x: Value, operand: Value) -> str:
        axis, start = x.attr
        position, size = self.axis(x.shape, axis), operand.shape[axis]
        inside = self.let(self.program, f"({position} >= {start}) & ({position} < {start + size})", "inside")
        part = self._picked(x, operand, self._shifted(x, axis, -start)) if size > 1 else self.value(operand)
        return f"tl.where({inside}, {part}, 0)"

    def _shifted(self, x: Value, axis: int, shift: int) -> list[str]:
        """The position along each of the operand's axes. Where it has no number, any within its block will do."""
        positions = [self.axis(x.shape, other) for other in range(len(x.shape))]
        size = padded(x.args[0].shape)[axis]
        positions[axis] = f"({plus(positions[axis], shift % size)}) % {size}"
        return positions

    def _picked(self, x: Value, operand: Value, positions: list[str]) -> str:
        terms = map(_scaled, positions, strides(padded(operand.shape)))
        places = f"tl.broadcast_to({self.let(self.program, ' + '.join(terms), 'i')}, {block(x)})"
        before, after = (".to(tl.int32)", ".to(tl.int1)") if x.kind == "mask" else ("", "")
        return self.call("pick", self.value(operand) + before, places) + after
