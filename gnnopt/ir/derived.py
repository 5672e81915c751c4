"""Values that depend on graphs, id tensors and sizes alone. Each is computed once and cached with the first of those.

Equal computations are one `Recipe`, so the layers of a model share a graph's self loops, norms and formats:

    loops = cat([index, arange(n).repeat(2, 1)], 1)   # In every layer.
    norm = bincount(loops[1]).rsqrt()

Both lines have a recipe whose leaves are `index` and `n`. Where a program wants `norm`, it is looked up in the cache
of `index`, under that recipe and with `n` as its stamp.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx

from gnnopt.compat.state import without_autocast
from gnnopt.graph.cache import Cache, cache_of
from gnnopt.graph.structure import Structure
from gnnopt.ir.program import Node, closure, has_effect, value
from gnnopt.ir.registry import entry_of
from gnnopt.ir.runner import Runner

Source = Callable[[Any], Any]
"""Fetches one input of a program from a call, which has a dictionary `memo` for its own length."""

_interned: WeakValueDictionary[Any, "Recipe"] = WeakValueDictionary()
_serials = itertools.count()
_MISSING = object()


class Recipe:
    """`target(*args, **kwargs)` over other recipes. A leaf has no target, and stands for a trace's numbered source."""

    def __init__(self, target: Any, args: Any, kwargs: Any) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs
        self.operands: list[Recipe] = []
        fx.node.map_aggregate((args, kwargs), lambda x: self.operands.append(x) if isinstance(x, Recipe) else None)
        self.slots: tuple[int, ...] = tuple(sorted({slot for x in self.operands for slot in x.slots}))
        self.has_ids: bool = any(x.has_ids for x in self.operands)
        """Whether a graph or an id tensor is among its leaves, so that there is a cache to keep it in."""
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return f"<recipe {self.serial}>"


def recipe(target: Any, *args: Any, **kwargs: Any) -> Recipe:
    return _interned.setdefault((target, repr((args, kwargs))), Recipe(target, args, kwargs))


class Recipes:
    """The recipes of one trace's nodes. A placeholder has one if its `meta["derives"]` is "ids" or "size"."""

    def __init__(self) -> None:
        self._slots: dict[Source, int] = {}

    def of(self, nodes: Sequence[Node], known: dict[Node, Recipe | None]) -> dict[Node, Recipe | None]:
        """Extend `known` to these nodes, given in order, and return it."""
        for node in nodes:
            if node not in known:
                known[node] = self._recipe(node, known)
        return known

    def _recipe(self, node: Node, known: dict[Node, Recipe | None]) -> Recipe | None:
        if node.op == "placeholder" and (kind := node.meta.get("derives")):
            leaf = Recipe(None, (), {})
            leaf.slots, leaf.has_ids = (self._slots.setdefault(node.meta["source"], len(self._slots)),), kind == "ids"
            return _interned.setdefault((leaf.slots, kind), leaf)
        if node.op != "call_function" or has_effect(node):
            return None
        # Ids are often written into empty memory, a part at a time.
        if entry_of(node.target).is_uninitialised and value(node).is_floating_point():
            return None
        if not all(known[x] for x in node.all_input_nodes):
            return None
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)  # type: ignore[arg-type]
        return recipe(node.target, *args, **kwargs)

    def source(self, wanted: Recipe) -> Source:
        return Derived(self, wanted, list(self._slots))


class Derived:
    """Only the wanted value is cached with the graph. The steps towards it are shared for the length of a call."""

    def __init__(self, recipes: Recipes, wanted: Recipe, sources: list[Source]) -> None:
        self.recipes = recipes
        self.wanted, self._sources = wanted, {slot: sources[slot] for slot in wanted.slots}
        self._runners: dict[tuple[Recipe, ...], Runner] = {}

    def __call__(self, call: Any) -> Any:
        leaves = [source(call) for source in self._sources.values()]
        owners = [_owner(x, call.memo) for x in leaves]
        cache, stamp = _place(owners)
        if cache is not None and (found := cache.find(self.wanted, stamp, _MISSING)) is not _MISSING:
            return found
        given, homes = (dict(zip(self._sources, items, strict=True)) for items in (leaves, owners))
        return (cache or Cache()).get(self.wanted, lambda: self._compute(given, homes, call.memo), stamp)

    def _compute(self, leaves: dict[int, Any], owners: dict[int, Any], memo: dict[Any, Any]) -> Any:
        found: dict[Recipe, Any] = {}

        def missing_operands(x: Recipe) -> list[Recipe]:
            cache, stamp = _place([owners[slot] for slot in x.slots])
            known = memo.get((x, stamp), cache.find(x, stamp, _MISSING) if cache else _MISSING)
            if known is _MISSING and x.target is None:
                # What is cached must not share memory with the caller's ids.
                leaf = leaves[x.slots[0]]
                known = memo[x, stamp] = leaf.clone() if isinstance(leaf, Tensor) else leaf
            if known is _MISSING:
                return x.operands
            found[x] = known
            return []

        needed = sorted(closure([self.wanted], missing_operands) | {self.wanted}, key=lambda x: x.serial)
        given, steps = tuple(x for x in needed if x in found), [x for x in needed if x not in found]
        if given not in self._runners:
            self._runners[given] = Runner(_graph(given, steps))
        # It must serve later calls in any mode.
        with torch.inference_mode(False), without_autocast():
            results = self._runners[given]([found[x] for x in given])
        for x, result in zip(steps, results, strict=True):
            found[x] = memo[x, _place([owners[slot] for slot in x.slots])[1]] = result
        return found[self.wanted]


def _graph(given: Sequence[Recipe], steps: Sequence[Recipe]) -> fx.Graph:
    graph = fx.Graph()
    nodes = {x: graph.placeholder(f"given{i}") for i, x in enumerate(given)}
    for x in steps:
        args, kwargs = fx.node.map_aggregate((x.args, x.kwargs), lambda y: nodes[y] if isinstance(y, Recipe) else y)
        nodes[x] = graph.call_function(x.target, args, kwargs, name="step")
    graph.output([nodes[x] for x in steps])
    return graph


def _place(owners: list[Any]) -> tuple[Cache | None, tuple[Any, ...]]:
    """The cache that a value belongs in, and its stamp there, from the owners of its leaves."""
    cache, stamp = None, []
    for owner in owners:
        is_cache = type(owner) is Cache
        cache = cache or (owner if is_cache else None)
        stamp.append(owner.token if is_cache else owner)
    return cache, tuple(stamp)


def _owner(leaf: Any, memo: dict[Any, Any]) -> Any:
    """The cache of a graph or of ids, or a size itself."""
    if not isinstance(leaf, Tensor):
        return leaf.cache if isinstance(leaf, Structure) else leaf
    if id(leaf) not in memo:
        memo[id(leaf)] = leaf, cache_of(leaf)
    return memo[id(leaf)][1]
