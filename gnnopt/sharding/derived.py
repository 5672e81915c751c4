"""Values that a sharded graph alone decides. The ranks compute one together, and keep it only if all do."""

from collections.abc import Sequence
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx

from gnnopt.compat.state import without_autocast
from gnnopt.ir.derived import Recipes
from gnnopt.ir.recipe import Recipe, Source, owner_of
from gnnopt.ir.recursion import closure
from gnnopt.sharding.inputs import ShardedCall, uninterrupted
from gnnopt.sharding.part import Part


def steps_of(wanted: Recipe) -> list[Recipe]:
    """In one order on all ranks. Their serials would not give that, since one rank may have met a recipe before."""
    needs = {step: step.operands for step in closure([wanted], "operands") | {wanted}}
    return list(nx.dfs_postorder_nodes(nx.DiGraph(needs), wanted))


def operands_of(step: Recipe, known: Any) -> tuple[Any, Any]:
    return fx.node.map_aggregate((step.args, step.kwargs), lambda x: known[x] if isinstance(x, Recipe) else x)


class Together:
    """The source of a recipe's value."""

    def __init__(self, recipes: "SharedRecipes", wanted: Recipe, sources: Sequence[Source]) -> None:
        self.recipes, self.wanted, self.sources = recipes, wanted, {slot: sources[slot] for slot in wanted.slots}

    def __call__(self, call: ShardedCall) -> Any:
        with uninterrupted():
            leaves, ranks, cache = {slot: x(call) for slot, x in self.sources.items()}, call.part.ranks, call.part.cache
            stamp = type(self.recipes), *(_stamp(x, call) for x in leaves.values())
            made, found = cache.find(self.wanted, stamp, (0, None))
            # One rank's ids may have changed, and with them every rank's value.
            if all(theirs == [made] for theirs in ranks.meet("looks up what the graph decides", [made])) and made:
                return found
            with torch.inference_mode(False), without_autocast():
                found = self.recipes.compute(self.wanted, leaves, call)
            cache.forget(self.wanted)
            return cache.get(self.wanted, lambda: (ranks.meetings, found), stamp)[1]


def _stamp(leaf: Any, call: ShardedCall) -> Any:
    if isinstance(leaf := getattr(leaf, "_part", leaf), Part):
        return leaf.cache.token
    if not isinstance(leaf, Tensor):
        return leaf
    return owner_of(leaf, call.memo).token, call.held(leaf)


class SharedRecipes(Recipes):
    """Those of a program over one rank's rows."""

    def source(self, wanted: Recipe) -> Source:
        return Together(self, wanted, list(self._slots))

    def compute(self, wanted: Recipe, leaves: dict[int, Any], call: ShardedCall) -> Any:
        """The steps are shared for the length of a call."""
        known = call.memo.setdefault(self, {})
        for step in (x for x in steps_of(wanted) if x not in known):
            if step.target is None:
                # What is kept must not share memory with the caller's ids.
                known[step] = x.clone() if isinstance(x := leaves[step.slots[0]], Tensor) else x
            else:
                args, kwargs = operands_of(step, known)
                known[step] = step.target(*args, **kwargs)
        return known[wanted]
