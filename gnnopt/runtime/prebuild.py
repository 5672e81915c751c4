"""Foresees the kernels that a program's first step will want, so that they can all be built at once.

The step is rehearsed with one number in place of each tensor. Autograd then asks each region for the very derivatives
that it will ask for later, even where the program takes gradients itself, and they are noted instead of being run.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gnnopt.compat.state import without_dispatch_modes
from gnnopt.ir import gradients, splines
from gnnopt.ir.info import info
from gnnopt.ir.program import Node, Program, calls, is_tensor, value
from gnnopt.ir.region import Region
from gnnopt.ir.registry import entry_of
from gnnopt.kernels.glue import Derivatives, Differentiable
from gnnopt.runtime.fused import Fused, FusedDerivatives


def wanted_sources(program: Program, fused: Mapping[Region, Fused], inputs: Sequence[Any]) -> Iterator[str]:
    """It takes every result to get a gradient. A wrong guess costs one build, and the right kernel comes later."""
    met: dict[Fused, None] = {}
    given = zip(program.graph.find_nodes(op="placeholder"), inputs, strict=True)
    # A checkpoint counts the tensors that are saved.
    with without_dispatch_modes(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        numbers = {node: _number(getattr(x, "requires_grad", False)) for node, x in given}
        for node in program.graph.nodes:
            if node.op == "output" and not any(info(x).frees_graph for x in program.graph.nodes):
                torch.autograd.backward(_varying(node, numbers))
            elif node.target in fused:
                function: Any = _Noted(fused[node.target], len(node.target.outputs), met)
                numbers[node] = function.apply(None, [numbers[x] for x in node.args[1:]], fresh=False)
            elif node.op == "call_function":
                numbers[node] = _rehearse(node, numbers)
    for function in met:
        yield from function.wanted()


def _number(requires_grad: bool = False) -> Tensor:
    return torch.zeros((), device="cpu", requires_grad=requires_grad)


def _varying(node: Node, numbers: dict[Node, Any]) -> list[Tensor]:
    return [x for x in map(numbers.get, node.all_input_nodes) if isinstance(x, Tensor) and x.requires_grad]


def _rehearse(node: Node, numbers: dict[Node, Any]) -> Any:
    if calls(node, gradients.track):
        return _number(True)
    if calls(node, gradients.gradient):
        outputs, inputs, seeds, *rest = fx.map_arg(node.args, numbers.__getitem__)
        if all(x.requires_grad for x in (*outputs, *inputs)):
            return gradients.gradient(outputs, inputs, seeds, *rest)
    if calls(node, operator.getitem) and not isinstance(whole := numbers[node.args[0]], Tensor):
        return whole[node.args[1]]
    if calls(node, splines.tabulated):
        t = _rehearsed(node, numbers)
        return [_number(), t, *(_number() for _ in value(node)[2:])]
    return _rehearsed(node, numbers)


def _rehearsed(node: Node, numbers: dict[Node, Any]) -> Tensor:
    is_real = not is_tensor(node) or value(node).is_floating_point()
    if not (operands := _varying(node, numbers)) or not is_real or calls(node, torch.ops.aten.detach.default):
        return _number()
    total = torch.stack(operands).sum()
    # Only the gradient of a function that is not linear needs a gradient in turn.
    return total if len(operands) == 1 and entry_of(node.target).linear_in else total.sin()


class _Noted(Differentiable):
    def __init__(self, function: Fused, num_outputs: int, met: dict[Fused, None]) -> None:
        self._function, self._num_outputs, self._met = function, num_outputs, met

    def run(self, graph: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        self._met[self._function] = None
        return [_number() for _ in range(self._num_outputs)]

    def plan(self, wanted: tuple[bool, ...]) -> Derivatives:
        return _NotedDerivatives(self._function.plan(wanted), self._met)


class _NotedDerivatives(Derivatives):
    def __init__(self, real: FusedDerivatives, met: dict[Fused, None]) -> None:
        self._real, self._met, self.forward = real, met, _Noted(real.forward, len(real.differentiable), met)
        self.num_outputs, self.differentiable = real.num_outputs, real.differentiable
        self.wanted, self.kept = real.wanted, real.kept

    def backward(self, present: tuple[bool, ...], unused: tuple[int, ...] = ()) -> tuple[Differentiable, list[int]]:
        function, positions = self._real.backward(present, unused)
        return _Noted(function, len(positions), self._met), positions
