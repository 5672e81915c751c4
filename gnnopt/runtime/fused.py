"""A region as a differentiable function that runs generated kernels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from gnnopt.graph.structure import Structure
from gnnopt.ir.evaluate import evaluate
from gnnopt.ir.region import Region, Training
from gnnopt.kernels.products import TilesOrCsr
from gnnopt.runtime.backends import Backend
from gnnopt.runtime.glue import Derivatives, Differentiable


class Fused(Differentiable):
    """Kernels are built on first use, for the inputs that need gradients and the gradients that arrive."""

    def __init__(self, region: Region, backend: Backend) -> None:
        self.region, self.output_types, self._backend = region, region.output_types, backend
        self.plans: dict[tuple[bool, ...], Plan] = {}

    @cached_property
    def code(self) -> TilesOrCsr:
        return self._backend(self.region)

    def plan(self, wanted: tuple[bool, ...]) -> "Plan":
        if wanted not in self.plans:
            self.plans[wanted] = Plan(Training(self.region, wanted), len(self.region.outputs), self._backend)
        return self.plans[wanted]

    def run(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.code.run(graph, tensors)

    def evaluate(self, graph: Structure, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return evaluate(self.region, graph, tensors)


class Plan(Derivatives):
    forward: Fused

    def __init__(self, training: Training, num_outputs: int, backend: Backend) -> None:
        self.training, self.num_outputs, self._backend = training, num_outputs, backend
        self.forward = Fused(training.forward, backend)
        self.backwards: dict[Any, tuple[Fused, list[int]]] = {}
        self.wanted = [x.attr for x in training.wanted]
        self.kept, self.differentiable = [x.attr for x in training.kept_inputs], training.differentiable

    def backward(self, present: tuple[bool, ...], unused: tuple[int, ...] = ()) -> tuple[Fused, list[int]]:
        if (present, unused) not in self.backwards:
            region, positions = self.training.backward(present, unused)
            self.backwards[present, unused] = Fused(region, self._backend), positions
        return self.backwards[present, unused]
