"""Runs an fx graph node by node. Autograd records it like any eager code."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from gnnopt.compat.operators import unwrapped


class Runner:
    """Calls each node's target, which is its reference implementation, or the replacement given for that target.

    The calls are written out as one function. Its source holds nothing but generated names.
    """

    def __init__(
        self,
        graph: fx.Graph,
        replacements: Mapping[Any, Callable[..., Any]] | None = None,
        around: Callable[..., Any] | None = None,
    ) -> None:
        """If given, `around(node, function, *args, **kwargs)` makes each call."""
        self.graph, self.replacements, self._around = graph, replacements or {}, around

    @functools.cached_property
    def _run(self) -> Callable[[Sequence[Any]], Any]:
        graph, replacements, around = self.graph, self.replacements, self._around
        names = {node: f"v{i}" for i, node in enumerate(graph.nodes)}
        last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
        constants: dict[str, Any] = {}

        def spell(x: Any) -> str:
            if isinstance(x, fx.Node):
                return names[x]
            if isinstance(x, list | tuple):
                return ("[{}]" if isinstance(x, list) else "({})").format("".join(f"{spell(item)}, " for item in x))
            if isinstance(x, dict):
                return "{" + ", ".join(f"{spell(key)}: {spell(item)}" for key, item in x.items()) + "}"
            constants[name := f"c{len(constants)}"] = x
            return name

        lines = [f"[{', '.join(names[node] for node in graph.nodes if node.op == 'placeholder')}] = inputs"]
        for node in (node for node in graph.nodes if node.op == "call_function"):
            target = replacements.get(node.target, unwrapped(node.target))
            target = functools.partial(around, node, target) if around else target
            operands = [*map(spell, node.args), *([f"**{spell(node.kwargs)}"] if node.kwargs else [])]
            lines.append(f"{names[node]} = {spell(target)}({', '.join(operands)})")
            lines += [f"del {names[used]}" for used in node.all_input_nodes if last_use[used] is node]
        lines.append(f"return {spell(graph.output_node().args[0])}")
        exec("\n    ".join(["def run(inputs):", *lines]), constants)
        return constants["run"]

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self._run(inputs)
