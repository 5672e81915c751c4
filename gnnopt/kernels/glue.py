"""Kernels as a differentiable function. It knows them only as code and tables, whether fresh or from a file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.tensors import is_plain
from gnnopt.graph.structure import Structure
from gnnopt.ir.gradients import is_wanted


class Differentiable(ABC):
    output_types: Sequence[torch.dtype]
    """If empty, results stay as computed."""

    @abstractmethod
    def run(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]: ...

    @abstractmethod
    def plan(self, wanted: tuple[bool, ...]) -> "Derivatives":
        """For the inputs that need gradients."""

    def built(self) -> tuple[Any, Sequence[Any]] | None:
        """Its launches and `CpuLauncher.libraries`, if it runs C."""
        return None

    def evaluate(self, graph: Structure, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """On tensors that have no memory of their own."""
        raise NotImplementedError

    def apply(self, graph: Structure, tensors: Sequence[Tensor], *, fresh: bool) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and any(wanted := tuple([tensor.requires_grad for tensor in tensors])):
            return _Function.apply(plan := self.plan(wanted), graph, *tensors)[: plan.num_outputs]
        outputs = self.run(graph, tensors)
        return _unshared(outputs, tensors) if fresh else outputs

    def __call__(self, graph: Structure, *tensors: Tensor) -> list[Tensor]:
        outputs = self.apply(graph, tensors, fresh=True)
        types = self.output_types or [tensor.dtype for tensor in outputs]
        return [x if x.dtype == dtype else x.to(dtype) for x, dtype in zip(outputs, types, strict=True)]


class Derivatives(ABC):
    forward: Differentiable
    """Gives the outputs and then the checkpoints."""
    num_outputs: int
    differentiable: Sequence[bool]
    wanted: Sequence[int]
    """The positions of the inputs that need a gradient."""
    kept: Sequence[int]
    """Those of the inputs that backward reads."""

    @abstractmethod
    def backward(self, present: tuple[bool, ...], unused: tuple[int, ...] = ()) -> tuple[Differentiable, list[int]]:
        """See `Training.backward`."""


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
    def forward(ctx: Any, plan: Derivatives, graph: Structure, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = _unshared(plan.forward.run(graph, tensors), tensors)
        ctx.plan, ctx.graph = plan, graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensors[i] for i in plan.kept), *outputs[plan.num_outputs :])
        ctx.mark_non_differentiable(*(y for y, flag in zip(outputs, plan.differentiable, strict=True) if not flag))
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
            found = derivative.evaluate(ctx.graph, tensors)
        gradients = dict(zip(positions, found, strict=True))
        return None, None, *(gradients.get(position) for position in range(len(ctx.needs_input_grad) - 2))
