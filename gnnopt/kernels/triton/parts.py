"""Computes a row in parts, so that joining and slicing move no number between threads.

A block is spread over threads, and a slice of it lies in the wrong ones. So a slice sinks to the loads, and whatever
follows a `cat` is computed, reduced and stored a part at a time:

    store(sum(cat([a, b]) * w[src]))   ->   store[:n](sum(a * w[src, :n])), store[n:](sum(b * w[src, n:]))
    (x @ W)[n:]                        ->   x @ W[:, n:]

Parts also need less padding: three of 64 numbers take 192, and their whole takes 256.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gnnopt.ir import values as V
from gnnopt.ir.recursion import shallow
from gnnopt.ir.values import Op, Shape, Value
from gnnopt.kernels.plan import Kernel, Sweep
from gnnopt.kernels.triton.blocks import strides
from gnnopt.kernels.triton.views import view_of

_GROWTH, _SPARE = 2, 1024
"""Parts may take that many times the values of the whole, and that many more. Compiling takes longer with each."""
_SHORT = 32
"""Sums of up to this many numbers cross threads together, in the steps that one alone would take."""
_KEEPS_ZERO = {Op.NEG, Op.DETACH, Op.SPREAD, Op.GATHER, Op.EDGE_SUM}

Box = tuple[range, ...]
Cuts = list[set[int]]
"""For each axis, where one part ends and the next begins."""


class Part(NamedTuple):
    value: Value
    start: int
    """Of its first number, in a row of the whole."""


@dataclass(eq=False)
class CutKernel(Kernel):
    """Its reductions are parts. Its writes are whole, and only name the buffers that their `parts` fill."""

    parts: dict[Value, list[Part]] = field(default_factory=dict)

    def written(self) -> list[Value]:
        return [part.value for x in self.writes for part in self.parts[x]]

    def roots(self) -> list[Value]:
        terms = [x.args[0] if x.op is Op.TOTAL and x not in self.reads else x for x in self.written()]
        return [x.args[0] for x in self.reductions] + terms


class _TooMany(Exception):
    """The kernel stays whole."""


def in_parts(kernel: Kernel) -> CutKernel:
    try:
        sweeps, parts = _Cutter(kernel).cut()
    except _TooMany:
        sweeps, parts = kernel.sweeps, {x: [Part(x, 0)] for x in kernel.writes}
    return CutKernel(kernel.domain, kernel.side, sweeps, kernel.stores, kernel.totals, kernel.reads, parts)


def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _with(box: Box, axis: int, span: range) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def _spans(cuts: set[int], size: int) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *sorted(cuts), size])))


def _narrowed(x: Value, box: Box) -> Value:
    for axis, span in enumerate(box):
        x = V.narrow(x, axis, span.start, len(span))
    return x


@functools.lru_cache(4096)
def _reshaped(box: Box, old: Shape, new: Shape) -> Box | None:
    """The same numbers in the new shape, if they make a box there."""
    if box == _whole(old):
        return _whole(new)
    places = np.ravel_multi_index(np.ix_(*box), old).ravel()
    first, last = (np.unravel_index(place, new) for place in places[[0, -1]])
    found = tuple(range(a, b + 1) for a, b in zip(first, last, strict=True))
    return found if all(found) and np.array_equal(np.ravel_multi_index(np.ix_(*found), new).ravel(), places) else None


def _sum(terms: Iterable[Value | None]) -> Value | None:
    return functools.reduce(operator.add, present) if (present := [x for x in terms if x]) else None


class _Cutter:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._reads = kernel, set(kernel.reads)
        self._cuts: dict[Value, Cuts] = {}
        self._parts: dict[tuple[Value, Box], Value | None] = {}
        self._made: set[Value | None] = set()
        for x in V.walk(kernel.writes, self._reads):
            found = [] if x in self._reads or not x.args else self._cuts_of(x, self._cuts[x.args[0]])
            self._cuts[x] = [
                {i for i in found[axis] if 0 < i < size} if found else set() for axis, size in enumerate(x.shape)
            ]

    def cut(self) -> tuple[list[Sweep], dict[Value, list[Part]]]:
        written = {
            x: [Part(self._part(x, box), self._start(x, box)) for box in self._boxes(x)] for x in self._kernel.writes
        }
        needed = set(V.walk([part.value for parts in written.values() for part in parts], self._reads)) - self._reads
        sweeps = []
        for sweep in self._kernel.sweeps:
            found = (y for x in sweep.reductions for (whole, _), y in self._parts.items() if whole is x)
            sweeps.append(replace(sweep, reductions=[y for y in dict.fromkeys(found) if y in needed]))
            needed -= set(sweeps[-1].reductions)
        return sweeps, written

    @staticmethod
    def _start(x: Value, box: Box) -> int:
        return sum(span.start * step for span, step in zip(box, strides(x.shape), strict=True))

    def _boxes(self, x: Value) -> list[Box]:
        return list(itertools.product(*map(_spans, self._cuts[x], x.shape)))

    def _cuts_of(self, x: Value, given: Cuts) -> Sequence[set[int]]:
        """Those outside the value are dropped afterwards."""
        if x.op in (Op.PAD, Op.SLICE):
            (axis, start), operand = x.attr, x.args[0]
            moved = {i - start for i in given[axis]}
            if x.op is Op.PAD:
                moved = {i + start for i in (0, *given[axis], operand.shape[axis]) if operand.size > 1}
            return [*given[:axis], moved, *given[axis + 1 :]]
        if x.op is Op.PERMUTE:
            return [given[axis] for axis in x.attr]
        if x.op is Op.RESHAPE:
            boxes = [_reshaped(box, x.args[0].shape, x.shape) for box in self._boxes(x.args[0])]
            return [] if None in boxes else [{span.start for span in spans} for spans in zip(*boxes, strict=True)]
        if x.op is Op.PRODUCT:
            return [*given[:-1], set()]
        if x.op is Op.OUTER:
            return [self._cuts[arg][-1] for arg in x.args]
        return [set().union(*cuts) for cuts in zip(*(self._cuts[arg] for arg in x.args), strict=True)]

    def _part(self, x: Value, box: Box) -> Value:
        if part := self._nonzero(x, box):
            return part
        zero = V.const(0, tuple(map(len, box)))
        return V.spread(zero, x.domain)

    @shallow
    def _nonzero(self, x: Value, box: Box) -> Value | None:
        """None for the zeros round a pad."""
        if (x, box) not in self._parts:
            self._parts[x, box] = part = self._computed(x, box, tuple(map(len, box)))
            self._made.add(part)
            if len(self._made) > _GROWTH * len(self._cuts) + _SPARE:
                raise _TooMany
        return self._parts[x, box]

    def _computed(self, x: Value, box: Box, shape: Shape) -> Value | None:
        if x.op is Op.CONST:
            return V.const(x.attr, shape)
        if not x.args or view_of(x, self._reads, self._kernel.side):
            return _narrowed(x, box)
        operand = x.args[0]
        if x.op is Op.SLICE:
            axis, start = x.attr
            return self._nonzero(operand, _with(box, axis, range(box[axis].start + start, box[axis].stop + start)))
        if x.op is Op.PAD:
            axis, start = x.attr
            span = range(max(box[axis].start - start, 0), min(box[axis].stop - start, operand.shape[axis]))
            part = self._nonzero(operand, _with(box, axis, span)) if span else None
            return part and V.pad(part, axis, span.start + start - box[axis].start, shape[axis])
        if x.op is Op.EXPAND:
            narrow = tuple(span if size > 1 else range(1) for span, size in zip(box, operand.shape, strict=True))
            return (part := self._nonzero(operand, narrow)) and V.expand(part, shape)
        if x.op is Op.PERMUTE:
            part = self._nonzero(operand, tuple(box[x.attr.index(axis)] for axis in range(len(box))))
            return part and V.permute(part, x.attr)
        if x.op is Op.RESHAPE:
            if (before := _reshaped(box, x.shape, operand.shape)) is None:
                return _narrowed(self._part(x, _whole(x.shape)), box)
            return (part := self._nonzero(operand, before)) and V.reshape(part, shape)
        if x.op is Op.SUM and shape != x.shape and x.size <= _SHORT and not any(self._cuts[x]):
            return _narrowed(self._part(x, _whole(x.shape)), box)
        if x.op is Op.SUM:
            return self._summed(x, box, shape)
        if x.op is Op.PRODUCT:
            return _sum(self._product(x, box, span) for span in _spans(self._cuts[operand][-1], operand.shape[-1]))
        if x.op is Op.OUTER:
            return V.outer(*(self._part(y, (*_whole(y.shape[:-1]), span)) for y, span in zip(x.args, box, strict=True)))
        present = [part for arg in x.args if (part := self._nonzero(arg, box))]
        if (x.op is Op.ADD and len(present) < 2) or (x.op in _KEEPS_ZERO and not present):
            return V.spread(present[0], x.domain) if present else None
        return V.make(x.op, [self._part(arg, box) for arg in x.args], x.domain, shape, x.kind, x.attr)

    def _summed(self, x: Value, box: Box, shape: Shape) -> Value | None:
        """Parts of one shape are added first, since each sum along a row crosses threads."""
        operand, alike = x.args[0], dict[Shape, Value]()
        axes = zip(box, x.shape, self._cuts[operand], operand.shape, strict=True)
        for each in itertools.product(*([span] if size > 1 else _spans(cuts, old) for span, size, cuts, old in axes)):
            if part := self._nonzero(operand, each):
                alike[part.shape] = alike[part.shape] + part if part.shape in alike else part
        return _sum(y if y.shape == shape else V.make(Op.SUM, (y,), x.domain, shape) for y in alike.values())

    def _product(self, x: Value, box: Box, depth: range) -> Value | None:
        part, matrix = self._nonzero(x.args[0], (*box[:-1], depth)), x.args[1]
        return part and V.product(
            part, _narrowed(matrix, (box[-1], depth) if x.attr else (depth, box[-1])), transposed=x.attr
        )
