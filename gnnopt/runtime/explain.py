"""`gnnopt.explain`: runs a copy of the model once and reports what the compiler did."""

import contextlib
import copy
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from gnnopt.capture.dgl_support import is_dgl_graph
from gnnopt.capture.guards import Call
from gnnopt.capture.snapshot import Snapshot
from gnnopt.ir import values as V
from gnnopt.ir.domain import Domain
from gnnopt.ir.program import Node, calls, op_name, shape
from gnnopt.ir.region import FREE, Region
from gnnopt.passes.outline import VIEWS
from gnnopt.runtime.compiler import Compiler
from gnnopt.runtime.executable import Executable
from gnnopt.runtime.fused import Fused
from gnnopt.runtime.module import options_of
from gnnopt.runtime.report import Fallback, KernelInfo, Report, Rewrite, ValueInfo
from gnnopt.runtime.twins import Twin, make_twin, original

aten = torch.ops.aten


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Report what compiling does to `model(*args, **kwargs)`, leaving the model, graphs and torch's generator alone.

    A module from `gnnopt.compile` is explained with its own `backend` and `passes`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    reporter = _Reporter(dataclasses.replace(options_of(model), strict=False))
    model = original(model)
    snapshot, buffers = Snapshot(model, args, kwargs), {id(buffer) for buffer in model.buffers()}
    shared = [x for x in snapshot.leaves if not isinstance(x, nn.Module) and id(x) not in buffers] + snapshot.opaque
    spare = copy.deepcopy(model, {id(x): x for x in shared})
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng())
        for graph in filter(is_dgl_graph, snapshot.graphs):
            stack.enter_context(graph.local_scope())
        make_twin(Twin, spare, reporter.run_model)(*args, **kwargs)
    return reporter.report


class _Reporter(Compiler):
    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.report = Report()

    def warn(self, where: str, reason: str, consequence: str) -> None:
        if Fallback(where, reason) not in self.report.fallbacks:
            self.report.fallbacks.append(Fallback(where, reason))

    def execute(self, executable: Executable, call: Call) -> Any:
        if not executable.is_optimised_for(call):
            return executable(call)
        self.report.rewrites += [Rewrite(*rewrite) for rewrite in executable.program.rewrites]
        inputs = [source(call) for source in executable.trace.sources]
        return executable.trace.deliver(call, _Observer(executable, self.report, inputs).run(*inputs))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Observer(fx.Interpreter):
    """Runs a program, and notes what autograd really saves."""

    def __init__(self, executable: Executable, report: Report, inputs: list[Any]) -> None:
        super().__init__(nn.Module(), garbage_collect_values=False, graph=executable.program.graph)
        self.extra_traceback = False
        self._program, self._fused, self._report = executable.program, executable.fused, report
        self._listed = {_memory(x): x for x in inputs if isinstance(x, Tensor)}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._fused.get(target, target)(*args, **kwargs)

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        saved: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = super().run_node(node)
        where = node.meta.get("where", "")
        if node.target in self._fused:
            kept = self._note_kernels(self._fused[node.target], node, where)
        else:
            kept = [self._describe(node, tensor, where) for tensor in saved]
        for info, tensor in zip(kept, saved, strict=True):
            if self._listed.setdefault(_memory(tensor), tensor) is tensor:
                self._report.saved.append(info)
        self._note_edge_work(node, where)
        return result

    def _describe(self, node: Node, tensor: Tensor, where: str) -> ValueInfo:
        """A tensor that an ordinary operator saved has the rows of one of its operands, or none."""
        for x in node.all_input_nodes:
            if self._program.rows(x) and tensor.dim() and tensor.shape[0] == self.env[x].shape[0]:
                return ValueInfo(f"for {op_name(node)}", self._program.domain(x), tuple(tensor.shape[1:]), where)
        if isinstance(node.target, Region) and tensor.dim() and len(tensor) == self.env[node.args[0]].num_edges:
            return ValueInfo("for the reference path", Domain.EDGE, tuple(tensor.shape[1:]), where)
        return ValueInfo(f"for {op_name(node)}", Domain.NONE, tuple(tensor.shape), where)

    def _note_kernels(self, fused: Fused, node: Node, where: str) -> list[ValueInfo]:
        wanted = tuple(self.env[x].requires_grad for x in node.args[1:])
        directions, kept = {"forward": fused}, []
        if torch.is_grad_enabled() and any(wanted):
            plan = fused.plan(wanted)
            training, directions["forward"] = plan.training, plan.forward
            present = tuple(flag and i < plan.num_outputs for i, flag in enumerate(training.differentiable))
            if any(present):
                directions["backward"] = plan.backward(present)[0]
                kept = [ValueInfo(x.op, x.domain, x.shape, where) for x in training.kept_inputs + training.checkpoints]
            rebuilt = [x for x in training.recomputed if x.domain is not Domain.NONE]
            self._report.recomputed += [ValueInfo(x.op, x.domain, x.shape, where) for x in rebuilt]
        for direction, function in directions.items():
            for kernel, source in zip(function.code.schedule.kernels, function.code.sources, strict=True):
                walks = {"dst": "CSR", "src": "CSC"}.get(kernel.side or "", f"{kernel.domain.value} rows")
                walks = "parameters" if kernel.domain is Domain.NONE else walks
                self._report.kernels.append(KernelInfo(direction, walks, len(kernel.sweeps), where, source))
        return kept

    def _note_edge_work(self, node: Node, where: str) -> None:
        report = self._report
        if isinstance(region := node.target, Region):
            for x in V.walk(region.outputs):
                if x.op in V.REDUCTIONS or (x.domain is Domain.EDGE and x.op not in FREE | {"input"}):
                    report.edge_work += x.args[0].size if x.op == "sum" else x.size
            edges = [x for x in region.outputs if x.domain is Domain.EDGE]
            report.materialised += [ValueInfo(x.op, x.domain, x.shape, where) for x in edges]
        elif self._program.domain(node) is Domain.EDGE and not calls(node, *VIEWS) and op_name(node) != "getitem":
            row = shape(node)[1:]
            is_product = calls(node, aten.linear.default, aten.matmul.default)
            report.edge_work += math.prod(row) * (2 * self.env[node.args[0]].shape[-1] if is_product else 1)
            report.materialised.append(ValueInfo(op_name(node), Domain.EDGE, row, where))
