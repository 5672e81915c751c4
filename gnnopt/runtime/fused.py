"""A region as a differentiable function that runs generated kernels, or plain torch once one of them has failed."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.state import without_autocast
from gnnopt.graph.structure import Structure
from gnnopt.ir.evaluate import evaluate
from gnnopt.ir.region import Region, Training
from gnnopt.kernels.products import TilesOrCsr
from gnnopt.runtime import trial
from gnnopt.runtime.backends import Backend
from gnnopt.runtime.glue import Derivatives, Differentiable
from gnnopt.runtime.probation import Probation


class Fused(Differentiable):
    """Kernels are built on first use, for the inputs that need gradients and the gradients that arrive."""

    def __init__(
        self, region: Region, backend: Backend, probation: Probation | None = None, before: Sequence[trial.Step] = ()
    ) -> None:
        """A derivative shares the probation of the forward passes `before` it."""
        self.region, self.output_types, self._backend, self._before = region, region.output_types, backend, before
        self.probation = probation or Probation(backend.device)
        self.plans: dict[tuple[bool, ...], Plan] = {}

    @cached_property
    def code(self) -> TilesOrCsr:
        return self._backend(self.region)

    def plan(self, wanted: tuple[bool, ...]) -> "Plan":
        if wanted not in self.plans:
            training = Training(self.region, wanted)
            forward = Fused(training.forward, self._backend, self.probation, self._before)
            self.plans[wanted] = Plan(training, len(self.region.outputs), forward)
        return self.plans[wanted]

    def derivative(self, region: Region, kept: Sequence[int], num_outputs: int) -> "Fused":
        step = trial.Step(self.region, lambda *args: self.code.run_on(None, *args), kept, num_outputs)
        return Fused(region, self._backend, self.probation, (*self._before, step))

    def run(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.probation.run(self._run_kernels, self.evaluate, graph, tensors)

    def _run_kernels(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not self.probation.has_trials:
            return self.code.run(graph, tensors)
        route = (code := self.code).route(graph)
        is_tf32 = route is not None and torch.backends.cuda.matmul.fp32_precision == "tf32"
        run = partial(code.run_on, route)
        self.probation.check(
            (id(self), route, is_tf32),
            lambda: (code.identity(route), is_tf32),
            lambda: trial.agrees([*self._before, trial.Step(self.region, run)], self._backend.device, is_tf32),
        )
        return run(graph, tensors)

    def evaluate(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        with without_autocast():
            return evaluate(self.region, graph, tensors)


class Plan(Derivatives):
    forward: Fused

    def __init__(self, training: Training, num_outputs: int, forward: Fused) -> None:
        self.training, self.num_outputs, self.forward = training, num_outputs, forward
        self.backwards: dict[Any, tuple[Fused, list[int]]] = {}
        self.wanted = [x.attr for x in training.wanted]
        self.kept, self.differentiable = [x.attr for x in training.kept_inputs], training.differentiable

    def backward(self, present: tuple[bool, ...], unused: tuple[int, ...] = ()) -> tuple[Fused, list[int]]:
        if (present, unused) not in self.backwards:
            region, positions = self.training.backward(present, unused)
            self.backwards[present, unused] = self.forward.derivative(region, self.kept, self.num_outputs), positions
        return self.backwards[present, unused]
