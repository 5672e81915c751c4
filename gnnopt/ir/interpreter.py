"""Runs an fx graph node by node. Autograd records it like any eager code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from gnnopt.ir.program import Node


class Interpreter:
    """Calls each node's target, which is its reference implementation, or the replacement given for that target."""

    def __init__(self, graph: fx.Graph, replacements: Mapping[Any, Callable[..., Any]] | None = None) -> None:
        self._inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._outputs = graph.output_node().args[0]
        last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
        self._steps = [
            (
                node,
                (replacements or {}).get(node.target, node.target),
                [used for used in node.all_input_nodes if last_use[used] is node],
            )
            for node in graph.nodes
            if node.op == "call_function"
        ]

    def __call__(self, inputs: Sequence[Any]) -> Any:
        values: dict[Node, Any] = dict(zip(self._inputs, inputs, strict=True))
        read = values.__getitem__
        for node, target, dead in self._steps:
            values[node] = target(*fx.map_arg(node.args, read), **fx.map_arg(node.kwargs, read))
            for used in dead:
                del values[used]
        return fx.map_arg(self._outputs, read)
