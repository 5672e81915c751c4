"""What only an exported file holds beside a plan: its kernels, and its integer stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from gnnopt.deploy.machines import Machine
from gnnopt.graph.structure import Structure
from gnnopt.kernels import sequence
from gnnopt.kernels.glue import Derivatives, Differentiable
from gnnopt.plan.decoding import Kinds


class _Kernels(Differentiable):
    def __init__(self, machine: Machine, types: Any, order: Any, kernels: Any, plans: dict[Any, Derivatives]) -> None:
        self._machine, self.output_types, self._code, self._plans = machine, types, (order, kernels), plans

    @cached_property
    def _launcher(self) -> sequence.Launcher:
        return self._machine.launcher(*self._code)

    def run(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._launcher.run(graph, tensors)

    def built(self) -> tuple[Any, Sequence[Any]] | None:
        """With the libraries' names."""
        return self._code

    def plan(self, wanted: tuple[bool, ...]) -> Derivatives:
        return self._plans[wanted]


@dataclass(eq=False)
class _Derivatives(Derivatives):
    forward: Differentiable
    num_outputs: int
    differentiable: Sequence[bool]
    wanted: Sequence[int]
    kept: Sequence[int]
    backwards: dict[Any, tuple[Differentiable, list[int]]]

    def backward(self, present: tuple[bool, ...], unused: tuple[int, ...] = ()) -> tuple[Differentiable, list[int]]:
        return self.backwards[present, unused]


def _check(where: str, condition: Tensor, expected: bool) -> None:
    if bool(condition) != expected:
        raise ValueError(f"{where}: the model's own check fails for these arguments")


def _integer_op(fields: dict[str, Any]) -> Any:
    from gnnopt.quant.integer_op import IntegerOp

    return IntegerOp(**fields)


def _stages(machine: Machine, *tables: Any) -> Any:
    from gnnopt.quant.integer_op import Stages

    return Stages(machine.integers(), *tables)


def kinds_for(machine: Machine) -> Kinds:
    return sequence.RECORDS | {
        "check": partial(partial, _check),
        "derivatives": _Derivatives,
        "device": lambda: machine.device,
        "integer op": _integer_op,
        "kernels": partial(_Kernels, machine),
        "stages": partial(_stages, machine),
    }
