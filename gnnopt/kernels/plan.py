"""The form of a schedule: kernels, and the sweeps that each makes over a row's edges."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from gnnopt.graph.structure import Side, opposite
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.values import Op, Value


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
    """Inputs, degrees, the stores of earlier kernels, and `further_ends`."""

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

    def contractions(self) -> list[Value]:
        given = set(self.reads)
        return [x for x in V.walk(self.roots(), given) if x.op in V.CONTRACTIONS and x not in given]

    def indexed(self, given: Container[Value]) -> list[Value]:
        """The gathers that load a row by its id: from another end, or for a product, which runs ahead of the rows."""
        values = [x for x in edge_values(self.roots(), given) if x not in given]
        ahead = set(edge_values([x for x in values if x.op in V.CONTRACTIONS], given))
        return [x for x in values if x.op is Op.GATHER and (x.attr != self.side or x in ahead)]

    def further_ends(self) -> list[Value]:
        """The lists of ids that it needs beside each row's neighbours."""
        sides = dict.fromkeys(x.attr for x in self.indexed(set(self.reads)))
        return [ends(self.side, side) for side in sides if self.side and side != opposite(self.side)]


@dataclass
class Schedule:
    kernels: list[Kernel]
    outputs: list[Value]
    """For each output of the region, the input or stored value that has its contents."""


def ends(side: Side, end: Side) -> Value:
    """See `Structure.listed`."""
    return V.make(Op.ENDS, (), Domain.EDGE, (), "id", (side, end))


def stored_as(x: Value) -> Value:
    """The value whose memory `x` shares."""
    return V.beneath(x, (Op.RESHAPE, Op.DETACH))


def edge_values(roots: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    return within(roots, Domain.EDGE, stop)


def within(roots: Iterable[Value], domain: Domain, stop: Container[Value]) -> list[Value]:
    """What the roots depend on without leaving `domain`, operands first."""
    return [x for x in V.walk(roots, _Outside(domain, stop)) if x.domain is domain]


@dataclass
class _Outside:
    domain: Domain
    stop: Container[Value]

    def __contains__(self, x: Any) -> bool:
        return x.domain is not self.domain or x in self.stop
