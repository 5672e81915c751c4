"""Divides a program between the machine and torch, as its first call reaches each part.

    h = linear(x, W); y = region(g, h); z = relu(y)        one `Segment`
    t = topk(z, k)                                         the machine has no form for it
    out = log_softmax(linear(t, V))                        another, if it is long enough to repay a call

Nothing is reordered, and no shape is needed, so a stored program is divided like a fresh one.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gnnopt.compat.state import is_observed
from gnnopt.compat.tensors import is_plain
from gnnopt.graph.keyed import Keyed
from gnnopt.graph.structure import Structure
from gnnopt.ir import gradients, ids
from gnnopt.ir.program import Node, calls, op_name
from gnnopt.ir.recursion import closure
from gnnopt.ir.runner import Runner
from gnnopt.kernels.cpu.toolchain import Toolchain, ToolchainError
from gnnopt.kernels.glue import Differentiable
from gnnopt.log import logger
from gnnopt.native import steps
from gnnopt.native.graphs import End, Graph
from gnnopt.native.lowering import Lowering, is_view
from gnnopt.native.segment import Lowered, Segment
from gnnopt.native.steps import NoForm, Origin, Var

aten = torch.ops.aten

MOST_NODES, MOST_ROWS = 2**15, 2**20
"""Beyond these the time between kernels does not show, and ordered visits and huge pages do."""
LEAST_OPERATORS = 6
"""Fewer of torch's cost less than a call of the machine."""
TOLERATED: Any = Exception
"""Any failure of a rule only leaves its operator to torch."""
_COPY = aten.copy_.default
_SLOW = (aten.repeat_interleave.Tensor, aten.nonzero.default, aten.index.Tensor, ids.members, ids.covers)
"""Each of these costs torch as much as five others."""


class _Piece(NamedTuple):
    operands: list[Node]
    run: Callable[[Sequence[Any]], Sequence[Any]]
    results: list[Node]
    dead: list[Node]
    end: int


class Native:
    """Runs what `runner` does."""

    def __init__(self, runner: Runner, toolchain: Toolchain, draws_as_torch: Callable[[], bool]) -> None:
        self._runner, self._toolchain, self._draws_as_torch = runner, toolchain, draws_as_torch
        self._inputs, self._output = runner.graph.find_nodes(op="placeholder"), runner.graph.output_node()
        self._pieces: dict[int, _Piece] = {}
        self.segments: list[Segment] = []
        self.left: list[str] = []
        """Each operator that torch runs, and why."""

    @functools.cached_property
    def _nodes(self) -> list[Node]:
        """Each item of a result comes right after it."""
        wholes = (x for x in self._runner.graph.nodes if x.op == "call_function" and not _is_item(x))
        return [y for x in wholes for y in (x, *filter(_is_item, x.users))]

    @functools.cached_property
    def _takes_gradients(self) -> bool:
        return any(calls(x, gradients.gradient) for x in self._nodes)

    def suits(self, inputs: Sequence[Any]) -> bool:
        if self._takes_gradients or is_observed():
            return False
        for x in inputs:
            if isinstance(x, Structure):
                if x.num_edges > MOST_ROWS or max(x.counts.values()) > MOST_NODES:
                    return False
            elif type(x) is Tensor and (not x.is_cpu or (x.numel() > MOST_ROWS and max(x.shape) > MOST_NODES)):
                return False
        return True

    def __call__(self, inputs: Sequence[Any]) -> Any:
        values, position = dict(zip(self._inputs, inputs, strict=True)), 0
        while position < len(self._nodes):
            piece = self._pieces.get(position) or self._pieces.setdefault(position, self._piece(position, values))
            operands, position = [values[x] for x in piece.operands], piece.end
            for x in piece.dead:
                del values[x]
            values.update(zip(piece.results, piece.run(operands), strict=True))
            del operands
        return fx.map_arg(self._output.args[0], values.__getitem__)

    def _piece(self, start: int, values: dict[Node, Any]) -> _Piece:
        """As many operators as the machine takes, and the one that it does not."""
        nodes, end, stop = self._nodes, start, len(self._nodes)
        while True:
            lowering, end = self._lowered(start, stop, values)
            # An operator stays with its items.
            if end in (start, len(nodes)) or not _is_item(nodes[end]):
                break
            stop = nodes.index(nodes[end].args[0])
        last = next((i for i in range(end + 1, len(nodes)) if not _is_item(nodes[i])), len(nodes))
        members, later = nodes[start:last], {*nodes[last:], self._output}
        operands, results = _operands(members), [x for x in members if not later.isdisjoint(x.users)]
        try:
            made = self._segment(nodes[start:end], lowering, values)
        except (NoForm, ToolchainError) as error:
            made = None
            self.left.append(f"{end - start} operators: {error}")
        if made is None:
            run = self._runner_of(operands, members, results)
        else:
            run = self._runner_of(operands, [*made[3], *nodes[end:last]], results, made[:3])
        return _Piece(operands, run, results, [x for x in operands if later.isdisjoint(x.users)], last)

    def _lowered(self, start: int, stop: int, values: dict[Node, Any]) -> tuple[Lowering, int]:
        def may_draw(node: Node) -> bool:
            operands = (values.get(x) for x in node.all_input_nodes)
            return all(x.is_contiguous() for x in operands if isinstance(x, Tensor)) and self._draws_as_torch()

        lowering = Lowering(self._runner.replacements, lambda node: _given(values[node]), may_draw)
        for position, node in enumerate(self._nodes[start:stop], start):
            try:
                lowering.add(node)
            except TOLERATED as error:
                logger.debug("%s is left to torch", op_name(node), exc_info=not isinstance(error, NoForm))
                self.left.append(f"{op_name(node)}: {str(error) or 'it has no form in C'}")
                return lowering, position
        return lowering, stop

    def _segment(self, members: list[Node], lowering: Lowering, values: dict[Node, Any]) -> Any:
        """It, its operands, its results, and the operators that torch then runs again on those."""
        inside, replacements = set(members), self._runner.replacements
        has_region = any(isinstance(replacements.get(x.target, x.target), Differentiable) for x in members)
        if not has_region and sum(1 + 4 * (x.target in _SLOW) for x in members if not _is_item(x)) < LEAST_OPERATORS:
            return None

        def is_redone(x: Node) -> bool:
            """A view keeps its base and its strides, and a graph is made of its ids."""
            return x in inside and (is_view(x.args[0] if _is_item(x) else x) or isinstance(lowering.values[x], Graph))

        wanted = {x for x in members if not inside.issuperset(x.users)}
        wanted |= closure(wanted, lambda x: x.all_input_nodes if is_redone(x) else ())
        results = [x for x in members if x in wanted and not is_redone(x)]
        if not all(isinstance(lowering.values[x], Var) for x in results):
            raise NoForm("a result is no tensor")
        given = {x: lowering.values[x] for x in _operands(members)}
        graphs = [x for x in given if isinstance(given[x], Graph)]
        tensors, numbers = (
            [x for x in given if x not in graphs and given[x].is_number == flag] for flag in (False, True)
        )
        if not self._may_be_joined(
            {x: lowering.values[x] for x in results}, [given[x] for x in tensors if values[x].grad_fn]
        ):
            raise NoForm("their results may have backward passes of their own")
        copied = {x.args[0] for x in self._nodes if calls(x, _COPY)}
        lowered = Lowered(
            [given[x] for x in tensors],
            [given[x] for x in numbers],
            [given[x] for x in graphs],
            [lowering.values[x] for x in results],
            lowering.checks,
            {tensors.index(x): y for x, y in lowering.updates.items()},
            [i for i, x in enumerate(tensors) if x in copied or x in lowering.updates],
            [i for i, x in enumerate(tensors) if x in copied and x in lowering.updates],
            lowering.generator,
        )
        operands = [*tensors, *numbers, *graphs]
        segment = Segment(
            self._toolchain, lowered, self._runner_of(operands, members, results), [values[x] for x in operands]
        )
        self.segments.append(segment)
        return segment, operands, results, [x for x in members if x in wanted and is_redone(x)]

    def _may_be_joined(self, results: dict[Node, Var], computed: list[Var]) -> bool:
        """Backward frees all of a segment, and all that comes before it. Eager's must have freed no less."""
        origins = {x: y.origin[0] for x, y in results.items() if y.origin}
        outputs = set(self._output.all_input_nodes)
        if len(outputs) < 2 or len({frozenset((closure([x], "users") | {x}) & outputs) for x in origins}) < 2:
            return True
        shared: set[Origin] = set.intersection(*(closure([x], steps.before) | {x} for x in origins.values()))
        return any(map(steps.is_region, shared)) and all(x.origin[0] in shared for x in computed if x.origin)

    def _runner_of(self, operands: list[Node], members: list[Node], results: list[Node], first: Any = None) -> Runner:
        graph = fx.Graph()
        copies = {x: graph.placeholder(f"input{i}") for i, x in enumerate(operands)}
        if first:
            whole = graph.call_function(first[0], tuple(copies[x] for x in first[1]), name="segment")
            copies |= {x: graph.call_function(operator.getitem, (whole, i)) for i, x in enumerate(first[2])}
        for x in members:
            args, kwargs = fx.map_arg((x.args, x.kwargs), copies.__getitem__)
            copies[x] = graph.call_function(x.target, args, kwargs, name=x.name)
        graph.output([copies[x] for x in results])
        return Runner(graph, self._runner.replacements)


def _is_item(node: Node) -> bool:
    return (
        calls(node, operator.getitem)
        and node.args[0].op == "call_function"
        and not calls(node.args[0], operator.getitem)
    )


def _operands(members: list[Node]) -> list[Node]:
    inside = set(members)
    return list({x: None for node in members for x in node.all_input_nodes if x not in inside})


def _given(x: Any) -> Var | Graph:
    if type(x) in (Structure, Keyed):
        ends, count = (
            functools.partial(steps.given, torch.int32, 1),
            functools.partial(steps.given, torch.int64, 0, True),
        )
        return Graph({side: End(ends(), count(), count()) for side in x.counts})
    if not isinstance(x, Tensor):
        return steps.given(steps.type_of(x), 0, True)
    if not (is_plain(x) and x.is_cpu and x.layout is torch.strided) or x.is_neg() or x.is_nested:
        raise NoForm("a tensor that is not plain, dense and on the CPU")
    made = steps.given(x.dtype, x.dim())
    return made.tracked() if x.requires_grad and torch.is_grad_enabled() else made
