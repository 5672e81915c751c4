"""Decides which kernel and which sweep computes each value of a region. No back end's syntax appears here.

A worker owns one node and streams its edges, in several sweeps if one reduction feeds another. Reductions by
destination walk CSR and those by source walk CSC, so no two workers write one row and nothing needs an atomic.
Edge values are computed again wherever they are needed. They reach memory only as outputs, or where two kernels would
both take a matrix product for them. A total that rows go on to use, such as a batch's mean, ends a stage of kernels.

Attention, `sum(exp(s - max(s)[dst]) * x[src]) / sum(exp(s - max(s)[dst]))`, becomes one kernel over destinations:

    sweep 0   m = max(s)                              stash: s
    sweep 1   a = sum(exp(s - m) * x[src]), b = sum(exp(s - m))
    row       store a / b
"""

import itertools
import math
from collections.abc import Container, Iterable

from gnnopt.graph.structure import KEYS, SIDES, Side, opposite
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain, node_domain
from gnnopt.ir.movement import gather
from gnnopt.ir.region import Region
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.plan import Kernel, Schedule, Sweep, edge_values, stored_as

_MAX_STASHED = 32
_SWEEP_COST, _FUNCTION_COST, _STORED_COST = 8, 24, 64
"""In operations on one number. The last is for writing one to fresh memory and reading it back."""
_SHALLOW = 48
"""A product of shorter rows may be cheaper to compute again than to store."""


def schedule(region: Region) -> Schedule:
    """The cheapest of starting with destinations and with sources, and of storing shallow products or not."""
    outputs = [stored_as(x) for x in _scale_on_edges(region.outputs)]
    order = V.walk(outputs)
    sides = [side for side in reversed(SIDES) if any(x.op in V.REDUCTIONS and x.attr == side for x in order)] or ["dst"]
    plans = [_Planner(region, outputs, order, 0).plan(side) for side in sides]
    if not any(_passed_on(plan) for plan in plans):
        return min(plans, key=lambda plan: sum(1 + 4 * len(kernel.sweeps) for kernel in plan.kernels))
    if any(x.op is Op.PRODUCT and x.args[0].shape[-1] < _SHALLOW for x in order):
        plans += [_Planner(region, outputs, order, _SHALLOW).plan(side) for side in sides]
    return min(plans, key=_work_on_edges)


def _passed_on(plan: Schedule) -> int:
    return sum(x.size for kernel in plan.kernels for x in kernel.reads if x.domain is Domain.EDGE and x.args)


def _work_on_edges(plan: Schedule) -> float:
    """For each edge, in operations on one number."""
    work = _STORED_COST * _passed_on(plan)
    for kernel in plan.kernels:
        for sweep in kernel.sweeps:
            values = set(edge_values(sweep.roots(), given := set(kernel.reads))) - given
            work += _cost(values) + _FUNCTION_COST * sum(x.size for x in values if x.op in V.FUNCTIONS) + _SWEEP_COST
    return work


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


def _cost(values: Iterable[Value]) -> int:
    return sum(x.size * (x.args[0].shape[-1] if x.op is Op.PRODUCT else 1) for x in values if x.op not in V.IDENTITIES)


def _costly(order: list[Value], given: Container[Value], least_depth: int) -> set[Value]:
    """The values that cannot be computed again within their row without a matrix product of that depth."""
    found: set[Value] = set()
    for x in order:
        if x.op is Op.PRODUCT:
            is_costly = x.args[0].shape[-1] >= least_depth
        else:
            is_costly = bool(found) and any(arg in found and arg.domain is x.domain for arg in x.args)
        if is_costly and x not in given and x.op is not Op.OUTER:
            found.add(x)
    return found


class _Planner:
    def __init__(self, region: Region, outputs: list[Value], order: list[Value], least_depth: int) -> None:
        self.bipartite, self.outputs, self.order, self.least_depth = region.bipartite, outputs, order, least_depth
        self.kernels: list[Kernel] = []
        self.home: dict[Value, Kernel] = {}
        self.costly = _costly(order, (), least_depth)
        self.first_open = 0
        """The first kernel of the present stage."""
        self._reductions = [x for x in order if x.op in V.REDUCTIONS]
        self._waits: dict[tuple[Side, frozenset[Value]], dict[Value, float]] = {}

    def plan(self, side: Side) -> Schedule:
        for sinks in self._stages():
            self.first_open = len(self.kernels)
            self._place_reductions(side, V.walk(sinks))
            for x in sinks:
                if _summand(x).domain is Domain.EDGE:
                    self._place_on_edges(x)
            self._share_products()
            for kernel in self.kernels[self.first_open :]:
                for x in kernel.indexed(self._stored_before(kernel)):
                    if not _is_given(source := stored_as(x.args[0])):
                        self._place_on_rows(source, before=kernel)
            for x in sinks:
                if _summand(x).domain is not Domain.EDGE:
                    self._place_on_rows(x)
            self._share_products()
        for kernel in list(self.kernels):
            for x in V.walk(kernel.roots(), self._stored_before(kernel)):
                if x.op is Op.PRODUCT and not _is_given(matrix := stored_as(x.args[1])):
                    self._place_on_rows(matrix, before=kernel)
        self._connect()
        for kernel in self.kernels:
            _choose_stash(kernel)
        return Schedule(self.kernels, self.outputs)

    def _stages(self) -> list[list[Value]]:
        """What each stage must leave in memory: the totals that rows go on to use, and at last all the rest."""
        depth: dict[Value, int] = {}
        for x in self.order:
            depth[x] = max((depth[arg] + (arg.op is Op.TOTAL) for arg in x.args), default=0)
        inner = [x for x in V.walk(x for x in self.order if x.domain is not Domain.NONE) if x.op is Op.TOTAL]
        totals = [x for x in self.order if x.op is Op.TOTAL]
        rest = [x for x in dict.fromkeys(totals + self.outputs) if x.op is not Op.INPUT and x not in inner]
        return [*([x for x in inner if depth[x] == level] for level in sorted({depth[x] for x in inner})), rest]

    def _sweeps_before(self, side: Side, earlier: list[Kernel]) -> dict[Value, float]:
        """How many sweeps of a kernel on `side` must precede each value; infinite if it needs a later kernel."""
        done = frozenset(x for x in self._reductions if self.home.get(x) in earlier)
        if wait := self._waits.setdefault((side, done), {}):
            return wait
        for x in self.order:
            wait[x] = max((wait[arg] for arg in x.args), default=0)
            if x.op in V.REDUCTIONS:
                wait[x] = 0 if x in done else wait[x] + 1 if x.attr == side else math.inf
            elif wait[x] and (x.op in V.CONTRACTIONS or (x.op is Op.GATHER and x.attr != side)):
                wait[x] = math.inf
        return wait

    def _place_reductions(self, first: Side, needed: list[Value]) -> None:
        sides = itertools.cycle([first, opposite(first), *KEYS])
        while pending := [x for x in needed if x.op in V.REDUCTIONS and x not in self.home]:
            side = next(side for side in sides if any(x.attr == side for x in pending))
            wait = self._sweeps_before(side, self.kernels)
            if ready := [x for x in pending if wait[x] < math.inf]:
                kernel = Kernel(node_domain(side, self.bipartite), side)
                for count in sorted({wait[x] for x in ready}):
                    kernel.sweeps.append(Sweep([x for x in ready if wait[x] == count]))
                self.home.update(dict.fromkeys(ready, kernel))
                self.kernels.append(kernel)

    def _stored_before(self, kernel: Kernel) -> set[Value]:
        """What the kernel loads and need not compute."""
        earlier = self.kernels[: self.kernels.index(kernel)]
        made = (x for other in earlier for x in other.writes + other.reductions)
        return {x for x in made if x.domain is not Domain.EDGE or x in self.costly}

    def _share_products(self) -> None:
        """A value that takes a product is stored by the first kernel that computes it, and loaded by later ones."""
        first: dict[Value, Kernel | Sweep] = {}
        for kernel in list(self.kernels) if self.costly else ():
            given = self._stored_before(kernel)
            costly = _costly(V.walk(kernel.roots(), given), given, self.least_depth)
            for x in V.walk(kernel.roots(), given | (costly & first.keys())):
                if x in costly and x in first and stored_as(x) not in first[x].stores:
                    first[x].stores.append(stored_as(x))
            given = self._stored_before(kernel)
            parts: list[Kernel | Sweep] = [kernel, *kernel.sweeps]
            for part in parts:
                part.stores[:] = [x for x in part.stores if x not in given]
            while kernel.sweeps and not kernel.sweeps[-1].roots():
                kernel.sweeps.pop()
            if not kernel.roots():
                self.kernels.remove(kernel)
            own: dict[Value, Sweep] = {}
            for sweep in kernel.sweeps:
                own |= {x: sweep for x in edge_values(sweep.roots(), given) if x not in own}
            flat = {x: kernel for x in V.walk(kernel.roots(), given) if x.domain is kernel.domain}
            first |= {x: part for x, part in (own if kernel.sweeps else flat).items() if x in costly and x not in first}

    def _place_on_edges(self, x: Value) -> None:
        """An edge output or a total over edges joins the sweep that already computes most of it."""
        if any(x in kernel.writes for kernel in self.kernels):
            return
        cone = edge_values([_summand(x)])
        fresh = Kernel(node_domain("dst", self.bipartite), "dst")
        choices: list[tuple[int, Kernel, Sweep]] = []
        for position, kernel in enumerate([*self.kernels, fresh]):
            if kernel.side is not None and position >= self.first_open:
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
        needed = [y for y in V.walk([term], reduced) if y in reduced]
        start = max((self.kernels.index(self.home[y]) + (y.op is Op.TOTAL) for y in needed), default=0)
        start = max(start, self.first_open * (x.op is Op.TOTAL))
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
            kernel.reads += kernel.further_ends()
            made = kernel.writes + kernel.reductions
            available.update(x for x in made if x.domain is not Domain.EDGE or x in self.costly)


def _summand(x: Value) -> Value:
    return x.args[0] if x.op is Op.TOTAL else x


def _choose_stash(kernel: Kernel) -> None:
    computed_in: dict[Value, Sweep] = {}
    given = set(kernel.reads)
    for sweep in kernel.sweeps:
        worthwhile = {
            x
            for x in computed_in
            if x.op not in V.IDENTITIES and x.size <= _MAX_STASHED and _cost(edge_values([x], given)) > 4 * x.size
        } - given
        for x in edge_values(sweep.roots(), worthwhile | given):
            if x not in worthwhile:
                computed_in.setdefault(x, sweep)
            elif x not in computed_in[x].stash:
                computed_in[x].stash.append(x)
