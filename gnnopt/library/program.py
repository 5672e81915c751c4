"""An exported file's programs, each lowered whole: no operator can be left to torch."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from gnnopt.compat.tensors import pytree
from gnnopt.deploy import archive
from gnnopt.deploy.default_dtype import with_default_dtype
from gnnopt.deploy.loading import Loaded
from gnnopt.deploy.machines import Machine
from gnnopt.errors import FallbackWarning
from gnnopt.graph.structure import Structure
from gnnopt.ir import gradients, ops
from gnnopt.ir.coefficients import Coefficients, Literal
from gnnopt.ir.program import Node, op_name
from gnnopt.ir.recipe import Derived, Recipe
from gnnopt.ir.recursion import closure, roomy
from gnnopt.ir.runner import Runner
from gnnopt.ir.subgraph_loop import SubgraphLoop
from gnnopt.kernels.glue import Differentiable
from gnnopt.library import rules
from gnnopt.library.arguments import Arguments, Array
from gnnopt.library.widths import known_shapes
from gnnopt.native import maps, steps
from gnnopt.native import tensors as T
from gnnopt.native.graphs import Graph
from gnnopt.native.lowering import Lowering, is_stateful
from gnnopt.native.rules.numbers import applied
from gnnopt.native.rules.table import RULES
from gnnopt.native.steps import NoForm, Var
from gnnopt.plan.terms import Call, Made


class NoCForm(ValueError):
    """The file holds something that a library cannot."""


@dataclass
class Variant:
    outputs: list[Var]
    checks: list[Var]


@dataclass
class Constants:
    """The tensors that a library holds. Equal ones are one."""

    tensors: dict[Var, Tensor] = field(default_factory=dict)
    _by_contents: dict[Any, Var] = field(default_factory=dict)

    def held(self, x: Any) -> Any:
        if isinstance(x, Structure):
            return Graph.of(
                *(self.held(x.index(side, torch.device("cpu"))) for side in ("src", "dst")), *x.counts.values()
            )
        if not isinstance(x, Tensor):
            return x
        var, plain = steps.given(x.dtype, x.dim()), x.detach().contiguous()
        var = self._by_contents.setdefault((x.dtype, x.shape, plain.numpy().tobytes()), var)
        self.tensors[var] = plain
        return var


class Whole(Lowering):
    """Work on constants alone is done here and now, by torch."""

    program: "Program"

    def run(self, runner: Runner, inputs: Sequence[Any]) -> Any:
        self.values.update(zip(runner.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in runner.graph.nodes:
            if node.op == "call_function":
                self.add(node)
        return fx.map_arg(runner.graph.output_node().args[0], self.value)

    def value(self, node: Node) -> Any:
        return pytree.tree_map(self.program.constants.held, super().value(node))

    def add(self, node: Node) -> None:
        target, raw = node.target, [self.values[x] for x in node.all_input_nodes]
        is_ours = isinstance(target, Differentiable | functools.partial) or target in (
            gradients.track,
            gradients.gradient,
        )
        is_known = all(isinstance(x, Tensor | Structure | int | float | None) for x in pytree.tree_leaves(raw))
        if isinstance(target, Coefficients | Literal) or (is_known and not is_ours and not is_stateful(node)):
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node] = target(*args, **kwargs)
            return
        try:
            if (result := self.special(node)) is NotImplemented:
                return super().add(node)
            self.values[node] = result
        except NoForm as error:
            name = op_name(node) if target is not ops.on_copy else node.args[0].__name__
            raise NoCForm(f"the operator {name} has no C form{f' ({error})' if error.args else ''}") from None

    def special(self, node: Node) -> Any:
        target, args = node.target, functools.partial(fx.map_arg, node.args, self.value)
        if target is ops.held or getattr(target, "__name__", "") == "<lambda>":
            return args()[0]  # Format 1 has its own `held`.
        if target is gradients.track:
            return args()[0].tracked()
        if target is gradients.gradient:
            return self.gradient(*args()[:3])
        if not isinstance(target, functools.partial):
            return NotImplemented
        if isinstance(getattr(target.func, "__self__", None), SubgraphLoop):
            return self.run(target.args[0], args())
        condition, expected = args()
        holds = maps.computed(("eq", maps.cast(condition, torch.bool), int(expected)))
        self.checks.append(
            maps.provided(holds, holds, "CHECK_FAILED", f"{target.args[0]}: the model's own check fails")
        )
        return None

    def gradient(self, outputs: Sequence[Var], inputs: Sequence[Var], seeds: Sequence[Var | None]) -> list[Var]:
        pairs = [(y, T.expand(maps.cast(seed or 1, y.dtype), y)) for y, seed in zip(outputs, seeds, strict=True)]
        found = steps.gradients(pairs, inputs, T.accumulated)
        return [g or T.full(x, 0, x.dtype) for x, g in zip(inputs, found, strict=True)]


def opened(path: str | os.PathLike[str]) -> Loaded:
    """For its programs on the CPU, which are read and never run."""
    (machine := Machine(torch.device("cpu"))).back_end = "cpu"
    return Loaded(*archive.read(path), machine)


class Program:
    """Its variants are tried in order, until one does not fail as "UNSUITED"."""

    supply: Any = None
    """If set, it gives each argument's value, in place of a new input."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self.entries, self._derived = loaded, loaded._entries, dict[Any, Any]()
        self.constants, names = Constants(), loaded.arguments
        with with_default_dtype(loaded._default_dtype), torch.no_grad():
            try:
                self.arguments = Arguments(loaded._plan.checks.steps, names, self._derive, self.supply)
                self.variants = self._variants()
            except NoForm as error:
                raise NoCForm(f"there is no C form for {error}") from None
        self.inputs = sorted(self.arguments.inputs, key=lambda x: (names.index(x.words[0]), "dst" in x.words, x.name))

    def lowering(self, kind: type[Whole] = Whole) -> Whole:
        made = kind({}, lambda node: None, rules=RULES | rules.RULES)
        made.program = self
        return made

    def _derive(self, arguments: Arguments, source: Derived) -> Any:
        """Recipes are numbered in order, and are shared between sources."""
        graph, whole = fx.Graph(), self.lowering()
        nodes: dict[Recipe, Node] = {}
        for x in sorted(closure([source.wanted], "operands") | {source.wanted}, key=lambda x: x.serial):
            args = fx.node.map_aggregate((x.args, x.kwargs), lambda y: nodes[y] if isinstance(y, Recipe) else y)
            nodes[x] = node = graph.call_function(x.target, *args, name="step") if x.target else graph.placeholder("x")
            leaves = [arguments.value(source.sources[slot]) for slot in x.slots]
            if x.target is None:
                whole.values[node] = leaves[0]
            elif (key := (x, *(y if isinstance(y, int | float) else id(y) for y in leaves))) in self._derived:
                whole.values[node] = self._derived[key][0]
            else:
                whole.add(node)
                self._derived[key] = whole.values[node], leaves
        return whole.values[nodes[source.wanted]]

    @roomy
    def _variants(self) -> list[Variant]:
        programs, call, made = self._loaded._programs, Call([]), list[tuple[str, Variant]]()
        errors, seen = {}, set()
        needs = {"usual": self._edges_needed(programs.need_edges), "in_order": self._edges_needed([])}
        for name in ("usual", "in_order", "captured"):
            # A table grows as it is used, which takes torch.
            routine = programs.variant(
                "untabled" if name == "usual" and "cpu/untabled.json" in self.entries else name, call
            )
            if (entry := name if f"cpu/{name}.json" in self.entries else "captured") in seen:
                continue
            seen.add(entry)
            try:
                inputs = [x.source and self._input(x.source) for x in routine.sources]
                made.append((entry, Variant((whole := self.lowering()).run(routine.run, inputs), whole.checks)))
            except NoCForm as error:
                errors[entry] = error
        if not made:
            raise next(iter(errors.values()))
        if "usual" in errors:
            warnings.warn(f"{errors['usual']}. The library runs a slower program.", FallbackWarning, stacklevel=2)
        self._name_outputs([variant for _, variant in made])
        for name, variant in made[:-1]:
            variant.checks += needs[name]
        return [variant for _, variant in made]

    def _input(self, source: Any) -> Any:
        """The operands of `binding.input` are the value, and whether it needs a gradient."""
        x = self.arguments.value(source.operands[1])
        return self.constants.held(x).tracked() if source.operands[2] else x

    def _edges_needed(self, positions: Sequence[int]) -> list[Var]:
        """As in `Programs.choose`."""
        counts = [self.arguments.value(count) for count in self._loaded._programs.edge_counts]
        totals = [*(counts[i] for i in positions), applied("add", [0, int(not counts), *counts])]
        return [maps.provided(holds := maps.computed(("gt", x, 0)), holds, "UNSUITED", "no edges") for x in totals]

    def _name_outputs(self, variants: list[Variant]) -> None:
        leaves = [*_leaves(self.arguments.value(self._loaded._plan.writes.last), ())]
        for variant in variants:
            found = (variant.outputs[x.number] if type(x) is Made else self.arguments.resolved(x) for _, x in leaves)
            variant.outputs = [steps.constant(self.constants.held(x)) for x in found]
        given = {x.value: x.shape for x in self.arguments.inputs} | {
            x: list(y.shape) for x, y in self.constants.tensors.items()
        }
        shapes = known_shapes(given, variants[0].outputs)
        self.outputs = [
            Array(words if words and isinstance(words[0], str) else ("output", *words), y, shape)
            for (words, _), y, shape in zip(leaves, variants[0].outputs, shapes, strict=True)
        ]


def _leaves(x: Any, words: tuple[Any, ...]) -> Any:
    if isinstance(x, Mapping | tuple | list):
        for key, item in x.items() if isinstance(x, Mapping) else enumerate(x):
            yield from _leaves(item, (*words, key))
    elif x is not None and not isinstance(x, str | torch.dtype):
        yield words, x
