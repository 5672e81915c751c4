"""Records `requires_grad_` and `autograd.grad`, where the backward pass can reach none of the user's code.

    pos = pos.detach().requires_grad_()           ->   p = track(detach(pos))
    forces = -autograd.grad(energy, pos)[0]            forces = -gradient([energy], [p], ...)[0]

Any other use of autograd is an opaque call.
"""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.recorder import Recorder
from gnnopt.compat.fakes import FakeTensor
from gnnopt.compat.tensors import storage_of
from gnnopt.ir import gradients, ops
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, has_effect, is_tensor, value
from gnnopt.ir.recursion import closure
from gnnopt.plan.guards import is_bare_leaf
from gnnopt.plan.terms import Term

if TYPE_CHECKING:
    from gnnopt.capture.tracer import Tracer

DRIVES_AUTOGRAD = "the model drives autograd itself"


TRACKED = "{0}.requires_grad_()"
"""The source of an input on which the model calls that before it uses it."""


def require_gradient(tracer: "Tracer", x: Any, requires_grad: Any = True) -> Any:
    recorder, fake = tracer.recorder, tracer.to_host(x)
    if type(fake) is not FakeTensor or not fake.is_floating_point() or tracer.pin(requires_grad) is not True:
        raise Unsupported(DRIVES_AUTOGRAD)
    if fake.requires_grad:
        return x
    with recorder.for_real():
        node, storage = recorder.node(fake), storage_of(fake)
        if (ref := tracer.outside(x)) is not None:
            if node.op != "placeholder" or node.users or tracer.reader.expect("{0}.is_inference()", ref):
                raise Unsupported(DRIVES_AUTOGRAD)
            info(node).source = Term(TRACKED, (info(node).source,))
            recorder.written.setdefault(storage, tracer.site)
            tracer.state.defer(Tensor.requires_grad_, ref)
        else:
            for earlier in (other for other in recorder.graph.nodes if info(other).value is fake):
                info(earlier).value = fake.detach()
            recorder.views.pop(id(fake), None)
            recorder.record(gradients.track, ((node,), {}), fake, effect=True)
        fake.requires_grad_()
    tracer.tick += 1
    return x


def take_gradient(
    tracer: "Tracer",
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    only_inputs: Any = True,
    allow_unused: Any = None,
    is_grads_batched: Any = False,
    materialize_grads: Any = False,
) -> tuple[Tensor, ...]:
    recorder = tracer.recorder
    outputs, inputs, seeds = (
        x if isinstance(x := tracer.to_host(given), list | tuple) else [x] for given in (outputs, inputs, grad_outputs)
    )
    seeds = [None] * len(outputs) if tracer.same(grad_outputs, None) else seeds
    create_graph = tracer.truth(create_graph)
    is_retained = create_graph if tracer.same(retain_graph, None) else tracer.truth(retain_graph)
    is_unusual = tracer.truth(is_grads_batched) or not tracer.truth(only_inputs) or not recorder.training
    if is_unusual or (tracer.truth(materialize_grads) and tracer.same(allow_unused, False)):
        raise Unsupported(DRIVES_AUTOGRAD)
    with recorder.for_real():
        _check(recorder, outputs, inputs, seeds)
        pinned = [_pinned(recorder, x) for x in inputs]
        ends, given = ([recorder.node(x) for x in tensors] for tensors in (outputs, seeds))
        with recorder.fake_mode, torch.inference_mode(False), torch.enable_grad():
            results = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in inputs]
            results = [x.requires_grad_().clone() if create_graph else x for x in results]
        if earlier := _same_pass(recorder, ends, pinned, given, create_graph):
            # Forces and stress, when asked for one after the other, still take one backward pass.
            for position, result in enumerate(results, len(earlier.args[1])):
                recorder.record(operator.getitem, ((earlier, position), {}), result)
            earlier.update_arg(1, [*earlier.args[1], *pinned])
            info(earlier).value = [*info(earlier).value, *results]
            tracer.tick += 1
        else:
            operands: Any = ends, pinned, given, create_graph, []
            earlier = recorder.record(gradients.gradient, (operands, {}), results, effect=True)
        info(earlier).frees_graph |= not is_retained
    return tuple(results)


def _same_pass(recorder: Recorder, ends: Any, inputs: list[Node], seeds: Any, create_graph: bool) -> Node | None:
    """An earlier gradient of the same outputs, for other inputs."""
    for node in recorder.graph.find_nodes(op="call_function", target=gradients.gradient):
        is_other = set(inputs).isdisjoint(node.args[1]) and all(x < node for x in inputs)
        if is_other and node.args[3] == create_graph and _are_same([ends, seeds], [node.args[0], node.args[2]]):
            return node
    return None


def _are_same(a: Any, b: Any, depth: int = 4) -> bool:
    """Whether two operands are computed alike, in the last few steps, from the same values."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(_are_same(x, y, depth) for x, y in zip(a, b, strict=True))
    if a is b or not isinstance(a, fx.Node) or not isinstance(b, fx.Node):
        return type(a) is type(b) and a == b
    is_alike = a.op == b.op == "call_function" and (a.target, a.kwargs) == (b.target, b.kwargs) and not has_effect(a)
    return depth > 0 and is_alike and _are_same(a.args, b.args, depth - 1)


def drop_unused_graphs(program: Program) -> None:
    """`create_graph=True` is for a later backward pass. There can be none if the results leave only detached."""

    def carriers(node: Node) -> list[Node]:
        return [user for user in node.users if not calls(user, torch.ops.aten.detach.default, gradients.track)]

    for node in program.graph.find_nodes(op="call_function", target=gradients.gradient):
        if not any(x.op == "output" or has_effect(x) for x in closure([node], carriers)):
            node.update_arg(3, False)


def _check(recorder: Recorder, outputs: list[Any], inputs: list[Any], seeds: Sequence[Any]) -> None:
    """A call that would raise, or give None, is left to torch."""
    tensors = [*outputs, *inputs, *(x for x in seeds if x is not None)]
    is_plain = all(type(x) is FakeTensor and x.is_floating_point() for x in tensors)
    if not (is_plain and inputs and len(seeds) == len(outputs) and all(x.requires_grad for x in (*outputs, *inputs))):
        raise Unsupported(DRIVES_AUTOGRAD)
    if not all(
        y.numel() == 1 if seed is None else seed.shape == y.shape for y, seed in zip(outputs, seeds, strict=True)
    ):
        raise Unsupported(DRIVES_AUTOGRAD)
    ends = [recorder.node(y) for y in outputs]
    before = closure(ends, "all_input_nodes") | set(ends)
    if any(calls(node, gradients.gradient) for node in before):
        raise Unsupported("the model takes the gradient of a gradient")
    reached = {tuple(get_gradient_edge(y)[:2]) for y in outputs}
    reached |= closure(reached, lambda edge: [x for x in edge[0].next_functions if x[0] is not None])
    if not all(tuple(get_gradient_edge(x)[:2]) in reached for x in inputs):
        raise Unsupported("the model asks for a gradient that does not exist, or that reaches past an opaque call")
    if any(storage_of(x) in recorder.inputs and not calls(recorder.node(x), gradients.track) for x in inputs):
        for node in (x for x in before if x.op == "placeholder" and is_tensor(x) and value(x).requires_grad):
            _, ref = recorder.inputs[storage_of(value(node))]
            # Backward ends at the only tensor that it is taken for, whatever made that.
            is_end = [recorder.node(x) for x in inputs] == [node]
            if not recorder.vm.reader.expect("{0}({1}, {2})", is_bare_leaf, ref, is_end):
                raise Unsupported("the model's own backward pass goes on outside the compiled code")


def _pinned(recorder: Recorder, x: Tensor) -> Node:
    """No pass rewrites across a node with an effect, so all of the gradient passes through this one."""
    node = recorder.node(x)
    if node.op == "placeholder" or calls(node, gradients.track, ops.held):
        return node
    with recorder.graph.inserting_after(node):
        held = recorder.record(ops.held, ((node, None), {}), x, effect=True)
    node.replace_all_uses_with(held, lambda user: user is not held)
    return held
