"""Sizes that depend on features, such as the rows that a mask keeps. The program finds them, and checks them.

    kept = x[score > 0]         ids = nonzero(score > 0); n = length_of(ids); kept = x[ids]
    if len(kept) > 100: ...     expect(n > 100)

To learn this call's sizes, capture runs what it has recorded so far. Where Python needs one as a plain number, or a
later call fails a check, the model is captured again with a break in its place.
"""

from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import fx

from gnnopt.capture.interpreter.signals import Unsupported
from gnnopt.capture.problems import ReadsValue
from gnnopt.capture.sizes import formula
from gnnopt.compat import operators as private
from gnnopt.compat.state import without_autocast
from gnnopt.compat.symbols import expr_of, pattern_of
from gnnopt.compat.tensors import pytree
from gnnopt.ir import gradients, ops
from gnnopt.ir.info import NodeInfo, info, set_info
from gnnopt.ir.program import Node, Program, calls, extent, has_effect, value
from gnnopt.ir.runner import Runner

if TYPE_CHECKING:
    from gnnopt.capture.recorder import Recorder

_MOST = 32
"""In one plan, since each takes a run."""


class FoundSizes:
    """Equal computations share their sizes, so that one mask keeps the same rows of each tensor."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._sizes = recorder, recorder.sizes
        self._first: dict[Node, Node] = {}
        self._by_key: dict[Any, Node] = {}
        self._known: dict[Any, Any] = {}

    def _key(self, op: Any, operands: Any) -> Any:
        for x in (x for x in self._recorder.graph.nodes if x not in self._first):
            key = x.target, repr(fx.map_arg((x.args, x.kwargs), lambda y: self._first.get(y, y)))
            self._first[x] = x if x.op != "call_function" or has_effect(x) else self._by_key.setdefault(key, x)
        return op, repr(fx.map_arg(operands, self._first.__getitem__))

    def _rehearsed(self, op: Any, operands: Any) -> Any:
        """What the operator gives in this call, or None if a break must find that out. Nothing is changed."""
        recorder, nodes = self._recorder, list(self._recorder.graph.nodes)
        if not self._sizes.may_find or recorder.vm.is_replaying or len(self._sizes.found) >= _MOST:  # type: ignore[attr-defined]
            return None
        if any(calls(x, ops.mailbox, gradients.gradient) for x in nodes):
            return None
        graph, copies = fx.Graph(), dict[Node, Node]()
        graph.graph_copy(recorder.graph, copies)
        graph.output(graph.call_function(op, *fx.map_arg((tuple(operands[0]), operands[1]), copies.__getitem__)))
        devices = [recorder.lessons.device] * (recorder.lessons.device.type == "cuda")
        with recorder.for_real(), torch.no_grad(), without_autocast(), torch.random.fork_rng(devices):
            inputs = {x: info(x).source(recorder.vm.reader.call) for x in nodes if x.op == "placeholder"}
            try:
                return Runner(graph)([x.clone() if node in recorder.volatile else x for node, x in inputs.items()])
            except Exception:
                return None

    def _new(self, example: int) -> Any:
        if example < 2:
            self._sizes.stop_finding()
        size = self._sizes.at_least_two(f"found{len(self._sizes.found)}", example)
        self._sizes.found[expr_of(size)] = None
        return size

    def _record(self, size: Any, op: Any, *operands: Any) -> None:
        """The node stays even if nothing reads it, since a check may."""
        self._sizes.found[expr_of(size)] = self._recorder.record(op, (operands, {}), size, effect=True)

    def integer(self, x: Node) -> Any:
        """The one in a tensor."""
        if (key := self._key(item := private.item.default, [x])) not in self._known:
            if (example := self._rehearsed(item, ([x], {}))) is None:
                raise Unsupported(ReadsValue())
            self._known[key] = size = self._new(example)
            self._record(size, item, x)
            self._sizes.require_several(size)
        return self._known[key]

    def call(self, op: Any, operands: Any) -> Any:
        """Records an operator whose results' shapes depend on its operands' values."""
        new = []
        if (key := self._key(op, operands)) not in self._known:
            reals, tree = pytree.tree_flatten(self._rehearsed(op, operands))
            if any(x is None or x.is_floating_point() for x in reals):
                raise Unsupported("the shape of a result depends on a tensor's values")
            kinds = [(list(x.shape), {"dtype": x.dtype, "device": x.device}) for x in reals]
            for position, (shape, _) in enumerate(kinds):
                # `unique` gives an empty tensor for each result that was not asked for.
                is_asked = not position or shape != [0]
                for axis in range(1 if op is torch.ops.aten.nonzero.default else len(shape) * is_asked):
                    shape[axis] = self._new(shape[axis])
                    new.append((shape[axis], position, axis))
            self._known[key] = tree, kinds
        tree, kinds = self._known[key]
        with self._recorder.fake_mode:
            result = pytree.tree_unflatten([torch.empty(shape, **options) for shape, options in kinds], tree)
        node = self._recorder.record(op, operands, result)
        for size, position, axis in new:
            self._record(size, ops.length_of, node, position, axis)
        return result

    def node_for(self, expr: Any, stand_in: Any) -> Node:
        """It comes right after the last size that it needs."""
        recorder, found = self._recorder, self._sizes.found
        if expr in found:
            return found[expr]
        symbols = tuple(sorted(expr.free_symbols, key=str))
        operands = [found.get(x) or recorder.node(self._sizes.size_for(*pattern_of(x))) for x in symbols]
        with recorder.graph.inserting_after(max(found[x] for x in symbols if x in found)):
            node = recorder.graph.call_function(formula(expr, symbols), tuple(operands), name="size")
        set_info(node, NodeInfo(stand_in, recorder.vm.where()))
        return node

    def add_checks(self, program: Program) -> None:
        """Work that moves to nodes assumes that a graph has edges, so that is checked too."""
        counts = [sympy.sympify(extent(value(graph).num_edges)) for graph in program.graphs if graph.users]
        for relation in dict.fromkeys([*self._sizes.relations(), *(sympy.Gt(x, 0) for x in counts)]):
            if not self._sizes.may_replace(relation):
                is_fixed = isinstance(relation, sympy.Eq) and len(relation.free_symbols) == 1
                if is_fixed or not self._sizes.holds(relation):
                    self._sizes.stop_finding()
                with program.graph.inserting_after(condition := self.node_for(relation, True)):
                    check = program.graph.call_function(ops.expect, (condition,))
                set_info(check, info(condition), value=None, effect=True)
