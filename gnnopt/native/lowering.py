"""Turns a program's operators into steps, one after another. What they would change outside is noted, not done."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from gnnopt.ir import ops, statistics
from gnnopt.ir.program import Node
from gnnopt.kernels.glue import Differentiable
from gnnopt.native import graphs, maps
from gnnopt.native import tensors as T
from gnnopt.native.maps import cast, computed
from gnnopt.native.rules import lowered, reductions
from gnnopt.native.rules.table import RULES, in_order
from gnnopt.native.steps import NoForm, Step, Symbol, Var, given, without_derivative

aten = torch.ops.aten


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target in (ops.reshape_rows, ops.expand_rows)


def is_stateful(node: Node) -> bool:
    target = node.args[0] if node.target is ops.on_copy else node.target
    return node.target in _STATEFUL or torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


@dataclass
class Lowering:
    replacements: Mapping[Any, Any]
    outside: Callable[[Node], Any]
    """The value of a node that was not lowered here."""
    may_draw: Callable[[Node], bool] = lambda node: False
    """Whether dropout.c gives the very numbers that this operator would draw."""
    rules: Mapping[Any, Any] = field(default_factory=lambda: RULES)
    values: dict[Node, Any] = field(default_factory=dict)
    checks: list[Var] = field(default_factory=list)
    updates: dict[Node, Var] = field(default_factory=dict)
    """What each of some inputs must hold afterwards."""
    generator: tuple[Var, Var] | None = None
    """Its state before and after."""

    def value(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self.outside(node)
        return self.updates.get(node) or self.values[node]

    def add(self, node: Node) -> None:
        """Raises `NoForm`, and then nothing has changed."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.value)
        if isinstance(function := self.replacements.get(node.target, node.target), Differentiable):
            self.values[node] = graphs.region(function, *args)
        elif method := _STATEFUL.get(node.target):
            self.values[node] = method(self, node, *(in_order(node.target, args, kwargs) if kwargs else args))
        else:
            self.values[node] = lowered(self.rules, node.target, args, kwargs)

    def _check(self, node: Node, condition: Any, expected: bool = True) -> None:
        holds = computed(("eq", cast(condition, torch.bool), int(expected)))
        self.checks.append(maps.provided(holds, holds, "CHECK_FAILED", "the model's own check fails"))

    def _update(self, changes: dict[Node, Var]) -> None:
        if any(x.op != "placeholder" or any(map(is_view, x.users)) for x in changes):
            raise NoForm("a write that a view would see")
        self.updates |= changes

    def _copy(self, node: Node, target: Var, source: Var, *_: Any) -> None:
        without_derivative(target, source)
        if node.users:
            raise NoForm("a result that is an input")
        self._update({node.args[0]: T.expand(cast(source, target.dtype), target)})

    def _track(self, nodes: Any, running: Any, latest: Any, momentum: Any) -> None:
        def blended(old: Var, new: Var) -> Var:
            return T.reshape(computed(("add", old, ("mul", ("sub", new, old), momentum)), within=old.dtype), old)

        self._update(dict(zip(nodes, map(blended, running, latest), strict=True)))

    def _track_statistics(self, node: Node, mean: Var, variance: Var, latest: Var, momentum: Any) -> None:
        self._track(node.args[:2], (mean, variance), [T.select(latest, 0, i) for i in range(2)], momentum)

    def _batch_norm(self, node: Node, x: Var, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
        training, momentum, eps = rest
        if not training or {y and y.dtype for y in (mean, variance)} not in ({None}, {x.dtype}):
            raise NoForm("it has these arguments")
        y, *latest = reductions.batch_norm(x, weight, bias, eps)
        if mean:
            self._track(node.args[3:5], (mean, variance), latest, momentum)
        return [y, None, None]

    def _draw(self, node: Node, name: str, operands: list[Var], *attributes: Any) -> Step:
        if not self.may_draw(node):
            raise NoForm("it draws random numbers")
        before, state = self.generator or (start := given(torch.int64, 1), start)
        routine = Symbol("dropout32", "draw" if name == "draw" else "draw_seed")
        step = Step(name, [state, *operands], [routine, *attributes], 2)
        self.generator = before, Var(step, 0, torch.int64, 1)
        return step

    def _seed(self, node: Node, device: torch.device) -> Var:
        return Var(self._draw(node, "seed", []), 1, torch.int64, 0)

    def _dropout(self, node: Node, x: Var, p: Any, train: bool) -> Var:
        if not (train is True and type(p) is float and 0 < p < 1 and x.dtype.is_floating_point):
            raise NoForm("it has these arguments")
        kept = Var(self._draw(node, "draw", [maps.shape_of(x)], math.ceil((1 - p) * 2**53)), 1, torch.bool, x.rank)
        factor = torch.ones((), dtype=x.dtype, device="cpu").div_(1 - p).item()

        def scaled(y: Var) -> Var:
            return computed(("mul", y, ("mul", kept, factor)), within=x.dtype)

        return scaled(x).derived([x], lambda g: [scaled(g)])


_STATEFUL: dict[Any, Callable[..., Any]] = {
    ops.check: Lowering._check,
    ops.expect: Lowering._check,
    ops.draw_seed: Lowering._seed,
    statistics.track: Lowering._track_statistics,
    aten.copy_.default: Lowering._copy,
    aten.dropout.default: Lowering._dropout,
    aten.native_batch_norm.default: Lowering._batch_norm,
}
