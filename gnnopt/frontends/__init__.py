"""Each front end turns one way of writing message passing into graph operators."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gnnopt.capture.front_end import FrontEnd
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.rebuild import Builder
from gnnopt.capture.interpreter.signals import MISSING, Restart
from gnnopt.capture.problems import Problem
from gnnopt.capture.tracer import Tracer
from gnnopt.compat.state import without_autocast
from gnnopt.frontends.canonical import canonicalise, select_ids
from gnnopt.frontends.coefficients import fix_coefficients, fold_coefficients
from gnnopt.frontends.contractions import join_contractions
from gnnopt.frontends.dgl.mailbox import check_reducers, rewrite_mailboxes
from gnnopt.frontends.dgl.objects import Graphs
from gnnopt.frontends.indexing.graphs import find_graphs, uncompiled
from gnnopt.frontends.indexing.segments import Segments
from gnnopt.frontends.indexing.wrapped_ids import WrappedIds
from gnnopt.frontends.layouts import flatten_rows
from gnnopt.frontends.one_hot import look_up_kinds
from gnnopt.frontends.polynomials import write_polynomials
from gnnopt.frontends.script.objects import Scripts
from gnnopt.frontends.sparse.objects import SparseMatrices
from gnnopt.ir.program import Program, extent, value
from gnnopt.ir.recursion import roomy
from gnnopt.plan.terms import Term


class FrontEnds(FrontEnd):
    """Puts each question to them in turn."""

    _KINDS = (Graphs, Scripts, WrappedIds, SparseMatrices, Segments)
    modules = tuple(module for kind in _KINDS for module in kind.modules)

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._all = [kind(tracer) for kind in self._KINDS]
        self._answerers: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        for front_end in self._all:
            for name in vars(type(front_end)).keys() & vars(FrontEnd):
                self._answerers[name].append(getattr(front_end, name))

    def _first(self, question: str, no_answer: Any, *args: Any) -> Any:
        for answerer in self._answerers[question]:
            if (answer := answerer(*args)) is not no_answer:
                return answer
        return no_answer

    def type_of(self, x: Any) -> type | None:
        return self._first("type_of", None, x)

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._first("follow", MISSING, function, args, kwargs)

    def follow_function(self, module: str, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._first("follow_function", MISSING, module, name, args, kwargs)

    def to_host(self, x: Any) -> Any:
        return self._first("to_host", MISSING, x)

    def from_host(self, result: Any) -> Any:
        for front_end in self._all:
            result = front_end.from_host(result)
        return result

    def roots(self) -> list[Any]:
        return [x for front_end in self._all for x in front_end.roots()]

    def settle(self, builder: Builder, live: list[Any]) -> None:
        for front_end in self._all:
            front_end.settle(builder, live)

    def plan(self, builder: Builder, x: Any) -> Term | None:
        return self._first("plan", None, builder, x)

    def adopt(self, x: Any, ref: Ref) -> bool:
        return self._first("adopt", False, x, ref)

    @roomy
    def finish(self, program: Program) -> list[Problem]:
        program.prune()
        with without_autocast():
            rewrite_mailboxes(program)
            flatten_rows(program, self.tracer.recorder)
            select_ids(program)
            find_graphs(program, self.tracer.recorder)
            self._refuse_tiny_graphs(program)
            left = uncompiled(program)
            if program.graphs:
                fix_coefficients(program, self.tracer)
                write_polynomials(program, self.tracer.recorder)
                look_up_kinds(program, self.tracer)
                join_contractions(program)
            canonicalise(program)
            fold_coefficients(program, self.tracer.recorder)
        check_reducers(program)
        return left

    def _refuse_tiny_graphs(self, program: Program) -> None:
        """Lengths under two may be fixed for a batch of one graph. Rows of that length look like a broadcast."""
        lessons = self.tracer.lessons
        for graph in map(value, program.graphs) if lessons.fixes_few and not lessons.exact else ():
            counts = [graph.num_edges, *([] if graph.is_pooling else graph.counts.values())]
            if any(extent(count) in (0, 1) for count in counts):
                lessons.exact = True
                raise Restart
