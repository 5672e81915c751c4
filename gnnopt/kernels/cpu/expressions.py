"""Prints region values as C, on demand, each in the outermost scope that can hold it.

A narrow value is a list of vector variables. They are printed one vector at a time from the result backwards, which
keeps few registers live. A wide value is a row in memory, and its pointwise work is one loop.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gnnopt.graph.structure import Side, opposite
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.recursion import shallow
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.cpu import lanes, nests
from gnnopt.kernels.plan import Kernel, stored_as

_MAX_VECTORS = 128
"""In a narrow value. Written-out vectors run up to twice as fast as loops, but take the C compiler longer."""
_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}


@dataclass(eq=False)
class Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)


Body = Callable[[Callable[[Value], str], int | None], list[str]]


class Action(NamedTuple):
    """See `Expressions.each_vector`."""

    x: Value
    scope: Scope
    body: Body


class Style(NamedTuple):
    width: int
    """The lanes of a vector."""
    block: int
    """Those within which a shuffle is cheap."""
    rolled: int | None = None
    """If given, values of this size or more are wide."""
    fuses: bool = False
    """Whether a loop may round a product and a sum as one."""


def _literal(number: float) -> str:
    text = "NAN_" if math.isnan(number) else "INF" if math.isinf(number) else repr(abs(number))
    return f"splat({'-' if math.copysign(1, number) < 0 else ''}{text})"


def _spell(x: Value, operands: list[str]) -> str:
    if x.op in _INFIX:
        return f" {_INFIX[x.op]} ".join(operands)
    if x.op is Op.WHERE and V.is_const(x.args[2], 0):
        return f"v_and({operands[0]}, {operands[1]})"
    return f"-{operands[0]}" if x.op is Op.NEG else f"v_{x.op}({', '.join(operands)})"


class Expressions:
    def __init__(self, kernel: Kernel, buffers: dict[Value, str], style: Style, narrow: dict[str, str]) -> None:
        """`narrow` has the type of each buffer of 16 bits."""
        self.kernel, self.buffers, self._style, self.narrow = kernel, buffers, style, narrow
        self.width, self.block = style.width, style.block
        self._least_wide = min(style.rolled or math.inf, _MAX_VECTORS * self.width + 1)
        self.waiting: list[Action] | None = None
        """If it is a list, `each_vector` only adds to it."""
        self.own_side = kernel.side
        """The end whose values the present row has. None in code that runs ahead of the rows."""
        self.task, self.row, self.edge = Scope(), Scope(), Scope()
        self.located: dict[Value, str] = {}
        """Values that this kernel has left in memory."""
        self.streams: dict[tuple[Value, str], None] = {}
        """Buffers that the present sweep reads out of order, and the index into each."""
        self.own_rows: dict[Value, None] = {}
        """Buffers in which the kernel reads the present row."""
        self.scratch_size = 0
        self._reads = set(kernel.reads)
        self._numbers = itertools.count()

    def is_wide(self, x: Value) -> bool:
        return x.size >= self._least_wide

    def count(self, x: Value) -> int:
        return -(-x.size // self.width)

    def scope(self, x: Value) -> Scope:
        return self.row if x.domain is self.kernel.domain else self.task if x.domain is Domain.NONE else self.edge

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def allocate(self, x: Value, rows: int = 1) -> str:
        pointer = lanes.at("scratch", self.scratch_size)
        self.scratch_size += -(-rows * x.size // self.width) * self.width
        return pointer

    def let(self, scope: Scope, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in scope.known:
            scope.known[expression] = self.fresh("t")
            scope.lines.append(f"const vec {scope.known[expression]} = {expression};")
        return scope.known[expression]

    def row_of(self, x: Value, index: str | None = None) -> str:
        """The address of the present row in the buffer of `x`."""
        if x.domain is Domain.NONE:
            return self.buffers[x]
        index = index or ("row" if x.domain is self.kernel.domain else "edge")
        if index == "row":
            self.own_rows[x] = None
        else:
            self.streams[x, index] = None
        return f"{self.buffers[x]} + {index} * {x.size}"

    def _index(self, end: Side) -> str:
        assert self.kernel.side
        return "neighbour" if end == opposite(self.kernel.side) else f"{end}_id"

    def index_arrays(self) -> dict[str, str]:
        """The array from which an edge takes each of its ids."""
        further = {self._index(x.attr[1]): self.buffers[x] for x in self.kernel.reads if x.op is Op.ENDS}
        return {"neighbour": "neighbours", "edge": "edge_ids"} | further

    def ahead(self) -> "Expressions":
        """For another function of the kernel, which shares its scratch memory but has no present row."""
        other = Expressions(self.kernel, self.buffers, self._style, self.narrow)
        other.own_side, other.scratch_size = None, self.scratch_size
        return other

    def address(self, x: Value) -> str | None:
        """Where the value already lies in memory, if it does."""
        if x in self.located:
            return self.located[x]
        if x in self._reads:
            return self.row_of(x)
        if x.op is Op.GATHER and x.attr != self.own_side:
            return self.row_of(stored_as(x.args[0]), self._index(x.attr))
        return self.address(x.args[0]) if self._is_alias(x) else None

    def _is_alias(self, x: Value) -> bool:
        if x in self.located or x in self._reads:
            return False
        return x.op in V.IDENTITIES or (x.op is Op.GATHER and x.attr == self.own_side)

    def resolve(self, x: Value) -> Value:
        while self._is_alias(x):
            x = x.args[0]
        return x

    def _survives(self, x: Value, columns: str) -> str:
        edge = "edge" if self.kernel.sweeps else "row"
        return f"survives({self.address(x.args[0])}, {edge}, {columns}, {x.attr})"

    def vector(self, x: Value, k: int) -> str:
        """Vector k of a narrow value."""
        x = self.resolve(x)
        scope = self.scope(x)
        if (x, k) not in scope.known:
            scope.known[x, k] = self.let(scope, self._vector(x, k, scope))
        return scope.known[x, k]

    @shallow
    def _vector(self, x: Value, k: int, scope: Scope) -> str:
        elements = lanes.layout(x.size, self.width)[k]
        if pointer := self.address(x):
            return lanes.load(pointer, x.size, self.width, k)
        if x.op is Op.CONST:
            return _literal(x.attr)
        if x.op is Op.EDGE_ID:
            return f"splat_id({'edge' if self.kernel.sweeps else 'row'})"
        if x.op is Op.SURVIVES:
            return self._survives(x, f"(uvec){{{', '.join(map(str, elements))}}}")
        if x.op in V.POINTWISE:
            operands = [self.vector(arg, k) for arg in x.args]
            # A concatenation is a sum of padded parts.
            parts = [name for name in operands if x.op is not Op.ADD or name != scope.known.get(lanes.ZERO)]
            return _spell(x, operands) if parts == operands else (parts or operands)[0]
        if self.is_wide(x.args[0]):
            return lanes.load(self.array(x), x.size, self.width, k)
        # A sum starts from zero, so it is never -0, which atan2 and division would tell apart.
        return f"{self._sum(x, scope)[k]} + {lanes.ZERO}" if x.op is Op.SUM else self._rearranged(x, elements, scope)

    def _rearranged(self, x: Value, elements: tuple[int, ...], scope: Scope) -> str:
        operand = x.args[0]
        if (x, "sources") not in scope.known:
            scope.known[x, "sources"] = dict(zip(*nests.nest(x).elements(), strict=True))
        sources = [scope.known[x, "sources"].get(element) for element in elements]
        if operand.size == 1 and None not in sources:
            return self.vector(operand, 0)
        if None not in sources and (pointer := self.address(operand)):
            if len(set(sources)) == 1:
                return f"load_one({lanes.at(pointer, sources[0])})"
            if sources == list(range(sources[0], sources[0] + self.width)):
                return f"load({lanes.at(pointer, sources[0])})"
        picked: list[lanes.Lane] = [None] * self.width
        for position, source in enumerate(sources):
            if source is not None:
                k, lane = lanes.locate(source, operand.size, self.width, position)
                picked[position] = (self.vector(operand, k), lane)
        return lanes.pick(picked, lambda expression: self.let(scope, expression))

    def _sum(self, x: Value, scope: Scope) -> list[str]:
        if (x, "sum") not in scope.known:
            operand = x.args[0]
            scope.known[x, "sum"] = lanes.reduce(
                nests.nest(x).elements()[0],
                x.size,
                self.width,
                self.block,
                lambda k: self.vector(operand, k),
                lambda name, k: self.let(scope, self.added(name, operand, lambda y: self.vector(y, k))),
                lambda expression: self.let(scope, expression),
            )
        return scope.known[x, "sum"]

    def added(self, total: str, x: Value, read: Callable[[Value], str]) -> str:
        """`total + x`, with a product fused into the sum."""
        product = stored_as(x)
        if product.op is Op.MUL and product not in self.located and product not in self._reads:
            return f"v_fma({read(product.args[0])}, {read(product.args[1])}, {total})"
        return f"{total} + {read(x)}"

    def summands(self, x: Value) -> list[Value]:
        """Two products that are added can each be fused into a running sum."""
        whole = self.resolve(x)
        if whole.op is Op.ADD and self.address(whole) is None and all(stored_as(y).op is Op.MUL for y in whole.args):
            return list(whole.args)
        return [x]

    @shallow
    def array(self, x: Value) -> str:
        """The address of a value, which is put in scratch memory if need be."""
        x = self.resolve(x)
        if pointer := self.address(x):
            return pointer
        scope = self.scope(x)
        if x.op is Op.SLICE and self.is_wide(x.args[0]) and (start := nests.offset_of(x)) is not None:
            return lanes.at(self.array(x.args[0]), start)
        if (x, "array") not in scope.known:
            pointer = self.allocate(x)
            if x.op in V.LAYOUT and (self.is_wide(x) or self.is_wide(x.args[0])):
                scope.lines.extend(nests.loops(x, pointer, self._reals(x.args[0], scope)))
            else:
                self.store(x, pointer, scope)
            scope.known[x, "array"] = pointer
        return scope.known[x, "array"]

    def _reals(self, x: Value, scope: Scope) -> str:
        """Its address, for code that reads no narrow numbers."""
        if kind := self.narrow.get((pointer := self.array(x)).partition(" ")[0]):
            scope.lines.append(f"widen_{kind}({(wide := self.allocate(x))}, {pointer}, {x.size});")
            return wide
        return pointer

    def store(self, x: Value, pointer: str, scope: Scope) -> None:
        if self.is_wide(x):
            self.each_vector(x, scope, lambda read, _: [f"store({pointer} + column, {read(x)});"])
        else:
            self.each_vector(x, scope, lambda read, k: lanes.store(pointer, x.size, self.width, k or 0, read(x)))

    def each_vector(self, x: Value, scope: Scope, body: Body) -> None:
        """Emit `body(read, k)` for each vector k of values shaped like `x`.

        For a wide value that is one loop, k is None, the vector is `step` numbers into a padded row and `column`
        numbers into a plain one.
        """
        if self.waiting is None:
            self.print_actions([Action(x, scope, body)])
        else:
            self.waiting.append(Action(x, scope, body))

    def print_actions(self, actions: list[Action]) -> None:
        """One on a narrow value, or any number on wide values of one size and scope."""
        x, scope, body = actions[0]
        if not self.is_wide(x):
            for k in range(self.count(x)):
                scope.lines.extend(body(lambda y, k=k: self.vector(y, k), k))  # type: ignore[misc]
            return
        loop = Scope()
        for action in actions:
            loop.lines.extend(action.body(lambda y: self._in_loop(y, loop, scope), None))
        last = x.size - self.width
        scope.lines.append(f"for (int step = 0; step < {x.size}; step += LANES) {{")
        scope.lines.append(f"const int column = {f'step < {last} ? step : {last}' if x.size % self.width else 'step'};")
        scope.lines.extend([*loop.lines, "}"])

    @shallow
    def _in_loop(self, x: Value, loop: Scope, scope: Scope) -> str:
        x = self.resolve(x)
        if x not in loop.known:
            computed_here = self._is_computed_in(x, scope)
            if x.op is Op.CONST:
                expression = _literal(x.attr)
            elif x.op is Op.EXPAND and x.args[0].size == 1 and self.address(x) is None:
                expression = self.vector(x.args[0], 0)
            elif x.op is Op.SURVIVES and computed_here:
                expression = self._survives(x, f"(uvec){{{', '.join(map(str, range(self.width)))}}} + (word)column")
            elif x.op in V.POINTWISE and computed_here:
                expression = self._pointwise(x, loop, scope)
            else:
                expression = f"load({self.array(x)} + column)"
            loop.known[x] = self.let(loop, expression)
        return loop.known[x]

    def _is_computed_in(self, x: Value, scope: Scope) -> bool:
        return self.address(x) is None and self.scope(x) is scope and (x, "array") not in scope.known

    def _pointwise(self, x: Value, loop: Scope, scope: Scope) -> str:
        for position in (1, 0) if self._style.fuses and x.op in (Op.ADD, Op.SUB) else ():
            product = self.resolve(x.args[position])
            if product.op is Op.MUL and product not in loop.known and self._is_computed_in(product, scope):
                other, a, b = [self._in_loop(y, loop, scope) for y in (x.args[1 - position], *product.args)]
                sign = "-" * (x.op is Op.SUB)
                return f"v_fma({sign * position}{a}, {b}, {sign * (1 - position)}{other})"
        return _spell(x, [self._in_loop(arg, loop, scope) for arg in x.args])
