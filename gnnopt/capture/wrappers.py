"""Finds a method that is better run as Python, round the module's other methods, which compile each for itself.

def predict(self, graph):
    results = self.forward(graph)
    return {name: results[name].numpy() for name in {"energy", "forces"}}

Each process walks a set of names in an order of its own, so none could use the plan that another has stored.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import fx

from gnnopt.capture.interpreter.reads import looked_at
from gnnopt.capture.numbers import SYMBOLIC
from gnnopt.compat.modules import are_one_module
from gnnopt.ir.program import Node, is_tensor, value


class Wrapper:
    """Is told of what the outermost frame does."""

    def __init__(self, function: Any) -> None:
        self._module = getattr(function, "__self__", None)
        self._handed_on: set[Node] = set()
        self.walks_by_hash = False

    def follow(self, graph: fx.Graph, function: Any, call: Callable[[], Any]) -> Any:
        owner = looked_at(function)
        if not are_one_module(looked_at(owner.__self__) if type(owner) is MethodType else owner, self._module):
            return call()
        before, result = len(graph.nodes), call()
        self._handed_on.update(list(graph.nodes)[before:])
        return result

    def is_best_in_python(self, graph: fx.Graph) -> bool:
        """Only if it passes no message itself."""
        own = (x for x in graph.nodes if x not in self._handed_on)
        return self.walks_by_hash and all(_is_dense(y) for x in own for y in x.all_input_nodes)


def _is_dense(node: Node) -> bool:
    """Neither ids nor a graph."""
    if not is_tensor(node):
        return isinstance(value(node), (*SYMBOLIC, list, tuple))
    return value(node).is_floating_point() and value(node).layout is torch.strided
