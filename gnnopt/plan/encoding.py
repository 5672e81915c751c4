"""Writes a plan's parts as documents: JSON in which `{kind: [arguments]}` stands for an object."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from gnnopt.graph.structure import SIDES, Structure
from gnnopt.ir.coefficients import Coefficients, Literal
from gnnopt.ir.recipe import Derived, Recipe
from gnnopt.ir.recursion import closure
from gnnopt.ir.runner import Runner
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.plan import operators
from gnnopt.plan.checks import Test
from gnnopt.plan.decoding import RECORDS, TENSORS, Place
from gnnopt.plan.programs import Routine
from gnnopt.plan.syntax import tree_of
from gnnopt.plan.terms import CALL, Formula, Term

_PLAIN = frozenset({type(None), bool, int, float, str})


class Unstorable(Exception):
    """Its text says what it is."""


class Form:
    """Is decoded by calling `kind`. A shared one is written once, however often its object is met."""

    def __init__(self, kind: str, *args: Any, is_shared: bool = False) -> None:
        self.kind, self.args, self.is_shared = kind, args, is_shared


class Later:
    """Is worked out when its turn to be written comes."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function


class Encoder:
    """A subclass adds what only a file or only the cache can hold."""

    records: ClassVar[dict[type, str]] = {kind: name for name, kind in RECORDS.items()}

    def __init__(self) -> None:
        self.entries: dict[str, bytes] = {}
        self._tensors: dict[int, tuple[Tensor, str]] = {}

    def document(self, name: str, content: Any) -> bytes:
        self._shared: dict[int, tuple[Any, int]] = {}
        self._templates: dict[str, Form] = {}
        self.entries[name] = json.dumps(self._encoded(content), separators=(",", ":")).encode()
        return self.entries[name]

    def _encoded(self, x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if type(x) is Later:
            return self._encoded(x.function())
        if id(x) in self._shared:
            return {"again": [self._shared[id(x)][1]]}
        if type(form := x if type(x) is Form else self.form(x)) is list:
            return [self._encoded(item) for item in form]
        encoded = {form.kind: [self._encoded(item) for item in form.args]}
        if not form.is_shared:
            return encoded
        self._shared[id(x)] = x, len(self._shared)
        return {"let": [encoded]}

    def _template(self, template: str) -> Form:
        if template not in self._templates:
            self._templates[template] = Form("expression", tree_of(template), is_shared=True)
        return self._templates[template]

    def form(self, x: Any) -> Any:
        """A `Form`, or a list."""
        if (kind := type(x)) in (list, immutable_list):
            return list(x)
        if kind in self.records:
            return Form(self.records[kind], *fields_of(x))
        if kind in (tuple, set, frozenset, torch.Size):
            return Form(kind.__name__.lower(), *x)
        if kind in (dict, immutable_dict):
            return Form("dict", *map(list, x.items()))
        match x:
            case Term():
                return Form("term", self._template(x.template), list(x.operands))
            case Formula():
                return Form("formula", self._template(x.template), x.count, is_shared=True)
            case Test():
                return Form("test", int(x))
            case slice() | range():
                return Form(kind.__name__, x.start, x.stop, x.step)
            case np.ndarray() | np.generic() if x.dtype.kind in "biuf":
                return Form("array" if kind is not np.ndarray or x.ndim else "0-d array", x.dtype.name, x.tolist())
            case complex():
                return Form("complex", x.real, x.imag)
            case Tensor() if x.layout is torch.strided:
                return self._tensor(x)
            case Structure():
                ends = (x.ids(side, torch.device("cpu")) for side in SIDES)
                return Form("structure", *ends, *x.counts.values(), is_shared=True)
            case Recipe(target=None):
                return Form("leaf", x.slots[0], x.has_ids, is_shared=True)
            case Recipe():
                return Form("recipe", x.target, x.args, x.kwargs, is_shared=True)
            case Derived():
                # In order, so that nothing nests as deep as the recipe is long.
                steps = sorted(closure([x.wanted], self._unwritten), key=lambda step: step.serial)
                return Form("derived", steps, x.wanted, x.sources)
            case Routine():
                return Form("routine", list(x.sources), x.run, x.may_stop, list(x.generators), list(x.carried))
            case Runner():
                return self._program(x)
        if x is CALL:
            return Form("call")
        if kind is Coefficients or kind is Literal:
            return Form("literal", x(), is_shared=True)
        if name := operators.name_of(x):
            return Form("named", name, is_shared=True)
        return self.other(x)

    def other(self, x: Any) -> Form:
        raise Unstorable(getattr(x, "__qualname__", None) or f"a {type(x).__name__}")

    def target(self, node: fx.Node, replacement: Any) -> Any:
        """What a step calls. `replacement` is what its runner calls instead, if anything."""
        if isinstance(loop := node.target, SubgraphLoop):
            return Form("subgraph loop", replacement.args[0], *fields_of(loop)[1:])
        return node.target

    def _unwritten(self, recipe: Recipe) -> list[Recipe]:
        return [x for x in recipe.operands if id(x) not in self._shared]

    def _tensor(self, x: Tensor) -> Form:
        if id(x) not in self._tensors:
            self._tensors[id(x)] = x, (entry := f"{TENSORS}{len(self._tensors)}")
            flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu").copy_(x.detach().reshape(-1))
            self.entries[entry] = flat.view(torch.uint8).numpy().tobytes()
        return Form("tensor", self._tensors[id(x)][1], x.dtype, list(x.shape), x.device)

    def _program(self, runner: Runner) -> Form:
        graph = runner.graph
        inputs, nodes = graph.find_nodes(op="placeholder"), [x for x in graph.nodes if x.op == "call_function"]
        places: dict[fx.Node, Any] = {node: Place(i) for i, node in enumerate([*inputs, *nodes])}

        def linked(x: Any) -> Any:
            return fx.map_arg(x, places.__getitem__)

        steps = [
            [self.target(x, runner.replacements.get(x.target)), linked(list(x.args)), linked(x.kwargs)] for x in nodes
        ]
        return Form("program", len(inputs), steps, linked(graph.output_node().args[0]))


def fields_of(x: Any) -> list[Any]:
    return list(x) if isinstance(x, tuple) else [getattr(x, field.name) for field in dataclasses.fields(x)]
