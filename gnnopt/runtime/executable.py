"""A trace, optimised and bound to a back end."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gnnopt.capture.location import user_line
from gnnopt.capture.problems import Problem, fault
from gnnopt.capture.recorder import LOCK, draws
from gnnopt.capture.trace import Trace
from gnnopt.compat.state import without_autocast, without_dispatch_modes
from gnnopt.ir import hops, ops
from gnnopt.ir.info import info
from gnnopt.ir.limits import NO_PRODUCTS
from gnnopt.ir.program import Node, Program, calls, extent, is_tensor, value
from gnnopt.ir.region import Region
from gnnopt.ir.runner import Runner
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.kernels.cpu.cache import load_libraries
from gnnopt.passes import optimise
from gnnopt.plan.programs import Input, Programs, Routine, Run, Variant
from gnnopt.plan.terms import Call
from gnnopt.runtime.backends import Backend
from gnnopt.runtime.fused import Fused, fused
from gnnopt.runtime.prebuild import wanted_sources

MAX_PASSED_ON = 2**24
"""The most numbers that a kernel with products may store for another. A larger graph is cut into subgraphs."""


class Runnable(Routine):
    """A program whose regions run generated kernels. With no back end they run through the reference interpreter."""

    def __init__(self, program: Program, backend: Backend | None, *, is_stored: bool = False) -> None:
        self.program, nodes = program, list(program.graph.nodes)
        loops = [node.target for node in nodes if isinstance(node.target, SubgraphLoop)]
        self.bodies = {x: Runnable(x.program, backend, is_stored=is_stored) for x in loops}
        self.refusals: list[Problem] = [refusal for body in self.bodies.values() for refusal in body.refusals]
        """Each region that the back end cannot take."""
        self.fused: dict[Region, Fused] = {}
        for node in nodes:
            if backend and isinstance(node.target, Region):
                if reason := backend.refusal(node.target):
                    self.refusals.append(Problem(reason, info(node).where, cure=""))
                else:
                    self.fused[node.target] = fused(node.target, backend, is_stored=is_stored)
        self.replacements: dict[Any, Callable[..., Any]] = {x: partial(x.run, y.run) for x, y in self.bodies.items()}
        self.replacements.update(self.fused | backend.operators if backend else {})
        self._toolchain = backend and backend.toolchain
        """Until the first run has built its kernels."""
        inputs = [(x.users, info(x)) for x in nodes if x.op == "placeholder"]
        drawing = (x for x in nodes if is_tensor(x) and (draws(x.target) or calls(x, ops.draw_seed, hops.dropout_rows)))
        super().__init__(
            [Input(x.source if is_used else None, x.is_volatile, x.may_be_edited) for is_used, x in inputs],
            Runner(program.graph, self.replacements),
            program.may_not_suit or any(calls(x, ops.check, ops.expect) for x in nodes),
            list({value(x).device: None for x in drawing}),
            program.carried,
        )
        self.native = backend and backend.native(self.run)

    def run_protected(self, inputs: list[Any]) -> Sequence[Any]:
        if self._toolchain:
            load_libraries(self._toolchain, wanted_sources(self.program, self.fused, inputs))
            self._toolchain = None
        return super().run_protected(inputs)


class Executable(Programs):
    """Each variant is made when it is first needed."""

    def __init__(
        self,
        trace: Trace,
        passes: tuple[str, ...],
        backend: Backend | None,
        call: Call,
        *,
        tolerance: float | None = 0.0,
        is_stored: bool = False,
    ) -> None:
        """Sizes on this first call decide what is worth doing. `tolerance` is as for `passes.optimise`."""
        self._tolerance = tolerance
        self.trace, self.passes, self.backend, self._is_stored = trace, passes, backend, is_stored
        self.uncompiled, self.is_optimised = list(trace.uncompiled), bool(trace.program.graphs) and not trace.exact
        try:
            self.optimised = self._bind("usual", call)
        except Exception as error:
            self.uncompiled.append(fault(error, user_line()))
            self.optimised, self.is_optimised = Runnable(trace.program, None), False
        self.uncompiled += self.optimised.refusals
        self.variants: dict[Variant, Runnable] = {"usual": self.optimised}
        self.on_new_variant: Callable[[Variant, Runnable], None] = lambda name, runnable: None
        self._masked: Executable | None = None
        # A graph that a rewrite makes sees to its own edges.
        remaining = {extent(value(graph).num_edges) for graph in self.optimised.program.graphs}
        given = [extent(value(graph).num_edges) for graph in trace.program.graphs if graph.users]
        self.edge_counts, self.need_edges = trace.edge_counts, [i for i, x in enumerate(given) if x in remaining]
        if (passed_on := self.optimised.program.passed_on) and "recompute" in passes:
            self.most_edges = MAX_PASSED_ON // passed_on

    def _bind(self, name: Variant, call: Call) -> Runnable:
        if name == "captured" or not self.is_optimised:
            return Runnable(self.trace.program, None)
        passes = set(self.passes) - ({"reorder"} if name == "in_order" else set())
        if name != "untabled":
            program = self.optimise(passes, call, on_subgraphs=name != "usual")
        elif (program := self.optimise(passes, call, tolerance=None)).passed_on:
            program = self.optimise(passes, call, on_subgraphs=True, tolerance=None)  # It serves graphs of every size.
        return Runnable(program, self.backend, is_stored=self._is_stored)

    def optimise(self, passes: Collection[str], call: Call, *, on_subgraphs: bool = False, **options: Any) -> Program:
        program = self.trace.program

        def probe(node: Node) -> Any:
            recipe = program.recipes.of(list(node.graph.nodes), {})[node]
            return program.recipes.source(recipe)(call)

        limits = self.backend.limits if self.backend and not on_subgraphs else NO_PRODUCTS
        options.setdefault("tolerance", self._tolerance)
        with LOCK, without_autocast(), without_dispatch_modes():
            return optimise(program, passes, limits, probe=probe, **options)

    def variant(self, name: Variant, call: Call) -> Runnable:
        if name not in self.variants:
            self.variants[name] = self._bind(name, call)
            self.on_new_variant(name, self.variants[name])
        return self.variants[name]

    def _with_eager_masks(self, call: Call) -> "Executable":
        if self._masked is None:
            program = self.trace.program.copy()
            dropouts = [node for node in program.graph.nodes if calls(node, ops.edge_dropout)]
            for node in dropouts:
                messages, rate, seed = node.args
                node.target, node.args = torch.ops.aten.dropout.default, (messages, rate, True)
                info(node).effect = True
                program.graph.erase_node(seed)
            trace = replace(self.trace, program=program)
            self._masked = (
                Executable(trace, self.passes, self.backend, call, tolerance=self._tolerance) if dropouts else self
            )
        return self._masked

    def __call__(self, call: Call, run: Run | None = None) -> Sequence[Any]:
        return Programs.__call__(self._with_eager_masks(call) if call.eager_masks else self, call, run)
