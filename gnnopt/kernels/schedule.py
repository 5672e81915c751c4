"""Decides which kernel and which sweep computes each value of a region. No back end's syntax appears here.

A worker owns one node and streams its edges, in several sweeps if one reduction feeds another. Reductions by
destination walk CSR and those by source walk CSC, so no two workers write one row and nothing needs an atomic.
Edge values are computed again wherever they are needed, and reach memory only as outputs.

Attention, `sum(exp(s - max(s)[dst]) * x[src]) / sum(exp(s - max(s)[dst]))`, becomes one kernel over destinations:

    sweep 0   m = max(s)                              stash: s
    sweep 1   a = sum(exp(s - m) * x[src]), b = sum(exp(s - m))
    row       store a / b
"""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from gnnopt.graph.structure import SIDES, Side, opposite
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain, node_domain
from gnnopt.ir.movement import gather
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value

_MAX_STASHED = 32
_SWEEP_COST = 8


@dataclass(eq=False)
class Sweep:
    """One pass over a node's edges."""

    reductions: list[Value] = field(default_factory=list)
    stores: list[Value] = field(default_factory=list)
    totals: list[Value] = field(default_factory=list)
    stash: list[Value] = field(default_factory=list)
    """Narrow, costly edge values that a later sweep needs too. A back end may hold them for the length of a row."""

    def roots(self) -> list[Value]:
        return [x.args[0] for x in self.reductions + self.totals] + self.stores


@dataclass(eq=False)
class Kernel:
    """For each row of `domain`: the sweeps over its edges, and then `stores` and the terms of `totals`."""

    domain: Domain
    side: Side | None = None
    """The endpoint that the rows are; None for a kernel without sweeps."""
    sweeps: list[Sweep] = field(default_factory=list)
    stores: list[Value] = field(default_factory=list)
    totals: list[Value] = field(default_factory=list)
    reads: list[Value] = field(default_factory=list)
    """Inputs, degrees and the stores of earlier kernels."""

    @property
    def reductions(self) -> list[Value]:
        return [x for sweep in self.sweeps for x in sweep.reductions]

    @property
    def all_totals(self) -> list[Value]:
        return [x for sweep in self.sweeps for x in sweep.totals] + self.totals

    @property
    def writes(self) -> list[Value]:
        return [x for sweep in self.sweeps for x in sweep.stores] + self.stores + self.all_totals

    def roots(self) -> list[Value]:
        return [x for sweep in self.sweeps for x in sweep.roots()] + self.stores + [x.args[0] for x in self.totals]


@dataclass
class Schedule:
    kernels: list[Kernel]
    outputs: list[Value]
    """For each output of the region, the input or stored value that has its contents."""


def stored_as(x: Value) -> Value:
    """The value whose memory `x` shares."""
    return V.beneath(x, (Op.RESHAPE, Op.DETACH))


def schedule(region: Region) -> Schedule:
    """The better of starting with destinations and starting with sources."""
    plans = [_Planner(region).plan(side) for side in reversed(SIDES)]
    return min(plans, key=lambda plan: sum(1 + 4 * len(kernel.sweeps) for kernel in plan.kernels))


def _is_given(x: Value) -> bool:
    return x.op in (Op.INPUT, Op.DEGREE)


def _scale_on_edges(outputs: list[Value]) -> list[Value]:
    """sum((x * s)[src]) -> sum(x[src] * s[src]), for an input x and a scalar s per node.

    The product rides in the sum's multiply-add, and no scaled copy of x is written.
    """
    while change := _next_scale(outputs):
        outputs = V.substitute(outputs, change)
    return outputs


def _next_scale(outputs: list[Value]) -> dict[Value, Value]:
    for total in V.walk(outputs):
        if (
            total.op is not Op.EDGE_SUM
            or (edge := total.args[0]).op is not Op.GATHER
            or edge.args[0].op not in (Op.MUL, Op.DIV)
        ):
            continue
        product = edge.args[0]
        for x, scale in (product.args, product.args[::-1])[: 1 + (product.op is Op.MUL)]:
            is_scalar = scale.op is Op.EXPAND and scale.args[0].size == 1
            if is_scalar and stored_as(x).op is Op.INPUT and x.domain is scale.domain and product not in outputs:
                factor = gather(scale if product.op is Op.MUL else 1 / scale, edge.attr)
                return {edge: gather(x, edge.attr) * factor}
    return {}


def edge_values(roots: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    roots = list(roots)
    ends = {x for x in V.walk(roots) if x.domain is not Domain.EDGE or x in stop}
    return [x for x in V.walk(roots, ends) if x.domain is Domain.EDGE]


def _cost(values: Iterable[Value]) -> int:
    return sum(x.size for x in values if x.op not in V.IDENTITIES)


class _Planner:
    def __init__(self, region: Region) -> None:
        self.bipartite = region.bipartite
        self.outputs = [stored_as(x) for x in _scale_on_edges(region.outputs)]
        self.order = V.walk(self.outputs)
        self.kernels: list[Kernel] = []
        self.home: dict[Value, Kernel] = {}

    def plan(self, side: Side) -> Schedule:
        self._place_reductions(side)
        totals = [x for x in self.order if x.op is Op.TOTAL]
        sinks = [x for x in dict.fromkeys(totals + self.outputs) if x.op is not Op.INPUT]
        for x in sinks:
            if _summand(x).domain is Domain.EDGE:
                self._place_on_edges(x)
        for kernel in list(self.kernels):
            for x in edge_values(kernel.roots()):
                if x.op is Op.GATHER and x.attr != kernel.side and not _is_given(source := stored_as(x.args[0])):
                    self._place_on_rows(source, before=kernel)
        for x in sinks:
            if _summand(x).domain is not Domain.EDGE:
                self._place_on_rows(x)
        self._connect()
        for kernel in self.kernels:
            _choose_stash(kernel)
        return Schedule(self.kernels, self.outputs)

    def _sweeps_before(self, side: Side, earlier: list[Kernel]) -> dict[Value, float]:
        """How many sweeps of a kernel on `side` must precede each value; infinite if it needs a later kernel."""
        wait: dict[Value, float] = {}
        for x in self.order:
            wait[x] = max((wait[arg] for arg in x.args), default=0)
            if x.op in V.REDUCTIONS:
                wait[x] = 0 if self.home.get(x) in earlier else wait[x] + 1 if x.attr == side else math.inf
            elif x.op is Op.GATHER and x.attr != side and wait[x]:
                wait[x] = math.inf
        return wait

    def _place_reductions(self, side: Side) -> None:
        while pending := [x for x in self.order if x.op in V.REDUCTIONS and x not in self.home]:
            wait = self._sweeps_before(side, self.kernels)
            if ready := [x for x in pending if wait[x] < math.inf]:
                kernel = Kernel(node_domain(side, self.bipartite), side)
                for count in sorted({wait[x] for x in ready}):
                    kernel.sweeps.append(Sweep([x for x in ready if wait[x] == count]))
                self.home.update(dict.fromkeys(ready, kernel))
                self.kernels.append(kernel)
            side = opposite(side)

    def _place_on_edges(self, x: Value) -> None:
        """An edge output or a total over edges joins the sweep that already computes most of it."""
        cone = edge_values([_summand(x)])
        fresh = Kernel(node_domain("dst", self.bipartite), "dst")
        choices: list[tuple[int, Kernel, Sweep]] = []
        for position, kernel in enumerate([*self.kernels, fresh]):
            if kernel.side is not None:
                wait = self._sweeps_before(kernel.side, self.kernels[:position])[_summand(x)]
                for count, sweep in enumerate([*kernel.sweeps, Sweep()]):
                    if count >= wait:
                        known = set(edge_values(sweep.roots()))
                        cost = _cost(y for y in cone if y not in known) + (0 if known else _SWEEP_COST)
                        choices.append((cost, kernel, sweep))
        cost, kernel, sweep = min(choices, key=lambda choice: choice[0])
        if cost >= _cost(cone) and not any(y.op is Op.GATHER for y in cone):
            self._place_on_rows(x)
            return
        if kernel is fresh:
            self.kernels.append(kernel)
        if sweep not in kernel.sweeps:
            kernel.sweeps.append(sweep)
        (sweep.totals if x.op is Op.TOTAL else sweep.stores).append(x)
        self.home[x] = kernel

    def _place_on_rows(self, x: Value, before: Kernel | None = None) -> None:
        """Into the first kernel over the right rows that can compute it, or a new one."""
        term = _summand(x)
        end = len(self.kernels) if before is None else self.kernels.index(before)
        if any(x in kernel.writes for kernel in self.kernels[:end]):
            return
        reduced = {y for y in self.home if y.op in V.REDUCTIONS or y.op is Op.TOTAL}
        start = max((self.kernels.index(self.home[y]) for y in V.walk([term], reduced) if y in reduced), default=0)
        kernel = next((k for k in self.kernels[start:end] if k.domain is term.domain), None)
        if kernel is None:
            kernel = Kernel(term.domain)
            self.kernels.insert(end, kernel)
        (kernel.totals if x.op is Op.TOTAL else kernel.stores).append(x)
        self.home.setdefault(x, kernel)

    def _connect(self) -> None:
        """List what each kernel reads, and store the reductions that a later kernel needs."""
        available = {x for x in self.order if _is_given(x)}
        for kernel in self.kernels:
            kernel.reads = [x for x in V.walk(kernel.roots(), available) if x in available]
            for x in kernel.reads:
                if x.op in V.REDUCTIONS and x not in self.home[x].stores:
                    self.home[x].stores.append(x)
            available.update(x for x in kernel.writes + kernel.reductions if x.domain is not Domain.EDGE)


def _summand(x: Value) -> Value:
    return x.args[0] if x.op is Op.TOTAL else x


def _choose_stash(kernel: Kernel) -> None:
    computed_in: dict[Value, Sweep] = {}
    for sweep in kernel.sweeps:
        worthwhile = {
            x
            for x in computed_in
            if x.op not in V.IDENTITIES and x.size <= _MAX_STASHED and _cost(edge_values([x])) > 4 * x.size
        }
        for x in edge_values(sweep.roots(), worthwhile):
            if x not in worthwhile:
                computed_in.setdefault(x, sweep)
            elif x not in computed_in[x].stash:
                computed_in[x].stash.append(x)
