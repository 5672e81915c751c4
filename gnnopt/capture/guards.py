"""One call's real inputs, and the conditions under which a trace made for another call holds for it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch import fx

from gnnopt.capture.dgl_support import dgl_structure
from gnnopt.capture.snapshot import Snapshot
from gnnopt.graph.graph import Graph
from gnnopt.graph.structure import Structure
from gnnopt.ir.interpreter import Interpreter


def has_one_relation(graph: Any) -> bool:
    return isinstance(graph, Graph) or (len(graph.etypes) == 1 and len(graph.srctypes) == len(graph.dsttypes) == 1)


class Call:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.structures: list[Structure] = [
            graph._structure if isinstance(graph, Graph) else dgl_structure(graph) for graph in snapshot.graphs
        ]
        self.sizes = (
            *(size for s in self.structures for size in (s.counts["src"], s.counts["dst"], s.num_edges)),
            *(tensor.shape[0] for tensor in snapshot.batched),
        )
        """Each graph's source, destination and edge counts, then each argument's rows."""
        self.derived: tuple[int, ...] = ()
        """The integers that the trace being tried computes from graphs."""

    def frame(self, graph: int, name: str) -> Any:
        """A graph's `srcdata`, `dstdata` or `edata`."""
        return getattr(self.snapshot.graphs[graph], name, {})


Source = Callable[[Call], Any]
"""Fetches one input of a program."""


@functools.lru_cache(4096)
def evaluate(expr: sympy.Basic, symbols: tuple[sympy.Basic, ...], sizes: tuple[int, ...]) -> Any:
    result = expr.xreplace({symbol: sympy.Integer(size) for symbol, size in zip(symbols, sizes, strict=False)})
    if result in (sympy.true, sympy.false) and not isinstance(result, sympy.Number):
        return bool(result)
    return int(result) if result.is_Integer else float(result)


class Query:
    """A Python value that depends on graphs alone, such as whether some node has no in-edge."""

    def __init__(self, graph: fx.Graph, sources: Sequence[Source]) -> None:
        self._run, self._sources = Interpreter(graph), sources

    def __call__(self, call: Call) -> Any:
        inputs = [source(call) for source in self._sources]
        graphs = [x for x in inputs if isinstance(x, Structure)]
        if len(graphs) != 1:
            return self._run(inputs)
        sizes = [x for x in inputs if not isinstance(x, Structure)]
        if (known := graphs[0].answers.get(self)) is None or known[0] != sizes:
            known = graphs[0].answers[self] = sizes, self._run(inputs)
        return known[1]


@dataclass
class Guards:
    symbols: tuple[sympy.Basic, ...] = ()
    """One for each of a call's sizes, then one for each of `integers`."""
    relations: list[sympy.Basic] = field(default_factory=list)
    integers: list[Query] = field(default_factory=list)
    answers: list[tuple[Source, Any]] = field(default_factory=list)
    """Branches on the graph, and the types of its features, each with the answer that the trace got."""

    def hold(self, call: Call) -> bool:
        call.derived = ()
        try:
            for query in self.integers:
                call.derived += (query(call),)
            sizes = call.sizes + call.derived
            return all(evaluate(relation, self.symbols, sizes) for relation in self.relations) and all(
                question(call) == answer for question, answer in self.answers
            )
        except (RuntimeError, IndexError, ArithmeticError, TypeError):
            # A question from one branch of the model may make no sense for a graph that takes another.
            return False
