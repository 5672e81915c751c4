"""The running state of one sweep's reductions, which takes in an edge or a chunk's result at a time."""

import math

from gnnopt.ir import values as V
from gnnopt.ir.values import Op, Value
from gnnopt.kernels.online import OnlineSweep
from gnnopt.kernels.plan import stored_as
from gnnopt.kernels.triton.blocks import padded, per_row, tuple_of
from gnnopt.kernels.triton.expressions import Expressions, Scope, literal

_LOWEST = literal(-math.inf)
_MAXIMA = {Op.EDGE_MAX, *V.AMAXIMA}
_INITIAL = {
    Op.EDGE_SUM: ("sum", "0"),
    Op.TOTAL: ("total", "0"),
    **dict.fromkeys(_MAXIMA, ("max", _LOWEST)),
    Op.EDGE_ARGMAX: ("winner", "-1"),
}


def state_of(sweep: OnlineSweep) -> list[Value]:
    """What a sweep accumulates: its reductions, and the maximum that each winner needs."""
    return list(dict.fromkeys([*sweep.terms, *(_maximum_of(x) for x in sweep.terms if x.op is Op.EDGE_ARGMAX)]))


def _maximum_of(winner: Value) -> Value:
    return V.make(Op.EDGE_MAX, winner.args, winner.domain, winner.shape, attr=winner.attr)


def declare(code: Expressions, x: Value, scope: Scope) -> str:
    stem, initial = _INITIAL[x.op]
    name, dtype = code.fresh(stem), "tl.int32" if x.kind == "id" else code.real
    rows = 1 if x.op is Op.TOTAL and x.args[0].op is Op.OUTER else "ROWS"
    scope.lines.append(f"{name} = tl.full({tuple_of([rows, *padded(x.shape)])}, {initial}, {dtype})")
    return name


def add(code: Expressions, name: str, term: Value, scope: Scope, factor: str | None = None) -> None:
    if term.op is Op.OUTER:
        scope.lines.append(f"{name} += {code.outer(term, scope)}")
        return
    before, product = f"{name} * {factor}" if factor else name, stored_as(term)
    if product.op is Op.MUL and product.shape == term.shape and product not in code.kernel.reads:
        operands = (code.value(V.spread(x, term.domain)) for x in product.args)
        total = f"tl.fma({', '.join(operands)}, {before})"
    else:
        total = f"{before} + {code.value(term)}"
    assert scope.live
    scope.lines.append(f"{name} = tl.where({per_row(scope.live, term.shape)}, {total}, {name})")


class Accumulators:
    def __init__(self, code: Expressions, sweep: OnlineSweep) -> None:
        self._code, self._sweep = code, sweep
        self.names = {x: declare(code, x, code.row) for x in state_of(sweep)}
        self._maxima = [x for x in self.names if x.op in _MAXIMA]
        self._sums = [x for x in self.names if x.op is Op.EDGE_SUM]
        self._winners = {_maximum_of(x): x for x in self.names if x.op is Op.EDGE_ARGMAX}

    def take_edge(self) -> None:
        code, sweep = self._code, self._sweep
        for x in self._maxima:
            edge = f"{per_row(code.index('edge'), x.shape)}.to(tl.int32)" if x in self._winners else ""
            self._raise(x, code.value(x.args[0]), edge)
        for x in self._sums:
            add(
                code,
                self.names[x],
                sweep.terms[x],
                code.edge,
                code.value(sweep.rescale[x]) if x in sweep.rescale else None,
            )

    def take_chunk(self, buffers: dict[Value, str]) -> None:
        code, sweep, scope = self._code, self._sweep, self._code.edge
        theirs = {
            x: code.let(scope, code.load(code.row_in(buffers[x], "chunk", x), x.shape, scope.live)) for x in self.names
        }
        decays = {}
        for x in self._maxima:
            self._raise(x, theirs[x], theirs[self._winners[x]] if x in self._winners else "")
            if x in sweep.running:
                shift, decay = sweep.running[x]
                decays[decay] = V.make(Op.THEIR_DECAY, (x,), decay.domain, decay.shape)
                scope.known[decays[decay]] = code.let(scope, f"tl.exp({theirs[x]} - {scope.known[shift]})")
        for x in self._sums:
            name, parts = self.names[x], [self.names[x], theirs[x]]
            if x in sweep.rescale:
                factors = [sweep.rescale[x], *V.substitute([sweep.rescale[x]], decays)]
                parts = [f"{part} * {code.value(factor)}" for part, factor in zip(parts, factors, strict=True)]
            scope.lines.append(f"{name} = tl.where({per_row(str(scope.live), x.shape)}, {' + '.join(parts)}, {name})")

    def finish(self) -> None:
        """Where every score was -inf, the sums are NaN, as they are in two sweeps."""
        code, sweep = self._code, self._sweep
        code.edge = scope = Scope(lines=code.row.lines)
        for x, running in sweep.running.items():
            hopeless = f"{per_row('(edges + chunks > 0)', x.shape)} & ({self.names[x]} == {_LOWEST})"
            scope.known[running.decay] = code.let(scope, f"tl.where({hopeless}, {literal(math.nan)}, 1.0)")
        for x, factor in sweep.rescale.items():
            scope.lines.append(f"{self.names[x]} *= {code.value(factor)}")
        code.row.known.update(self.names)

    def _raise(self, x: Value, term: str, candidate: str) -> None:
        """Update a maximum and its winner, which is the earlier of two equals."""
        code, scope, name = self._code, self._code.edge, self.names[x]
        wins = f"({term} > {name}) | ({term} != {term})" if x.op in V.AMAXIMA else f"{term} > {name}"
        better = code.let(scope, f"{per_row(str(scope.live), x.shape)} & ({wins})", "better")
        if x in self._winners:
            winner = self.names[self._winners[x]]
            scope.lines.append(f"{winner} = tl.where({better}, {candidate}, {winner})")
        raised = f"tl.where({better}, {term}, {name})"
        if x in self._sweep.running:
            shift, decay = self._sweep.running[x]
            raised = code.let(scope, raised)
            # Until some score is finite, every weight is zero rather than NaN.
            scope.known[shift] = code.let(scope, f"tl.where({raised} == {_LOWEST}, 0, {raised})", "shift")
            scope.known[decay] = code.let(scope, f"tl.exp({name} - {scope.known[shift]})", "decay")
        scope.lines.append(f"{name} = {raised}")
