"""A region as a differentiable function that runs generated kernels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.tensors import is_plain
from gnnopt.graph.structure import Structure
from gnnopt.ir.evaluate import evaluate
from gnnopt.ir.gradients import is_wanted
from gnnopt.ir.region import Region, Training
from gnnopt.kernels.products import TilesOrCsr
from gnnopt.runtime.backends import Backend


class Fused:
    """Kernels are built on first use, for the inputs that need gradients and the gradients that arrive."""

    def __init__(self, region: Region, backend: Backend) -> None:
        self.region, self._backend = region, backend
        self._plans: dict[tuple[bool, ...], Plan] = {}

    @cached_property
    def code(self) -> TilesOrCsr:
        return self._backend(self.region)

    def plan(self, wanted: tuple[bool, ...]) -> "Plan":
        if wanted not in self._plans:
            self._plans[wanted] = Plan(Training(self.region, wanted), len(self.region.outputs), self._backend)
        return self._plans[wanted]

    def apply(self, graph: Structure, tensors: Sequence[Tensor], *, fresh: bool) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and any(wanted := tuple([tensor.requires_grad for tensor in tensors])):
            return _Function.apply(self.plan(wanted), graph, *tensors)[: len(self.region.outputs)]
        outputs = self.code.run(graph, tensors)
        return _unshared(outputs, tensors) if fresh else outputs

    def __call__(self, graph: Structure, *tensors: Tensor) -> list[Tensor]:
        outputs = self.apply(graph, tensors, fresh=True)
        types = self.region.output_types or [tensor.dtype for tensor in outputs]
        return [x if x.dtype == dtype else x.to(dtype) for x, dtype in zip(outputs, types, strict=True)]


class Plan:
    def __init__(self, training: Training, num_outputs: int, backend: Backend) -> None:
        self.training, self.num_outputs, self._backend = training, num_outputs, backend
        self.forward = Fused(training.forward, backend)
        self._backwards: dict[Any, tuple[Fused, list[int]]] = {}
        self.wanted = [x.attr for x in training.wanted]
        """The positions of the inputs that need a gradient."""

    def backward(self, present: tuple[bool, ...], unused: tuple[int, ...] = ()) -> tuple[Fused, list[int]]:
        if (present, unused) not in self._backwards:
            region, positions = self.training.backward(present, unused)
            self._backwards[present, unused] = Fused(region, self._backend), positions
        return self._backwards[present, unused]


def _unshared(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Outputs with memory of their own, so that the caller may edit one in place without harming a checkpoint."""
    taken = set(map(Tensor.data_ptr, inputs))
    results = []
    for tensor in outputs:
        results.append(tensor.clone() if (address := tensor.data_ptr()) in taken else tensor.detach())
        taken.add(address)
    return results


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, graph: Structure, *tensors: Tensor) -> tuple[Tensor, ...]:
        training = plan.training
        outputs = _unshared(plan.forward.code.run(graph, tensors), tensors)
        ctx.plan, ctx.graph = plan, graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensors[x.attr] for x in training.kept_inputs), *outputs[plan.num_outputs :])
        ctx.mark_non_differentiable(*(y for y, flag in zip(outputs, training.differentiable, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        # Forces are taken for positions alone, and the other gradients would cost as much again.
        edges = ctx.next_functions
        unused = tuple([i for i in ctx.plan.wanted if not is_wanted(edges[i])])
        derivative, positions = ctx.plan.backward(tuple(gradient is not None for gradient in incoming), unused)
        if not positions:
            return (None,) * len(ctx.needs_input_grad)
        tensors = [*ctx.saved_tensors, *(gradient for gradient in incoming if gradient is not None)]
        if all(gradient is None or is_plain(gradient) for gradient in incoming):
            found = derivative.apply(ctx.graph, tensors, fresh=False)
        else:
            found = evaluate(derivative.region, ctx.graph, tensors)
        gradients = dict(zip(positions, found, strict=True))
        return None, None, *(gradients.get(position) for position in range(len(ctx.needs_input_grad) - 2))
