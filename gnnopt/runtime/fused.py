"""A region as a differentiable function that runs generated kernels, or plain torch once one of them has failed."""

import functools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.compat.state import without_autocast
from gnnopt.graph.structure import Structure
from gnnopt.ir.evaluate import evaluate
from gnnopt.ir.region import Region, Training
from gnnopt.kernels.cpu.cache import cached_libraries, key_of
from gnnopt.kernels.cpu.calls import Prebuilt
from gnnopt.kernels.glue import Derivatives, Differentiable
from gnnopt.kernels.products import TilesOrCsr
from gnnopt.runtime import tables, trial
from gnnopt.runtime.backends import Backend
from gnnopt.runtime.probation import Probation


class Fused(Differentiable):
    """Kernels are built on first use, for the inputs that need gradients and the gradients that arrive.

    Where `table` knows them already, the region itself is never made.
    """

    def __init__(
        self,
        region: Callable[[], Region],
        backend: Backend,
        table: tables.Table = tables.NONE,
        origin: "FusedDerivatives | Fused | None" = None,
    ) -> None:
        """`origin` is the function whose forward pass this is, or the derivatives among which it is a backward pass."""
        self._region, self.backend, self.table, self._origin = region, backend, table, origin
        self.probation: Probation = origin.probation if origin else Probation(backend.device)
        self.plans: dict[tuple[bool, ...], FusedDerivatives] = {}

    @cached_property
    def region(self) -> Region:
        return self._region()

    @cached_property
    def output_types(self) -> Sequence[torch.dtype]:  # type: ignore[override]
        return self.region.output_types

    @cached_property
    def document(self) -> str:
        return tables.document_of(self.region)

    @cached_property
    def code(self) -> TilesOrCsr:
        return self.backend(self.region)

    @cached_property
    def _kernels(self) -> Any:
        """The launches, and the key of each library in the cache."""
        toolchain = self.backend.toolchain
        assert toolchain is not None
        return self.table.get(lambda: [self.code.sequence, [key_of(toolchain, x) for x in self.code.wanted()]])

    @cached_property
    def _launcher(self) -> Any:
        if self.table is tables.NONE or "code" in vars(self):
            return self.code
        (sequence, keys), toolchain = self._kernels, self.backend.toolchain
        libraries = "code" not in vars(self) and cached_libraries(keys)
        return Prebuilt(sequence, toolchain, lambda: libraries) if libraries and toolchain else self.code

    def built(self) -> tuple[Any, Sequence[Any]] | None:
        if self.probation.failure or self.probation.has_trials or self.backend.toolchain is None:
            return None
        return self._launcher.sequence, self._launcher.libraries()

    def wanted(self) -> list[str]:
        """Sources that are worth building ahead of the first run."""
        return self.code.wanted() if self.table is tables.NONE or (self._kernels and "code" in vars(self)) else []

    def plan(self, wanted: tuple[bool, ...]) -> "FusedDerivatives":
        if wanted not in self.plans:
            self.plans[wanted] = FusedDerivatives(self, wanted)
        return self.plans[wanted]

    def steps_before(self) -> list[trial.Step]:
        """The forward passes whose results it takes."""
        origin = self._origin
        if not isinstance(origin, FusedDerivatives):
            return origin.steps_before() if origin else []
        run = partial(origin.forward.code.run_on, None)
        return [*origin.forward.steps_before(), trial.Step(origin.forward.region, run, origin.kept, origin.num_outputs)]

    def run(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.probation.run(self._run_kernels, self.evaluate, graph, tensors)

    def _run_kernels(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not self.probation.has_trials:
            return self._launcher.run(graph, tensors)
        route = (code := self.code).route(graph)
        is_tf32 = route is not None and torch.backends.cuda.matmul.fp32_precision == "tf32"
        run = partial(code.run_on, route)
        self.probation.check(
            (id(self), route, is_tf32),
            lambda: (code.identity(route), is_tf32),
            lambda: trial.agrees([*self.steps_before(), trial.Step(self.region, run)], self.backend.device, is_tf32),
        )
        return run(graph, tensors)

    def evaluate(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        with without_autocast():
            return evaluate(self.region, graph, tensors)


class FusedDerivatives(Derivatives):
    forward: Fused

    def __init__(self, function: Fused, wanted: tuple[bool, ...]) -> None:
        self._function, self._flags, self.probation = function, wanted, function.probation
        self._table = function.table.below(wanted)
        self.num_outputs, self.differentiable, self.wanted, self.kept = self._table.get(self._facts)
        self.forward = Fused(lambda: self.training.forward, function.backend, self._table.below("forward"), function)
        self.backwards: dict[Any, tuple[Fused, list[int]]] = {}

    @cached_property
    def training(self) -> Training:
        return Training(self._function.region, self._flags)

    def _facts(self) -> list[Any]:
        positions = ([x.attr for x in inputs] for inputs in (self.training.wanted, self.training.kept_inputs))
        return [len(self._function.region.outputs), self.training.differentiable, *positions]

    def backward(self, present: tuple[bool, ...], unused: tuple[int, ...] = ()) -> tuple[Fused, list[int]]:
        if (present, unused) not in self.backwards:
            table, derived = (
                self._table.below((present, unused)),
                functools.cache(lambda: self.training.backward(present, unused)),
            )
            function = Fused(lambda: derived()[0], self.forward.backend, table.below("backward"), self)
            self.backwards[present, unused] = function, table.get(lambda: derived()[1])
        return self.backwards[present, unused]


def fused(region: Region, backend: Backend, *, is_stored: bool = False) -> Fused:
    made = Fused(lambda: region, backend)
    if is_stored:
        made.table = tables.table_for(made.document, backend)
    return made


def stored_region(backend: Backend | None, document: str, output_types: Sequence[torch.dtype]) -> Fused:
    assert backend is not None
    made = Fused(partial(tables.region_in, document), backend, tables.table_for(document, backend))
    made.output_types = output_types
    return made
