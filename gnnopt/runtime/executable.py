"""A trace, optimised and bound to a back end."""

from typing import Any

from gnnopt.capture.guards import Call
from gnnopt.capture.trace import Trace
from gnnopt.ir.interpreter import Interpreter
from gnnopt.ir.region import Region
from gnnopt.kernels.launch import Backend
from gnnopt.passes import optimise
from gnnopt.runtime.fused import Fused


class Executable:
    """With no back end, regions run through the reference interpreter."""

    def __init__(self, trace: Trace, passes: tuple[str, ...], backend: Backend | None) -> None:
        self.trace, self.guards = trace, trace.guards
        self.program = trace.program if trace.exact else optimise(trace.program, passes)
        regions = [node.target for node in self.program.graph.nodes if isinstance(node.target, Region)]
        self.fused = {region: Fused(region, backend) for region in regions} if backend else {}
        self._optimised = Interpreter(self.program.graph, self.fused)
        self._captured = Interpreter(trace.program.graph)

    @staticmethod
    def is_optimised_for(call: Call) -> bool:
        """The rewrites assume that some edge exists, and without edges there is nothing to gain."""
        return all(graph.num_edges for graph in call.structures)

    def __call__(self, call: Call) -> Any:
        run = self._optimised if self.is_optimised_for(call) else self._captured
        return self.trace.deliver(call, run([source(call) for source in self.trace.sources]))
