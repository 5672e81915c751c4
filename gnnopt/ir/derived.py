"""Values that depend on graphs, id tensors and sizes alone. Each is computed once and cached with the first of those.

Equal computations are one `Recipe`, so the layers of a model share a graph's self loops, norms and formats:

    loops = cat([index, arange(n).repeat(2, 1)], 1)   # In every layer.
    norm = bincount(loops[1]).rsqrt()

Both lines have a recipe whose leaves are `index` and `n`. Where a program wants `norm`, it is looked up in the cache
of `index`, under that recipe and with `n` as its stamp.
"""

from collections.abc import Sequence

from torch import fx

from gnnopt.ir.info import info
from gnnopt.ir.program import Node, has_effect, value
from gnnopt.ir.recipe import Derived, Recipe, Source, leaf, recipe
from gnnopt.ir.registry import entry_of


class Recipes:
    """The recipes of one trace's nodes. A placeholder has one if its `derives` is "ids" or "size"."""

    def __init__(self) -> None:
        self._slots: dict[Source, int] = {}

    def of(self, nodes: Sequence[Node], known: dict[Node, Recipe | None]) -> dict[Node, Recipe | None]:
        """Extend `known` to these nodes, given in order, and return it."""
        for node in nodes:
            if node not in known:
                known[node] = self._recipe(node, known)
        return known

    def _recipe(self, node: Node, known: dict[Node, Recipe | None]) -> Recipe | None:
        if node.op == "placeholder" and (kind := info(node).derives):
            return self.leaf(node, has_ids=kind == "ids")
        if node.op != "call_function" or has_effect(node):
            return None
        # Ids are often written into empty memory, a part at a time.
        if entry_of(node.target).is_uninitialised and value(node).is_floating_point():
            return None
        if not all(known[x] for x in node.all_input_nodes):
            return None
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)  # type: ignore[arg-type]
        return recipe(node.target, *args, **kwargs)

    def leaf(self, placeholder: Node, *, has_ids: bool) -> Recipe:
        return leaf(self._slots.setdefault(info(placeholder).source, len(self._slots)), has_ids)

    def source(self, wanted: Recipe) -> Source:
        return Derived(self, wanted, list(self._slots))
