"""A trace, optimised and bound to a back end."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gnnopt.capture.interpreter.script import Call
from gnnopt.capture.location import user_line
from gnnopt.capture.problems import Problem, fault
from gnnopt.capture.recorder import LOCK, draws
from gnnopt.capture.stretch import Trace
from gnnopt.compat.state import has_saved_tensor_hooks, without_autocast, without_dispatch_modes
from gnnopt.compat.tensors import is_shared
from gnnopt.ir import hops, ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, extent, is_tensor, value
from gnnopt.ir.region import Region
from gnnopt.ir.runner import Runner
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.kernels.cpu.cache import load_libraries
from gnnopt.passes import optimise
from gnnopt.passes.products import NO_PRODUCTS
from gnnopt.runtime.ahead import wanted_sources
from gnnopt.runtime.backends import Backend
from gnnopt.runtime.fused import Fused
from gnnopt.runtime.variants import Variant, snapshot, variant_for

MAX_PASSED_ON = 2**24
"""The most numbers that a kernel with products may store for another. A larger graph is cut into subgraphs."""


class Runnable:
    """A program whose regions run generated kernels. With no back end they run through the reference interpreter."""

    def __init__(self, program: Program, backend: Backend | None) -> None:
        self.program = program
        targets = [node.target for node in program.graph.nodes]
        self.bodies = {x: Runnable(x.program, backend) for x in targets if isinstance(x, SubgraphLoop)}
        self.refusals: list[Problem] = [refusal for body in self.bodies.values() for refusal in body.refusals]
        """Each region that the back end cannot take."""
        self.fused: dict[Region, Fused] = {}
        for node in program.graph.nodes:
            if backend and isinstance(node.target, Region):
                if reason := backend.refusal(node.target):
                    self.refusals.append(Problem(reason, info(node).where, cure=""))
                else:
                    self.fused[node.target] = Fused(node.target, backend)
        self.replacements: dict[Any, Callable[..., Any]] = {x: partial(x.run, y.run) for x, y in self.bodies.items()}
        self.replacements.update(self.fused | backend.operators if backend else {})
        self.run: Runner = Runner(program.graph, self.replacements)
        placeholders = program.graph.find_nodes(op="placeholder")
        self._sources = [info(node).source if node.users else None for node in placeholders]
        self._editable: dict[int, bool | None] = {
            i: None for i, x in enumerate(placeholders) if info(x).may_be_edited and x.users
        }
        """The inputs that eager does not keep for backward, and whether this program does, once that is known."""
        self._toolchain = backend and backend.toolchain
        """Until the first run has built its kernels."""
        self._carried = program.carried
        self.may_stop = program.may_not_suit or ops.check in targets
        self._volatile = [i for i, node in enumerate(placeholders) if info(node).is_volatile]
        self.generators = {
            value(x).device
            for x in program.graph.nodes
            if is_tensor(x) and (draws(x.target) or calls(x, ops.draw_seed, hops.dropout_rows))
        }

    def inputs(self, call: Call) -> list[Any]:
        inputs = [source and source(call) for source in self._sources]
        # Ids that an earlier stretch made are a new tensor at each call, and would take their cache with them.
        if self._carried:
            ids = (id(call.values[slot]) for slot in self._carried)
            self._recent = [call.memo[x][1] for x in ids if x in call.memo]
        call.memo.clear()
        return inputs

    def run_protected(self, inputs: list[Any]) -> Sequence[Any]:
        """After the call, the caller may edit an input that eager's backward would not need. Ours gets a copy.

        A leaf that needs a gradient cannot be edited, which spares parameters.
        """
        if self._toolchain:
            load_libraries(self._toolchain, wanted_sources(self.program, self.fused, inputs))
            self._toolchain = None
        unknown = []
        for i, is_kept in self._editable.items():
            if is_kept is not False and not (inputs[i].requires_grad and inputs[i].is_leaf):
                inputs[i] = inputs[i].clone()
                unknown += [i] * (is_kept is None)
        outputs = self.run(inputs)
        for i in unknown if unknown and not has_saved_tensor_hooks() else ():
            self._editable[i] = is_shared(inputs[i])
        return outputs

    def snapshot(self, inputs: list[Any]) -> Callable[[], None]:
        """Returns what takes back the effects of a run that stops half-way."""
        return snapshot([inputs[i] for i in self._volatile], self.generators)


class Executable:
    def __init__(
        self, trace: Trace, passes: tuple[str, ...], backend: Backend | None, call: Call, *, is_stored: bool = False
    ) -> None:
        """Sizes on this first call decide what is worth doing."""
        self.trace, self.passes, self.backend, self._is_stored = trace, passes, backend, is_stored
        self._captured = self.optimised = Runnable(trace.program, None)
        self.uncompiled = list(trace.uncompiled)
        if trace.program.graphs and not trace.exact:
            try:
                self.optimised = self._bind(passes, call)
            except Exception as error:
                self.uncompiled.append(fault(error, user_line()))
        self.uncompiled += self.optimised.refusals
        self._variants: dict[Variant, Runnable] = {"usual": self.optimised, "captured": self._captured}
        self._masked: Executable | None = None
        # A graph that a rewrite makes sees to its own edges.
        remaining = {extent(value(graph).num_edges) for graph in self.optimised.program.graphs}
        given = [extent(value(graph).num_edges) for graph in trace.program.graphs if graph.users]
        self.need_edges = [i for i, edges in enumerate(given) if edges in remaining]

    def _bind(self, passes: Collection[str], call: Call, *, on_subgraphs: bool = False) -> Runnable:
        return Runnable(self.optimise(passes, call, on_subgraphs=on_subgraphs, is_stored=self._is_stored), self.backend)

    def optimise(self, passes: Collection[str], call: Call, *, on_subgraphs: bool = False, **options: Any) -> Program:
        program = self.trace.program

        def probe(node: Node) -> Any:
            recipe = program.recipes.of(list(node.graph.nodes), {})[node]
            return program.recipes.source(recipe)(call)

        limits = self.backend.limits if self.backend and not on_subgraphs else NO_PRODUCTS
        with LOCK, without_autocast(), without_dispatch_modes():
            return optimise(program, passes, limits, probe=probe, **options)

    def variant(self, name: Variant, call: Call) -> Runnable:
        if name not in self._variants:
            passes = set(self.passes) - ({"reorder"} if name == "in_order" else set())
            is_plain = self.optimised is self._captured
            self._variants[name] = self._captured if is_plain else self._bind(passes, call, on_subgraphs=True)
        return self._variants[name]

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
            self._masked = Executable(trace, self.passes, self.backend, call) if dropouts else self
        return self._masked

    @property
    def most_edges(self) -> float:
        """Beyond this, a graph is large."""
        passed_on = self.optimised.program.passed_on
        return MAX_PASSED_ON // passed_on if passed_on and "recompute" in self.passes else math.inf

    def runnable_for(self, call: Call) -> Runnable:
        counts = [count(call) for count in self.trace.edge_counts]
        return self.variant(variant_for(counts, self.need_edges, self.most_edges), call)

    def __call__(self, call: Call, run: Callable[[Runnable, list[Any]], Any] | None = None) -> Sequence[Any]:
        if call.eager_masks and (other := self._with_eager_masks(call)) is not self:
            return other(call, run)
        runnable, run = self.runnable_for(call), run or Runnable.run_protected
        # The program holds the casts that autocast made during the trace.
        with without_autocast():
            if not runnable.may_stop:
                return run(runnable, runnable.inputs(call))
            undo = None
            try:
                undo = runnable.snapshot(inputs := runnable.inputs(call))
                return run(runnable, inputs)
            except (ops.CheckFailed, ops.Unsuited) as stop:
                if undo:
                    undo()
                if isinstance(stop, ops.CheckFailed):
                    raise
            runnable = self.variant("in_order", call)
            return run(runnable, runnable.inputs(call))
