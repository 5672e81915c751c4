"""Writes the documents that `decoding.py` reads, and collects the tensors and sources that they name."""

import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from gnnopt.capture.interpreter.script import CALL
from gnnopt.deploy import archive, names
from gnnopt.deploy.binding import Read
from gnnopt.deploy.decoding import RECORDS, Place
from gnnopt.graph.structure import SIDES, Structure
from gnnopt.ir import ops
from gnnopt.ir.coefficients import Coefficients
from gnnopt.ir.info import info
from gnnopt.ir.recipe import Derived, Recipe
from gnnopt.ir.recursion import closure
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.quant.integer_op import IntegerOp
from gnnopt.runtime.executable import Runnable
from gnnopt.runtime.fused import Fused, Plan
from gnnopt.runtime.rewritten import Rewritten

_RECORD_NAMES = {kind: name for name, kind in RECORDS.items()}


class Unstorable(Exception):
    """Its text says what it is."""


class Form:
    """Is decoded by calling `kind`."""

    def __init__(self, kind: str, *args: Any) -> None:
        self.kind, self.args = kind, args


class Encoder:
    def __init__(self) -> None:
        self.entries: dict[str, bytes] = {}
        self._tensors: dict[int, tuple[Tensor, str]] = {}

    def document(self, name: str, content: Any, code: Callable[[Fused], tuple[Any, Any]] | None = None) -> None:
        """`code` gives a region's sequence and its kernels."""
        self._shared: dict[int, tuple[Any, int]] = {}
        self._code = code
        self.entries[name] = json.dumps(self._encoded(content), separators=(",", ":")).encode()

    def _encoded(self, x: Any) -> Any:
        if x is None or type(x) in (bool, int, float, str):
            return x
        if isinstance(x, list):
            return [self._encoded(item) for item in x]
        if id(x) in self._shared:
            return {"again": [self._shared[id(x)][1]]}
        form = x if isinstance(x, Form) else self._form(x)
        encoded = {form.kind: [self._encoded(item) for item in form.args]}
        if form.kind not in ("recipe", "leaf", "literal", "stages", "structure", "formula", "integer op"):
            return encoded
        self._shared[id(x)] = x, len(self._shared)
        return {"let": [encoded]}

    def _form(self, x: Any) -> Form:
        if type(x) in _RECORD_NAMES:
            return Form(_RECORD_NAMES[type(x)], *(x if isinstance(x, tuple) else vars(x).values()))
        match x:
            case tuple():
                return Form("tuple", *x)
            case dict():
                return Form("dict", *map(list, x.items()))
            case slice():
                return Form("slice", x.start, x.stop, x.step)
            case np.ndarray() | np.generic() if x.dtype.kind in "biuf":
                return Form("array", x.dtype.name, x.tolist())
            case complex():
                return Form("complex", x.real, x.imag)
            case torch.device():
                return Form("device")
            case Tensor() if x.layout is torch.strided:
                return self._tensor(x)
            case Structure():
                return Form("structure", *(x.ids(side, torch.device("cpu")) for side in SIDES), *x.counts.values())
            case Read():
                return Form("read", x.template, list(x.operands))
            case Recipe(target=None):
                return Form("leaf", x.slots[0], x.has_ids)
            case Recipe():
                return Form("recipe", x.target, x.args, x.kwargs)
            case Derived():
                # In order, so that nothing nests as deep as the recipe is long.
                steps = sorted(closure([x.wanted], "operands"), key=lambda step: step.serial)
                return Form("derived", steps, x.wanted, x.sources)
            case Runnable():
                return self._program(x)
            case Fused() if self._code:
                return Form("kernels", list(x.output_types), *self._code(x), x.plans)
            case Plan():
                return Form("derivatives", x.forward, x.num_outputs, x.differentiable, x.wanted, x.kept, x.backwards)
            case IntegerOp():
                return Form("integer op", {field.name: getattr(x, field.name) for field in dataclasses.fields(x)})
            case Rewritten():
                return Form("stages", *vars(type(x))["_tables"].fget(x))
        if x is CALL:
            return Form("call")
        if isinstance(x, Coefficients) or getattr(x, "__name__", "") == "literal":
            return Form("literal", x())
        if template := getattr(x, "template", None):
            return Form("formula", template, x.__code__.co_argcount)
        if name := names.name_of(x):
            return Form("named", name)
        raise Unstorable(getattr(x, "__qualname__", None) or f"a {type(x).__name__}")

    def _tensor(self, x: Tensor) -> Form:
        if not x.is_cpu:
            raise ValueError(f"the model has a tensor on {x.device}. Export from the CPU; the file runs anywhere")
        if id(x) not in self._tensors:
            self._tensors[id(x)] = x, (entry := f"{archive.WEIGHTS}{len(self._tensors)}")
            flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu").copy_(x.detach().reshape(-1))
            self.entries[entry] = flat.view(torch.uint8).numpy().tobytes()
        return Form("tensor", self._tensors[id(x)][1], x.dtype, list(x.shape))

    def _program(self, runnable: Runnable) -> Form:
        graph = runnable.program.graph
        inputs, nodes = graph.find_nodes(op="placeholder"), [x for x in graph.nodes if x.op == "call_function"]
        places: dict[fx.Node, Any] = {node: Place(i) for i, node in enumerate([*inputs, *nodes])}
        steps = []
        for node in nodes:
            target = runnable.fused.get(node.target, node.target)
            if isinstance(target, SubgraphLoop):
                fields = target.operands, target.results, target.side, target.whole_rows, target.width
                target = Form("piecewise", runnable.bodies[target], *fields)
            elif target is ops.check:
                target = Form("check", os.path.basename(info(node).where))
            args, kwargs = fx.map_arg((node.args, node.kwargs), places.__getitem__)
            steps.append([target, list(args), kwargs])
        return Form("program", len(inputs), steps, fx.map_arg(graph.output_node().args[0], places.__getitem__))
