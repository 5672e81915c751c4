"""A trace, optimised and bound to a back end."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

from gnnopt.capture.guards import Call
from gnnopt.capture.trace import Trace
from gnnopt.compat.state import without_autocast, without_dispatch_modes
from gnnopt.ir.piecewise import Piecewise
from gnnopt.ir.program import Program
from gnnopt.ir.region import Region
from gnnopt.ir.runner import Runner
from gnnopt.passes import optimise
from gnnopt.runtime.backends import Backend
from gnnopt.runtime.fused import Fused


class Runnable:
    """A program whose regions run generated kernels. With no back end they run through the reference interpreter."""

    def __init__(self, program: Program, backend: Backend | None) -> None:
        self.program = program
        targets = [node.target for node in program.graph.nodes]
        self.bodies = {x: Runnable(x.program, backend) for x in targets if isinstance(x, Piecewise)}
        self.refusals: list[tuple[str, str]] = [refusal for body in self.bodies.values() for refusal in body.refusals]
        """The line and reason of each region that the back end cannot take."""
        self.fused: dict[Region, Fused] = {}
        for node in program.graph.nodes:
            if backend and isinstance(node.target, Region):
                if reason := backend.refusal(node.target):
                    self.refusals.append((node.meta["where"], reason))
                else:
                    self.fused[node.target] = Fused(node.target, backend)
        self.replacements: dict[Any, Callable[..., Any]] = {x: partial(x.run, y.run) for x, y in self.bodies.items()}
        self.replacements.update(self.fused | backend.operators if backend else {})
        self.run: Runner = Runner(program.graph, self.replacements)
        self._sources = [
            node.meta.get("source") if node.users else None for node in program.graph.find_nodes(op="placeholder")
        ]

    def inputs(self, call: Call) -> list[Any]:
        inputs = [source and source(call) for source in self._sources]
        call.memo.clear()
        return inputs


class Executable:
    def __init__(self, trace: Trace, passes: tuple[str, ...], backend: Backend | None) -> None:
        self.trace, self.guards, self.passes, self.backend = trace, trace.guards, passes, backend
        self._captured = Runnable(trace.program, None)
        self.optimised = self._captured if trace.exact else self._bind(passes)
        self.uncompiled = trace.uncompiled + self.optimised.refusals

    def _bind(self, passes: Collection[str]) -> Runnable:
        with without_autocast(), without_dispatch_modes():
            return Runnable(optimise(self.trace.program, passes), self.backend)

    @cached_property
    def _in_order(self) -> Runnable:
        return self._bind(set(self.passes) - {"reorder"})

    def runnable_for(self, call: Call) -> Runnable:
        """Moving work to nodes assumes that some edge exists, and with no edges at all there is nothing to gain."""
        counts = [count(call) for count in self.trace.edge_counts]
        if all(counts) or self.trace.exact:
            return self.optimised
        return self._in_order if any(counts) else self._captured

    def __call__(self, call: Call) -> Any:
        runnable = self.runnable_for(call)
        # The program holds the casts that autocast made during the trace.
        with without_autocast():
            return self.trace.deliver(call, runnable.run(runnable.inputs(call)))
