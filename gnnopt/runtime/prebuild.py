"""Foresees the kernels that a program's first step will want, so that they can all be built at once."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gnnopt.ir import gradients
from gnnopt.ir.program import Node, Program, calls, is_tensor, value
from gnnopt.ir.region import Region
from gnnopt.runtime.fused import Fused


def wanted_sources(program: Program, fused: Mapping[Region, Fused], inputs: Sequence[Any]) -> Iterator[str]:
    """It takes every result to get a gradient. A wrong guess costs one build, and the right kernel comes later."""
    given = zip(program.graph.find_nodes(op="placeholder"), inputs, strict=True)
    varying = {node for node, x in given if torch.is_grad_enabled() and getattr(x, "requires_grad", False)}
    # Each of the backward passes then asks for only some of the gradients.
    takes_gradients = any(calls(node, gradients.gradient) for node in program.graph.nodes)
    for node in program.graph.nodes:
        if node.target in fused:
            wanted = tuple(x in varying for x in node.args[1:])
            if not any(wanted):
                yield from fused[node.target].wanted()
                continue
            plan = fused[node.target].plan(wanted)
            yield from plan.forward.wanted()
            present = tuple(flag and i < plan.num_outputs for i, flag in enumerate(plan.differentiable))
            yield from plan.backward(present)[0].wanted() if any(present) and not takes_gradients else ()
            varying.update(item for item in node.users if present[item.args[1]])
        elif calls(node, gradients.track) or (_passes_gradients(node) and not varying.isdisjoint(node.all_input_nodes)):
            varying.add(node)


def _passes_gradients(node: Node) -> bool:
    is_real = not is_tensor(node) or value(node).is_floating_point()
    return node.op == "call_function" and is_real and not calls(node, torch.ops.aten.detach.default)
