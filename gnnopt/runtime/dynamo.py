"""`torch.compile(model, backend="gnnopt")`, which torch finds through the package's entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from gnnopt.runtime.module import compile


def backend(traced: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    # With dynamic shapes, torch wraps a Python float in a tensor, which the graph at once unwraps.
    wrapped = set()
    for position, node in enumerate(traced.graph.find_nodes(op="placeholder")):
        if node.users and all(user.target == "item" for user in node.users):
            wrapped.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                traced.graph.erase_node(user)
    traced.recompile()
    assert traced.code  # Until this is read, forward may be a stub that generates the real one.
    compiled = compile(lambda *args: traced.forward(*args))
    return lambda *args: compiled(*(x.item() if position in wrapped else x for position, x in enumerate(args)))
