"""Writes out small contractions, a component at a time, and skips their zero coefficients.

A row of shape [32, 3] has three components, each a vector of 32 channels:

    sum(einsum("ui,j,ijk->uk", x[src], y, C))   ->   for each k: sum(x0[src] * y1 * 0.7 + x1[src] * y0 * 0.7 + ...)

Every operation is then on whole vectors, and no product of a row's components is ever held. Rows are taken apart and
put together again on nodes. This comes before differentiation, so each derivative has the same form.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnopt.ir import values as V
from gnnopt.ir.coefficients import LEAST_CHANNELS, MAX_TERMS, is_sparse
from gnnopt.ir.domain import Domain
from gnnopt.ir.info import info
from gnnopt.ir.program import Program
from gnnopt.ir.recursion import shallow
from gnnopt.ir.region import Region
from gnnopt.ir.rewrites import RewriteKind
from gnnopt.ir.values import Op, Value

_MAX_COMPONENTS, _MAX_SUMMED = 81, 16
_MAX_COMPUTED = 16 * MAX_TERMS
_MOVES = V.IDENTITIES | V.LAYOUT - {Op.SUM}

Places = range | tuple[int, ...]
"""Positions in a flattened row. A component that repeats one number has only that one."""
Labels = NDArray[np.int64]
"""For each number of a row, the component that it is best computed in; -1 if that does not matter."""


class _Unsuited(Exception):
    """The region stays as it is."""


def unroll_contractions(program: Program) -> None:
    for node in [x for x in program.graph.nodes if isinstance(x.target, Region)]:
        region = node.target
        given = zip(region.inputs, node.args[1:], strict=True)
        known = {x: y.target.tensor.numpy(force=True) for x, y in given if is_sparse(y)}
        try:
            outputs = _Unroller(region.outputs, known).outputs()
        except _Unsuited:
            continue
        if outputs != region.outputs:
            region.outputs, info(node).is_unrolled = outputs, True
            note = "small contractions written out" + ", without their zero coefficients" * bool(known)
            program.note_rewrite("fuse", note, node, RewriteKind.UNROLLED)


def _moved(array: NDArray[Any], x: Value, fill: int = -1) -> NDArray[Any]:
    """What the layout operator `x` makes of an array with its operand's shape."""
    if x.op is Op.EXPAND:
        return np.broadcast_to(array, x.shape)
    if x.op is Op.PERMUTE:
        return array.transpose(x.attr)
    if x.op is Op.SLICE:
        return array.take(range(x.attr[1], x.attr[1] + x.shape[x.attr[0]]), x.attr[0])
    if x.op is Op.PAD:
        axis, start = x.attr
        margins = [(start, size - start - array.shape[i]) if i == axis else (0, 0) for i, size in enumerate(x.shape)]
        return np.pad(array, margins, constant_values=fill)
    return array.reshape(x.shape)


def _positions(shape: V.Shape) -> NDArray[np.int64]:
    return np.arange(math.prod(shape)).reshape(shape)


def _places(positions: NDArray[np.int64]) -> Places:
    first, *rest = listed = positions.tolist()
    if not rest or listed.count(first) == len(listed):
        return range(first, first + 1)
    even = range(first, listed[-1] + 1, rest[0] - first) if rest[0] > first else range(0)
    return even if list(even) == listed else tuple(listed)


def _along(shape: V.Shape, axis: int) -> Labels:
    return np.broadcast_to(_positions(shape).take([0], axis), shape)


def _sum(terms: Sequence[Value | None]) -> Value | None:
    """None stands for zero."""
    return functools.reduce(operator.add, present) if (present := [x for x in terms if x is not None]) else None


def _is_joined(x: Value) -> bool:
    """Whether it is a concatenation, perhaps scaled. A component needs one part, and no zeros round the others."""
    while x.op in (Op.MUL, Op.DIV, Op.RESHAPE, Op.SLICE) and x.domain is Domain.EDGE:
        x = x.args[0]
    return x.op is Op.ADD and x.args[1].op is Op.PAD


class _Unroller:
    def __init__(self, outputs: list[Value], known: dict[Value, NDArray[Any]]) -> None:
        self._roots, self._known, self._order = outputs, known, V.walk(outputs)
        self._labels: dict[Value, Labels] = {}
        self._wholes: dict[Value, Value] = {}
        self._components: dict[tuple[Value, Places], Value | None] = {}
        self._sources: dict[Value, NDArray[np.int64]] = {}
        for x in self._order:
            if x.op in _MOVES and x.args[0] in known:
                known[x] = _moved(known[x.args[0]], x, 0)
            elif x.kind == "real" and x.domain is not Domain.NONE and (labels := self._label(x)) is not None:
                self._labels[x] = labels
        for x in filter(self._is_short_sum, self._order if self._labels else ()):
            self._labels[x.args[0]] = _along(x.args[0].shape, len(x.shape) - 1)
            self._labels[x] = _along(x.shape, len(x.shape) - 1)

    def outputs(self) -> list[Value]:
        return [self._whole(x) for x in self._roots] if self._labels else self._roots

    # Which numbers go together

    def _label(self, x: Value) -> Labels | None:
        given = [self._labels[arg] for arg in x.args if arg in self._labels]
        if x.op is Op.PRODUCT:
            is_sparse = x.args[1] in self._known and x.size // x.shape[-1] >= LEAST_CHANNELS
            return np.broadcast_to(np.arange(x.shape[-1]), x.shape) if is_sparse else None
        if not given:
            return self._first_label(x) if x.op in (Op.MUL, Op.DIV) else None
        if x.op is Op.EXPAND:
            counts = [new // old for new, old in zip(x.shape, x.args[0].shape, strict=True)]
            # Lone numbers gain their channels here.
            if max(counts) >= LEAST_CHANNELS and len(np.unique(given[0])) == given[0].size:
                counts[counts.index(max(counts))] = 1
            return _moved(np.where(given[0] < 0, -1, given[0] * math.prod(counts) + _positions(tuple(counts))), x)
        if x.op in _MOVES:
            return _moved(given[0], x)
        if x.op is Op.SUM:
            first = given[0][tuple(slice(size) for size in x.shape)]
            return first if len(np.unique(first)) < len(np.unique(given[0])) and x.size > 1 else None
        if x.op in V.POINTWISE:
            return functools.reduce(lambda a, b: np.where((a >= 0) | (b < 0), a, b + a.max() + 1), given)
        return given[0] if x.op is Op.EDGE_SUM else None

    def _first_label(self, x: Value) -> Labels | None:
        """A product by coefficients, or one on edges whose last axes are too short and odd to fill vectors."""
        for arg in (arg for arg in x.args if arg in self._known):
            narrow = arg.args[0].shape if arg.op is Op.EXPAND else arg.shape
            sizes = [size if own == 1 else 1 for size, own in zip(x.shape, narrow, strict=True)]
            is_wide = max(sizes, default=0) >= LEAST_CHANNELS
            return _along(x.shape, sizes.index(max(sizes))) if is_wide else _positions(x.shape)
        if x.domain is not Domain.EDGE or max(x.shape, default=0) < LEAST_CHANNELS:
            return None
        axis = x.shape.index(max(x.shape))
        inner = math.prod(x.shape[axis + 1 :])
        is_awkward = inner % 2 and inner > 1 and x.size // x.shape[axis] <= _MAX_COMPONENTS
        return _along(x.shape, axis) if is_awkward and any(arg.op is Op.EXPAND for arg in x.args) else None

    def _is_short_sum(self, x: Value) -> bool:
        """A few numbers times as many rows of channels, which would otherwise be broadcast and summed in memory."""
        if x.op is not Op.SUM or x.domain is not Domain.EDGE or x.args[0] in self._labels or x.args[0].op is not Op.MUL:
            return False
        return x.size == x.shape[-1] >= LEAST_CHANNELS and x.args[0].size <= _MAX_SUMMED * x.size

    # Whole rows

    @shallow
    def _whole(self, x: Value) -> Value:
        if x not in self._wholes:
            if x in self._labels:
                self._wholes[x] = V.spread(V.reshape(self._joined(x), x.shape), x.domain)
            elif x.op is Op.SLICE and x.size == 1 and x.domain is Domain.EDGE and _is_joined(x.args[0]):
                self._wholes[x] = V.spread(V.reshape(self._component(x, range(1)) or V.const(0), x.shape), x.domain)
            else:
                args = [self._whole(arg) for arg in x.args]
                self._wholes[x] = V.make(x.op, args, x.domain, x.shape, x.kind, x.attr)
        return self._wholes[x]

    def _joined(self, x: Value) -> Value:
        """The flattened row, block by block. In a block the components take turns, or there is only one."""
        labels, start, blocks = self._labels[x].ravel(), 0, []
        while start < x.size:
            if labels[start] < 0:
                first: Places = range(start, start + int(np.append(labels[start:] >= 0, True).argmax()))
            else:
                first = _places(np.flatnonzero(labels == labels[start]))
            if not isinstance(first, range) or first.start != start or start + len(first) * first.step > x.size:
                raise _Unsuited
            length, count = len(first), first.step
            parts = [self._component(x, range(start + i, first[-1] + i + 1, count)) for i in range(count)]
            rows = [
                y and V.pad(V.reshape(V.expand(y, (length,)), (1, length)), 0, i, count) for i, y in enumerate(parts)
            ]
            if (block := _sum(rows)) is not None:
                blocks.append(V.pad(V.reshape(V.permute(block, (1, 0)), (length * count,)), 0, start, x.size))
            start += length * count
        return _sum(blocks) or V.const(0, (x.size,))

    # Components

    @shallow
    def _component(self, x: Value, places: Places) -> Value | None:
        """Those numbers of `x`; or one, if they are all that. None if they are zero."""
        if (x, places) not in self._components:
            if len(self._components) > _MAX_COMPUTED:
                raise _Unsuited
            self._components[x, places] = self._compute(x, places)
        return self._components[x, places]

    def _compute(self, x: Value, places: Places) -> Value | None:
        if x.op is Op.CONST or (x in self._known and len(set(self._known[x].flat[list(places)])) == 1):
            number = x.attr if x.op is Op.CONST else self._known[x].flat[places[0]]
            return V.const(number, (1,)) if number or x.op is Op.CONST else None
        if x.op in V.IDENTITIES:
            component = self._component(x.args[0], places)
            return V.detach(component) if component and x.op is Op.DETACH else component
        if x.op in _MOVES:
            sources = self._sources_of(x)[list(places)]
            if sources.max() < 0 or sources.min() >= 0:
                return None if sources.max() < 0 else self._component(x.args[0], _places(sources))
        if x.op is Op.GATHER and len(places) > 1:
            return self._across(x, places)
        if x not in self._labels and _is_joined(x):
            return self._pointwise(x, places)
        if x not in self._labels or x.op in _MOVES:
            return self._taken(x, places)
        if x.op is Op.EDGE_SUM:
            return self._across(x, places)
        if x.op is Op.PRODUCT:
            return self._product(x, places)
        if x.op is Op.SUM:
            return _sum([self._component(x.args[0], _places(terms)) for terms in self._sources_of(x)[:, list(places)]])
        return self._pointwise(x, places)

    def _sources_of(self, x: Value) -> NDArray[np.int64]:
        """The operand's position for each of the result's. A sum has a row of them for each term."""
        if x not in self._sources:
            positions = _positions(x.args[0].shape)
            if x.op is Op.SUM:
                summed = [axis for axis, size in enumerate(x.shape) if size == 1]
                self._sources[x] = np.moveaxis(positions, summed, range(len(summed))).reshape(-1, x.size)
            else:
                self._sources[x] = _moved(positions, x).ravel()
        return self._sources[x]

    def _across(self, x: Value, places: Places) -> Value | None:
        if (component := self._component(x.args[0], places)) is None:
            return None
        return V.make(x.op, (V.spread(component, x.args[0].domain),), x.domain, component.shape, x.kind, x.attr)

    def _pointwise(self, x: Value, places: Places) -> Value | None:
        if x.op is Op.MUL:
            # The coefficient first, so that what it would multiply by zero is never made.
            first, second = sorted(x.args, key=lambda arg: arg not in self._known)
            return (a := self._component(first, places)) and (b := self._component(second, places)) and b * a
        parts = [self._component(arg, places) for arg in x.args]
        return _sum(parts) if x.op is Op.ADD else V.apply(x.op, *(part or 0 for part in parts))

    def _product(self, x: Value, places: Places) -> Value | None:
        """Terms whose coefficients are of one size are added first."""
        operand, matrix = x.args[0], self._known[x.args[1]]
        rows, columns = np.divmod(np.array(places), x.shape[-1])
        if (columns != columns[0]).any():
            raise _Unsuited
        numbers = (matrix[columns[0]] if x.attr else matrix[:, columns[0]]).tolist()
        terms, order = [], sorted(np.flatnonzero(numbers).tolist(), key=lambda i: (abs(numbers[i]), -numbers[i]))
        for _, group in itertools.groupby(order, lambda i: abs(numbers[i])):
            parts = [(numbers[i], self._component(operand, _places(rows * operand.shape[-1] + i))) for i in group]
            if present := [(number, part) for number, part in parts if part is not None]:
                (factor, total), *rest = present
                for number, part in rest:
                    total = total + part if number == factor else total - part
                terms.append(total * factor)
        return _sum(terms)

    def _taken(self, x: Value, places: Places) -> Value:
        """Out of a value that is computed whole. The components of one block share its transpose."""
        if not isinstance(places, range) or x in self._labels:
            raise _Unsuited
        row, length, count = V.reshape(self._whole(x), (x.size,)), len(places), places.step
        if count == 1:
            return V.narrow(row, 0, places.start, length)
        start = self._block_start(x, places)
        block = V.permute(V.reshape(V.narrow(row, 0, start, length * count), (length, count)), (1, 0))
        return V.reshape(V.narrow(block, 0, places.start - start, 1), (length,))

    def _block_start(self, x: Value, places: range) -> int:
        """Where the slice begins that holds these places, if `x` is read in slices."""
        size = len(places) * places.step
        readers = (y for y in self._order if y.op is Op.SLICE and y.size == size and len(y.shape) == 1)
        starts = [*(y.attr[1] for y in readers), places.start - places.start % size, min(places.start, x.size - size)]
        fitting = [start for start in starts if 0 <= places.start - start < places.step and 0 <= start <= x.size - size]
        if not fitting:
            raise _Unsuited
        return fitting[0]
