"""Captures a model once and for all: whole, with every size free, and leaving nothing behind for its next call."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gnnopt.capture.interpreter.signals import GiveUp
from gnnopt.capture.lessons import History
from gnnopt.capture.location import definition_line
from gnnopt.capture.recorder import LOCK
from gnnopt.capture.session import ModelRaises, Session, refuse_break
from gnnopt.capture.trace import Trace
from gnnopt.capture.tracer import Uninitialised
from gnnopt.compat.modules import without_checkpoint
from gnnopt.deploy import binding
from gnnopt.deploy.arguments import Arguments
from gnnopt.deploy.results import result_of
from gnnopt.errors import CaptureError
from gnnopt.frontends import FrontEnds
from gnnopt.ir import gradients, ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, extent, is_static, is_tensor, value
from gnnopt.ir.runner import Runner
from gnnopt.plan.plan import Plan, Request, Writes
from gnnopt.plan.terms import Call
from gnnopt.runtime import messages
from gnnopt.runtime.rewritten import Rewritten
from gnnopt.runtime.spare import Copier

_FIXED_KINDS: tuple[tuple[type, ...], ...] = ((), (float,), (int, float))
"""Numbers among the arguments stay free if the model lets them."""
_TOO_FEW = "the example has too few nodes, edges or graphs to stand for others"


def refusal(where: str, reason: str) -> CaptureError:
    return CaptureError(f"{where}: {reason}, so the model cannot be exported")


@dataclass
class Captured:
    trace: Trace
    call: Call
    arguments: Arguments
    result: Writes
    takes_gradients: bool
    where: str


class _Frozen(Copier):
    """No weight needs a gradient."""

    def _copy(self, x: Any, depth: int) -> Any:
        if type(x) is nn.Parameter:
            return nn.Parameter(x.detach(), requires_grad=False)
        made = super()._copy(x, depth)
        for weight in made.parameters() if isinstance(made, torch.jit.ScriptModule) else ():
            weight.detach_()
        return made


class _Apart(Copier):
    """A tensor that the example has twice may be two on another call."""

    def __call__(self, x: Any, depth: int = 0) -> Any:
        if not isinstance(x, Tensor):
            return super().__call__(x, depth)
        if not x.is_cpu:
            raise ValueError(f"the example has a tensor on {x.device}. Export from the CPU; the file runs anywhere")
        return binding.tensor(x, x.device).clone().requires_grad_(x.requires_grad and x.layout is torch.strided)


def example(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _Apart(tensors=False)(args)


@contextmanager
def _without_native_attention() -> Iterator[None]:
    """Without gradients, torch's attention layers would hide all their work in one operator."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@_without_native_attention()
def capture(model: Any, args: tuple[Any, ...], argument_names: list[str], *, has_one_graph: bool = False) -> Captured:
    where, rewrite = definition_line(getattr(model, "forward", model)), None
    if isinstance(model, Rewritten):
        spare = copy.deepcopy(model)
        function, rewrite, where = (
            spare.model.forward,
            spare._compiler.options.rewrite,
            definition_line(model.model.forward),
        )
    else:
        function = _Frozen(tensors=False)(model)
    first_use = None
    while True:
        plan, call, takes_gradients = _whole(function, args, where, not rewrite, has_one_graph)
        trace = plan.trace
        assert trace is not None
        if rewrite:
            with LOCK:
                rewrite(trace.program, call, [])
        arguments = Arguments(plan.checks.steps, call, argument_names, strides_show=trace.strides_show)
        used = {x for node in used_inputs(trace.program) for x in arguments.slots_of(info(node).source)}
        with torch.set_grad_enabled(takes_gradients):
            outputs = _run(trace.program, call)
            result = result_of(plan, call, outputs, arguments, partial(refusal, where))
            changed = _changed(plan, call, function, args, used - set(arguments.names))
        given = {arguments.names[x] for x in used if x in arguments.names and not isinstance(call.values[x], int)}
        if first_use and (kept := first_use - given):
            raise refusal(where, f"it keeps what it makes of {min(kept)} for later calls, as cached=True does")
        if not changed:
            return Captured(trace, call, arguments, result, takes_gradients, where)
        if first_use is not None:
            raise refusal(where, f"each call changes {changed}, which the next one reads")
        # Perhaps it has only made ready.
        first_use = given


def used_inputs(program: Program) -> list[Node]:
    return [node for node in program.graph.find_nodes(op="placeholder") if node.users]


def is_written(node: Node) -> bool:
    is_copied_to = any(calls(x, torch.ops.aten.copy_.default) and x.args[0] is node for x in node.users)
    return is_copied_to or info(node).is_volatile


def needs_gradient(node: Node) -> bool:
    return is_tensor(node) and value(node).requires_grad


def spare_inputs(program: Program, call: Call) -> list[Any]:
    """For a run that leaves the call's own tensors as they are."""

    def spare(node: Node) -> Any:
        x = info(node).source(call)
        x = gradients.track(x) if needs_gradient(node) else x
        return x.clone() if is_written(node) else x

    return [spare(node) if node.users else None for node in program.graph.find_nodes(op="placeholder")]


def _run(program: Program, call: Call) -> list[Any]:
    for node in program.graph.nodes:
        if calls(node, gradients.gradient):
            node.update_arg(3, False)  # Nobody trains on a file's forces.
    try:
        return Runner(program.graph, {gradients.gradient: gradients.last_gradient})(spare_inputs(program, call))
    except ops.CheckFailed:
        raise ValueError("the model itself raises an error on the example") from None


def _new_call(function: Any, args: tuple[Any, ...]) -> Call:
    call = Call([bound := partial(function, *example(args))])
    call.arguments = bound.args
    return call


def _whole(
    function: Any, args: tuple[Any, ...], where: str, may_take_gradients: bool, has_one_graph: bool
) -> tuple[Plan, Call, bool]:
    """The plan, its call, and whether it needs autograd."""
    try:
        return _freest(function, args, where, may_take_gradients, has_one_graph)
    except CaptureError:
        if not may_take_gradients:
            raise
    # This raises the model's own error, if it has one, and imports what it imports at its first call.
    with messages.explained(args, {}), torch.enable_grad():
        Copier(tensors=True)(function)(*example(args))
    return _freest(function, args, where, may_take_gradients, has_one_graph)


def _freest(
    function: Any, args: tuple[Any, ...], where: str, may_take_gradients: bool, has_one_graph: bool
) -> tuple[Plan, Call, bool]:
    for fixed_kinds in _FIXED_KINDS:
        for takes_gradients in (False, True)[: 1 + may_take_gradients]:
            (call := _new_call(function, args)).fixed_kinds = fixed_kinds
            try:
                with torch.inference_mode(False), torch.set_grad_enabled(takes_gradients):
                    plan = Session(
                        Request(0, ()),
                        call,
                        [],
                        refuse_break,
                        FrontEnds,
                        without_checkpoint,
                        History(has_one_graph=has_one_graph, finds_sizes=may_take_gradients),
                    ).trace()
            except Uninitialised:
                cause = where, "it has lazy parameters, which take their shapes at its first call"
            except ModelRaises:
                cause = where, "it raises when it is captured"
            except GiveUp as stop:
                cause = stop.problem.where, stop.problem.reason
            else:
                if plan.trace is not None and not plan.trace.exact:
                    return plan, call, takes_gradients
                cause = where, _TOO_FEW if plan.trace else "it computes no tensor"
    if cause[1] == _TOO_FEW and not has_one_graph:
        # A model may treat one graph as a case of its own. The file then takes one graph, of any size.
        with suppress(CaptureError):
            if _has_free_edges((found := _freest(function, args, where, may_take_gradients, True))[0]):
                return found
    raise refusal(*cause)


def _has_free_edges(plan: Plan) -> bool:
    counts = [extent(value(graph).num_edges) for graph in plan.trace.program.graphs] if plan.trace else []
    return bool(counts) and not any(is_static((count,)) for count in counts)


def _changed(plan: Plan, call: Call, function: Any, args: tuple[Any, ...], constants: set[int]) -> str:
    """What the call has left different for the next."""
    again = _new_call(function, args)
    if miss := plan.checks.miss(again):
        return miss.change.what
    for slot in sorted(constants):
        if not _is_same(call.values[slot], again.values[slot]):
            return next((x.name for x in plan.checks.steps if x.slot == slot), "") or "its own state"
    return ""


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.layout is torch.strided and torch.equal(a, b))
    return a is b or a == b
