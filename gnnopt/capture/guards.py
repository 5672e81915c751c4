"""One call's real inputs, and the conditions under which a trace made for another call holds for it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from gnnopt.capture.snapshot import Snapshot
from gnnopt.compat.symbols import python_source
from gnnopt.graph.kinds import topology_of
from gnnopt.ir.derived import Source


class Call:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.topologies = [topology_of(graph) for graph in snapshot.graphs]
        self.counts = [n for x in self.topologies for n in (*x.counts, *(edges.num_edges for edges in x.structures))]
        """For each graph, its nodes of each type and then its edges of each type."""
        self.sizes = (*self.counts, *(tensor.shape[axis] for tensor, axis in snapshot.batched), *snapshot.integers)
        self.derived: tuple[int, ...] = ()
        """The integers that the trace being tried computes from graphs and ids."""
        self.memo: dict[Any, Any] = {}

    def frame(self, graph: int, table: str, position: int) -> Any:
        """The features of one type, from a graph's `_node_frames` or `_edge_frames`."""
        return getattr(self.snapshot.graphs[graph], table)[position]


@functools.lru_cache(4096)
def formula(expr: sympy.Basic, symbols: tuple[sympy.Basic, ...]) -> Callable[..., Any]:
    """A symbolic size or condition as a function of the symbols' values. Further arguments are ignored."""
    expr = sympy.sympify(expr)
    body = python_source(expr.to_nnf() if isinstance(expr, sympy.Not) else expr)
    return eval(f"lambda {''.join(f'{x}=None, ' for x in symbols)}*_: {body}", {"math": math, "torch": torch})


@dataclass
class Guards:
    symbols: tuple[sympy.Basic, ...] = ()
    """One for each of a call's sizes, then one for each of `integers`."""
    relations: list[sympy.Basic] = field(default_factory=list)
    integers: list[Source] = field(default_factory=list)
    answers: list[tuple[Source, Any]] = field(default_factory=list)
    """Branches on the graph, and the types of its features, each with the answer that the trace got."""

    def source(self, expr: Any) -> Source:
        function = formula(expr, self.symbols)
        return lambda call: function(*call.sizes, *call.derived)

    @functools.cached_property
    def _relations(self) -> list[tuple[int, Callable[..., bool]]]:
        """Each with the number of sizes that it needs, so that a failure spares computing the later integers."""
        last = [max(map(self.symbols.index, x.free_symbols), default=-1) + 1 for x in self.relations]
        return sorted(zip(last, (formula(x, self.symbols) for x in self.relations), strict=True), key=lambda x: x[0])

    def hold(self, call: Call) -> bool:
        call.derived = ()
        integers = iter(self.integers)
        try:
            for needed, relation in self._relations:
                while len(call.sizes) + len(call.derived) < needed:
                    call.derived += (next(integers)(call),)
                if not relation(*call.sizes, *call.derived):
                    return False
            for integer in integers:
                call.derived += (integer(call),)
            return all(question(call) == answer for question, answer in self.answers)
        except (RuntimeError, LookupError, ArithmeticError, TypeError):
            # A question from one branch of the model may make no sense for a graph that takes another.
            return False
