"""Reads the documents that `encoding.py` writes. Each kind is a function that makes the object."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from gnnopt.graph.structure import Structure
from gnnopt.ir.coefficients import Coefficients, Literal
from gnnopt.ir.recipe import Derived, leaf, recipe
from gnnopt.ir.runner import Runner
from gnnopt.ir.splines import Spline
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.plan import operators
from gnnopt.plan.checks import Checks, Step, Test
from gnnopt.plan.plan import Writes
from gnnopt.plan.programs import Input, Routine
from gnnopt.plan.syntax import template_of
from gnnopt.plan.terms import CALL, Formula, Made, Slot, Term

TENSORS = "tensors/"
Kinds = dict[str, Callable[..., Any]]


@dataclass(frozen=True)
class Place:
    """Of an earlier value of a program."""

    number: int


RECORDS: dict[str, Any] = {
    "checks": Checks,
    "input": Input,
    "made": Made,
    "place": Place,
    "slot": Slot,
    "spline": Spline,
    "step": Step,
    "writes": Writes,
}
"""Classes that are stored as their fields, in order."""
_NO_PROGRAM: Any = None
_KINDS: Kinds = RECORDS | {
    "0-d array": lambda dtype, item: np.array(item, dtype),
    "array": lambda dtype, items: np.array(items, dtype)[()],
    "call": lambda: CALL,
    "coefficients": Coefficients,
    "complex": complex,
    "derived": lambda steps, wanted, sources: Derived(None, wanted, sources),
    "dict": lambda *pairs: dict(pairs),
    "expression": template_of,
    "formula": Formula,
    "frozenset": lambda *items: frozenset(items),
    "leaf": leaf,
    "literal": Literal,
    "named": operators.named,
    "range": range,
    "recipe": lambda target, args, kwargs: recipe(target, *args, **kwargs),
    "routine": Routine,
    "set": lambda *items: set(items),
    "size": lambda *items: torch.Size(items),
    "slice": slice,
    "structure": Structure,
    "subgraph loop": lambda body, *fields: partial(SubgraphLoop(_NO_PROGRAM, *fields).run, body),
    "term": Term,
    "test": Test,
    "tuple": lambda *items: items,
}


class Decoder:
    def __init__(self, entries: Mapping[str, bytes], kinds: Kinds, replacements: Mapping[Any, Any]) -> None:
        """`replacements` run in place of some of a program's operators."""
        self.entries, self._replacements = entries, replacements
        self._tensors: dict[str, Tensor] = {}
        """Gains each when a document first names it."""
        self.kinds: Kinds = {**_KINDS, **kinds}

    def document(self, name: str) -> Any:
        """Objects are made in the order in which they were written, each after its arguments."""
        shared: list[Any] = []

        def let(x: Any) -> Any:
            shared.append(x)
            return x

        # Kept on `self`, its methods would make a cycle, and the call's values would wait for a collection.
        kinds: Kinds = {
            "program": self.program,
            "tensor": self.tensor,
            **self.kinds,
            "let": let,
            "again": shared.__getitem__,
        }
        return json.loads(self.entries[name], object_pairs_hook=lambda pairs: kinds[pairs[0][0]](*pairs[0][1]))

    @torch.inference_mode(False)
    def tensor(self, entry: str, dtype: torch.dtype, shape: list[int], device: torch.device) -> Tensor:
        if entry not in self._tensors:
            x = torch.empty(shape, dtype=dtype, device="cpu")
            x.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(self.entries[entry], np.uint8)
            self._tensors[entry] = x.to(device)
        return self._tensors[entry]

    def program(self, inputs: int, steps: list[Any], outputs: Any) -> Runner:
        graph = fx.Graph()
        nodes = [graph.placeholder(f"input{i}") for i in range(inputs)]

        def linked(x: Any) -> Any:
            return fx.node.map_aggregate(x, lambda y: nodes[y.number] if type(y) is Place else y)

        for target, args, kwargs in steps:
            name = f"step{len(nodes)}"
            nodes.append(graph.create_node("call_function", target, tuple(linked(args)), linked(kwargs), name))
        graph.output(linked(outputs))
        return Runner(graph, self._replacements)
