"""Splits a kernel that would spill its registers or take long to compile.

Its results are shared out among several kernels, and each computes what its own results need. Where one result alone
needs too much, narrow values on the way to it are stored first:

    y = f(sum(a), sum(b))   ->   s = sum(a);  t = sum(b);  y = f(s, t)
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import networkx as nx

from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.plan import Sweep
from gnnopt.kernels.triton.footprint import Footprint
from gnnopt.kernels.triton.parts import CutKernel, Part
from gnnopt.kernels.triton.settings import least_registers

MAX_EFFORT = 100_000
"""About ten seconds of compiling."""
MAX_REGISTERS = 160
"""Of a thread's 255. The rest hold addresses and the operands of a product."""
_LEAST_SPARED = 16
"""Values that storing one must take out of its kernel."""


def split(kernel: CutKernel) -> list[CutKernel]:
    return [kernel] if _fits(kernel) else _Splitter(kernel).kernels()


def _fits(kernel: CutKernel) -> bool:
    footprint = Footprint.of(kernel)
    return footprint.effort <= MAX_EFFORT and least_registers(footprint) <= MAX_REGISTERS


class _Splitter:
    def __init__(self, kernel: CutKernel) -> None:
        sweeps = [replace(sweep, stores=list(sweep.stores)) for sweep in kernel.sweeps]
        self._kernel = replace(kernel, sweeps=sweeps, stores=list(kernel.stores), parts=dict(kernel.parts))
        self._passed_on: set[Value] = set()

    def kernels(self) -> list[CutKernel]:
        pending = self._kernel.writes
        while pending:
            alone = self._only([pending[-1]])
            if Footprint.of(alone).effort > MAX_EFFORT and (x := _narrows(alone)):
                self._pass_on(x)
                pending.append(x)
            else:
                pending.pop()
        pending, kernels = self._kernel.writes, list[CutKernel]()
        while pending:
            groups: list[list[Value]] = []
            waiting = self._passed_on.intersection(pending)
            for x in pending:
                if waiting.isdisjoint(self._only([x]).reads):
                    if groups and _fits(self._only([*groups[-1], x])):
                        groups[-1].append(x)
                    else:
                        groups.append([x])
            kernels += map(self._only, groups)
            pending = [x for x in pending if not any(x in group for group in groups)]
        return kernels

    def _pass_on(self, x: Value) -> None:
        kernel = self._kernel
        self._passed_on.add(x)
        if x in kernel.parts:
            return
        kernel.parts[x] = [Part(x, 0)]
        if x.domain is kernel.domain:
            kernel.stores.append(x)
            return
        needed = set(V.walk([x], set(kernel.reads)))
        number = max((i + 1 for i, sweep in enumerate(kernel.sweeps) if needed & set(sweep.reductions)), default=0)
        kernel.sweeps[number].stores.append(x)

    def _only(self, writes: Collection[Value]) -> CutKernel:
        whole, parts = self._kernel, {x: self._kernel.parts[x] for x in writes}
        given = self._passed_on.difference(writes).union(whole.reads)
        values = V.walk([part.value for own in parts.values() for part in own], given)
        computed = set(values) - given

        def among(found: list[Value], wanted: Collection[Value] = parts) -> list[Value]:
            return [x for x in found if x in wanted]

        sweeps = [Sweep(among(x.reductions, computed), among(x.stores), among(x.totals)) for x in whole.sweeps]
        sweeps = [sweep for sweep in sweeps if sweep.roots()]
        side, reads = whole.side if sweeps else None, among(values, given)
        kernel = CutKernel(whole.domain, side, sweeps, among(whole.stores), among(whole.totals), reads, parts)
        kernel.reads += kernel.further_ends()
        return kernel


def _narrows(kernel: CutKernel) -> Value | None:
    """The value that spares the kernel most for each number stored, short of half. It spares those it dominates."""
    reads = set(kernel.reads)
    values = V.walk(roots := kernel.written(), reads)
    uses = nx.DiGraph([(kernel, x) for x in roots] + [(x, arg) for x in values if x not in reads for arg in x.args])
    dominators, spared = nx.immediate_dominators(uses, kernel), Counter(values)
    for x in values:
        spared[dominators[x]] += spared[x]
    found = [
        x
        for x in values
        if _LEAST_SPARED <= spared[x] <= len(values) // 2
        and x.domain is not Domain.NONE
        and x.kind == "real"
        and x.op not in (*V.IDENTITIES, Op.OUTER)
    ]
    return max(found, key=lambda x: spared[x] / max(x.size, 8), default=None)
