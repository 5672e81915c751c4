"""`gnnopt.explain`: runs a copy of the model once and reports what the compiler did."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.capture.location import noting_modules
from gnnopt.capture.problems import Problem
from gnnopt.compat.tensors import storage_of
from gnnopt.ir import ops
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.program import Node, calls, op_name, shape, value
from gnnopt.ir.region import FREE, Region
from gnnopt.ir.registry import Role, has_role
from gnnopt.ir.runner import Runner
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.ir.values import Op
from gnnopt.plan.terms import Call
from gnnopt.profiling.ledger import Ledger
from gnnopt.profiling.report import Aggregation, Exchange, Fallback, Floating, KernelInfo, Report, ValueInfo
from gnnopt.profiling.stopwatch import Stopwatch
from gnnopt.profiling.work import home
from gnnopt.runtime.compiler import Compiler
from gnnopt.runtime.executable import Executable, Runnable
from gnnopt.runtime.fused import Fused
from gnnopt.runtime.module import check_callable, options_of, uncompiled
from gnnopt.runtime.proxies import Proxy, make_proxy
from gnnopt.runtime.rewritten import Rewritten
from gnnopt.runtime.spare import Copier, generators_restored

aten = torch.ops.aten


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Report what compiling does to `model(*args, **kwargs)`, leaving the model, graphs and generators alone.

    What `gnnopt.compile` returned is explained with its own `backend` and `passes`.
    """
    check_callable(model)
    return Reporter(model).explain(args, kwargs)


class Reporter(Compiler):
    """Compiles a copy of the model, and watches it run."""

    only_runs = False

    def __init__(self, model: Any) -> None:
        options = model._compiler.options if isinstance(model, Rewritten) else options_of(model)
        super().__init__(dataclasses.replace(options, strict=False, check_every=None))
        self._model, self.report = model, Report()
        self.stopwatch: Stopwatch | None = None
        """With one, further calls of `compiled` are timed, and add nothing to the report."""

    def explain(self, args: Any, kwargs: Any) -> Report:
        model, copier = self._model, Copier(tensors=False)
        is_rewritten = isinstance(model, Rewritten)
        spare = model.model if is_rewritten else copier(uncompiled(model))
        function = spare.forward if is_rewritten else spare
        self.compiled: Callable[..., Any] = lambda *xs, **named: self.call(function, xs, named)
        if isinstance(function, nn.Module):
            self.compiled = make_proxy(Proxy, function, self.call)
        self.ledger, (args, kwargs) = Ledger(spare), copier((args, kwargs))
        with generators_restored(), noting_modules(), torch.no_grad() if is_rewritten else contextlib.nullcontext():
            self.compiled(*args, **kwargs)
        self.report.layers = self.ledger.summaries(self.report)
        return self.report

    def warn(self, problem: Problem, consequence: str) -> None:
        where, reason = problem.where, problem.reason
        self.report.passes_messages = True
        self.ledger.note_problem(where, reason, is_loss=True)
        if Fallback(where, reason) not in self.report.fallbacks:
            self.report.fallbacks.append(Fallback(where, reason))

    def note_break(self, problem: Problem) -> None:
        where, reason = problem.where, problem.reason
        self.ledger.note_problem(where, reason, is_loss=False)
        if Fallback(where, reason) not in self.report.breaks:
            self.report.breaks.append(Fallback(where, reason))

    def execute(self, executable: Executable, call: Call) -> Any:
        def observe(runnable: Runnable, inputs: list[Any]) -> Any:
            part = Report(rewrites=list(runnable.program.rewrites))
            part.floating = [Floating(*item) for item in runnable.program.floating]
            outputs = _Observer(runnable, part, self.ledger, inputs).run(*inputs)
            self.report.extend(part)
            return outputs

        if self.stopwatch:
            return executable(call, self.stopwatch.run)
        self.ledger.note_program(executable.trace.program)
        self.report.passes_messages |= bool(executable.trace.program.graphs)
        return executable(call, observe)


class _Observer:
    """Runs a program, and notes what autograd really saves."""

    def __init__(
        self, runnable: Runnable, report: Report, ledger: Ledger, inputs: list[Any], subgraphs: float = 0
    ) -> None:
        """If the program is one subgraph's, `subgraphs` says how many there are."""
        self.env = dict(zip(runnable.program.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._runnable, self._program, self._fused, self._report = runnable, runnable.program, runnable.fused, report
        self._ledger, self._subgraphs = ledger, subgraphs
        self._listed = {storage_of(x): x for x in inputs if isinstance(x, Tensor)}

    def run(self, *inputs: Any) -> Any:
        return Runner(self._program.graph, self._runnable.replacements, self._observe)(inputs)

    def _observe(self, node: Node, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        saved: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = self.env[node] = function(*args, **kwargs)
        where = home(node)
        self._ledger.note_step(self._runnable, node, args, result, self._subgraphs)
        if bytes_moved := getattr(node.target, "bytes_moved", None):
            what, count = bytes_moved(*args, **kwargs)
            self._report.exchanges.append(Exchange(where, what, int(count)))
        if calls(node, ops.held):
            self._listed[storage_of(result)] = result.detach()
            return result
        if node.target in self._fused:
            kept = self._note_kernels(self._fused[node.target], node, where)
        else:
            if isinstance(node.target, SubgraphLoop):
                self._note_subgraphs(node.target, *(self.env[x] for x in node.args))
            kept = [self._describe(node, tensor, where) for tensor in saved]
        for info, tensor in zip(kept, saved, strict=True):
            if self._listed.setdefault(storage_of(tensor), tensor) is tensor:
                (self._report.recomputed if self._subgraphs else self._report.saved).append(info)
        self._note_edge_work(node, where)
        return result

    def _domain(self, node: Node) -> Domain:
        rows = self._program.rows(node)
        return Domain.NONE if rows is None else Domain.NODE if value(rows.graph).is_pooling else rows.domain

    def _note_subgraphs(self, work: SubgraphLoop, graph: Any, *tensors: Tensor) -> None:
        """Every subgraph runs the same kernels, and what the first would save is what backward computes again."""
        subgraph = work.subgraphs(graph, tensors[0].device)[0]
        inputs, report = [subgraph.graph, *work.parts(0, subgraph, tensors)], self._report
        materialised = len(report.materialised)
        _Observer(
            self._runnable.bodies[work],
            report,
            self._ledger,
            inputs,
            max(graph.num_edges / max(subgraph.graph.num_edges, 1), 1),
        ).run(*inputs)
        del report.materialised[materialised:]

    def _describe(self, node: Node, tensor: Tensor, where: str) -> ValueInfo:
        """A tensor that an ordinary operator saved has the rows of one of its operands, or none."""
        for x in node.all_input_nodes:
            if self._program.rows(x) and tensor.dim() and tensor.shape[0] == self.env[x].shape[0]:
                return ValueInfo(f"for {op_name(node)}", self._domain(x), tuple(tensor.shape[1:]), where)
        if isinstance(node.target, Region) and tensor.dim() and len(tensor) == self.env[node.args[0]].num_edges:
            return ValueInfo("for the reference path", Domain.EDGE, tuple(tensor.shape[1:]), where)
        return ValueInfo(f"for {op_name(node)}", Domain.NONE, tuple(tensor.shape), where)

    def _note_kernels(self, fused: Fused, node: Node, where: str) -> list[ValueInfo]:
        wanted = tuple(self.env[x].requires_grad for x in node.args[1:])
        directions, kept = {"forward": fused}, []
        # A pooling's edges are the user's nodes, and its nodes the user's graphs.
        renamed = {Domain.EDGE: Domain.NODE} if value(node.args[0]).is_pooling else {}

        def describe(x: V.Value) -> ValueInfo:
            return ValueInfo(x.op.value, renamed.get(x.domain, x.domain), x.shape, where)

        if torch.is_grad_enabled() and any(wanted):
            plan = fused.plan(wanted)
            training, directions["forward"] = plan.training, plan.forward
            present = tuple(flag and i < plan.num_outputs for i, flag in enumerate(training.differentiable))
            if any(present):
                directions["backward"] = plan.backward(present)[0]
                kept = [describe(x) for x in training.kept_inputs + training.checkpoints]
            rebuilt = [x for x in training.recomputed if x.domain is not Domain.NONE]
            self._report.recomputed += map(describe, rebuilt)
        for direction, function in directions.items():
            graph, code = self.env[node.args[0]], function.code
            for kernel in code.summaries(graph):
                self._report.kernels.append(KernelInfo(direction, kernel.walks, kernel.sweeps, where, kernel.source))
                self._report.passed_on += [] if renamed else map(describe, kernel.passed_on)
            self._report.aggregations += [Aggregation(direction, *choice, where) for choice in code.choices(graph)]
        return kept

    def _note_edge_work(self, node: Node, where: str) -> None:
        report = self._report
        if isinstance(region := node.target, Region):
            if value(node.args[0]).is_pooling:
                return
            for x in V.walk(region.outputs):
                if x.op in V.REDUCTIONS or (x.domain is Domain.EDGE and x.op not in FREE | {Op.INPUT}):
                    depth = 2 * x.args[0].shape[-1] if x.op is Op.PRODUCT else 1
                    report.edge_work += x.args[0].size if x.op is Op.SUM else x.size * depth
            edges = [x for x in region.outputs if x.domain is Domain.EDGE]
            report.materialised += [ValueInfo(x.op.value, x.domain, x.shape, where) for x in edges]
        elif isinstance(node.target, SubgraphLoop):
            edges = [x for x, side in zip(value(node), node.target.results, strict=True) if side is None]
            report.materialised += [ValueInfo("subgraph_loop", Domain.EDGE, tuple(x.shape[1:]), where) for x in edges]
        elif self._domain(node) is Domain.EDGE and not has_role(node, Role.ROW_VIEW) and op_name(node) != "getitem":
            row = shape(node)[1:]
            is_product = calls(node, aten.linear.default, aten.matmul.default)
            report.edge_work += math.prod(row) * (2 * self.env[node.args[0]].shape[-1] if is_product else 1)
            report.materialised.append(ValueInfo(op_name(node), Domain.EDGE, row, where))
