"""Reads a document: JSON in which `{kind: [arguments]}` stands for an object. `encoding.py` writes them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from gnnopt.capture.interpreter.script import CALL, Slot, evaluator
from gnnopt.deploy import binding, names, patterns
from gnnopt.deploy.machines import Machine
from gnnopt.graph.structure import Structure
from gnnopt.ir import gradients
from gnnopt.ir.recipe import Derived, Source, leaf, recipe
from gnnopt.ir.runner import Runner
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.kernels import sequence
from gnnopt.runtime.glue import Derivatives, Differentiable


@dataclass(frozen=True)
class Place:
    """Of an earlier value of a program."""

    number: int


class Input(NamedTuple):
    source: Source | None
    needs_gradient: bool
    is_copied: bool
    """Whether the program writes to it, and it is the caller's."""
    is_volatile: bool


class _Kernels(Differentiable):
    def __init__(self, machine: Machine, types: Any, order: Any, kernels: Any, plans: dict[Any, Derivatives]) -> None:
        self._machine, self.output_types, self._code, self._plans = machine, types, (order, kernels), plans

    @cached_property
    def _launcher(self) -> sequence.Launcher:
        return self._machine.launcher(*self._code)

    def run(self, graph: Structure, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._launcher.run(graph, tensors)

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


def _subgraph_loop(body: Runner, *fields: Any) -> Callable[..., Any]:
    no_program: Any = None
    return partial(SubgraphLoop(no_program, *fields).run, body)


def _integer_op(fields: dict[str, Any]) -> Any:
    from gnnopt.quant.integer_op import IntegerOp

    return IntegerOp(**fields)


RECORDS: dict[str, Any] = {
    "buffer": sequence.Buffer,
    "input": Input,
    "launch": sequence.Launch,
    "line": binding.Line,
    "output": patterns.Output,
    "place": Place,
    "record": patterns.Record,
    "result": sequence.Result,
    "sequence": sequence.Sequence,
    "slot": Slot,
    "updated": patterns.Updated,
}
"""Classes that are stored as their fields, in order."""
_KINDS: dict[str, Callable[..., Any]] = RECORDS | {
    "array": lambda dtype, items: np.array(items, dtype)[()],
    "call": lambda: CALL,
    "check": partial(partial, _check),
    "complex": complex,
    "derivatives": _Derivatives,
    "derived": lambda steps, wanted, sources: Derived(None, wanted, sources),
    "dict": lambda *pairs: dict(pairs),
    "formula": evaluator,
    "integer op": _integer_op,
    "leaf": leaf,
    "literal": lambda tensor: partial(Tensor.clone, tensor),
    "named": names.named,
    "piecewise": _subgraph_loop,
    "read": binding.Read,
    "recipe": lambda target, args, kwargs: recipe(target, *args, **kwargs),
    "slice": slice,
    "structure": Structure,
    "tuple": lambda *items: items,
}


class Decoder:
    def __init__(self, entries: Mapping[str, bytes], machine: Machine) -> None:
        self._entries, self._machine = entries, machine
        self._weights: dict[str, Tensor] = {}
        """Gains each tensor when a document first names it."""
        self._kinds: dict[str, Any] = _KINDS | {
            "device": lambda: machine.device,
            "kernels": partial(_Kernels, machine),
            "program": self._program,
            "stages": self._stages,
            "tensor": self._tensor,
        }

    def document(self, name: str) -> Any:
        shared: list[Any] = []

        def let(x: Any) -> Any:
            shared.append(x)
            return x

        kinds: dict[str, Callable[..., Any]] = self._kinds | {"let": let, "again": shared.__getitem__}
        return json.loads(self._entries[name], object_pairs_hook=lambda pairs: kinds[pairs[0][0]](*pairs[0][1]))

    def _tensor(self, entry: str, dtype: torch.dtype, shape: list[int]) -> Tensor:
        if entry not in self._weights:
            x = torch.empty(shape, dtype=dtype, device="cpu")
            x.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(self._entries[entry], np.uint8)
            self._weights[entry] = x.to(self._machine.device)
        return self._weights[entry]

    def _program(self, inputs: int, steps: list[Any], outputs: Any) -> Runner:
        graph = fx.Graph()
        nodes = [graph.placeholder(f"input{i}") for i in range(inputs)]

        def linked(x: Any) -> Any:
            return fx.node.map_aggregate(x, lambda y: nodes[y.number] if type(y) is Place else y)

        for target, args, kwargs in steps:
            nodes.append(graph.create_node("call_function", target, tuple(linked(args)), linked(kwargs), "step"))
        graph.output(linked(outputs))
        return Runner(graph, self._machine.operators | {gradients.gradient: names.last_gradient})

    def _stages(self, *tables: Any) -> Any:
        from gnnopt.quant.integer_op import Stages

        return Stages(self._machine.integers(), *tables)
