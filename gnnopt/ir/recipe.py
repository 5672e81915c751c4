"""Recipes, and running one through the caches of graphs and ids. `derived.py` finds those of a program."""

import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

from torch import Tensor, fx

from gnnopt.compat.state import without_autocast
from gnnopt.graph.cache import Cache, cache_of
from gnnopt.graph.structure import Structure
from gnnopt.ir.recursion import closure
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
        self.users: WeakSet[Recipe | Derived] = WeakSet()
        for operand in self.operands:
            operand.users.add(self)

    def __repr__(self) -> str:
        return f"<recipe {self.serial}>"


def recipe(target: Any, *args: Any, **kwargs: Any) -> Recipe:
    key = target, repr((args, kwargs))
    return _interned.get(key) or _interned.setdefault(key, Recipe(target, args, kwargs))


def leaf(slot: int, has_ids: bool) -> Recipe:
    made = Recipe(None, (), {})
    made.slots, made.has_ids = (slot,), has_ids
    return _interned.setdefault((slot, has_ids), made)


class _Route(NamedTuple):
    given: list[Recipe]
    run: Runner
    native: Any
    results: list[Recipe]


class Derived:
    """Only the wanted value is cached with the graph. Steps that others need too last as long as the call."""

    def __init__(self, recipes: Any, wanted: Recipe, sources: Sequence[Source] | Mapping[int, Source]) -> None:
        self.recipes = recipes
        self.wanted, self.sources = wanted, {slot: sources[slot] for slot in wanted.slots}
        self._routes: dict[tuple[bool, ...], _Route] = {}
        wanted.users.add(self)

    def __call__(self, call: Any) -> Any:
        leaves = [source(call) for source in self.sources.values()]
        owners = [owner_of(x, call.memo) for x in leaves]
        cache, stamp = _place(owners)
        return (cache or Cache()).get(self.wanted, lambda: self._compute(leaves, owners, call), stamp)

    @functools.cached_property
    def _steps(self) -> list[Recipe]:
        return sorted(closure([self.wanted], "operands") | {self.wanted}, key=lambda x: x.serial)

    @functools.cached_property
    def _shared(self) -> dict[Recipe, list[int]]:
        """The leaves, and the steps that others compute too, each with the places of its own leaves."""
        own, slots = set(self._steps), list(self.sources)
        shared = (x for x in self._steps if x.target is None or not own.issuperset(x.users))
        return {x: [slots.index(slot) for slot in x.slots] for x in shared}

    def _route(self, known: Container[Recipe], call: Any) -> _Route:
        needed = closure([self.wanted], lambda x: () if x in known else x.operands) | {self.wanted}
        given, steps = ([x for x in self._steps if x in needed and (x in known) == flag] for flag in (True, False))
        results = [x for x in steps if x in self._shared]
        return _Route(given, run := Runner(_graph(given, steps, results)), call.native and call.native(run), results)

    def _compute(self, leaves: list[Any], owners: list[Any], call: Any) -> Any:
        found: dict[Recipe, Any] = {}
        memo, stamps = call.memo, {}
        for x, places in self._shared.items():
            cache, stamps[x] = _place([owners[i] for i in places])
            known = memo.get((x, stamps[x]), _MISSING)
            if known is _MISSING and x.target is None:
                # What is cached must not share memory with the caller's ids.
                given = leaves[places[0]]
                known = memo[x, stamps[x]] = given.clone() if isinstance(given, Tensor) else given
            elif known is _MISSING and cache:
                known = cache.find(x, stamps[x], _MISSING)
            if known is not _MISSING:
                found[x] = known
        if (key := tuple([x in found for x in self._shared])) not in self._routes:
            self._routes[key] = self._route(found, call)
        given, run, native, results = self._routes[key]
        inputs = [found[x] for x in given]
        with without_autocast():
            for x, result in zip(results, (native if native and native.suits(inputs) else run)(inputs), strict=True):
                found[x] = memo[x, stamps[x]] = result
        return found[self.wanted]


def _graph(given: Sequence[Recipe], steps: Sequence[Recipe], results: Sequence[Recipe]) -> fx.Graph:
    graph = fx.Graph()
    nodes = {x: graph.placeholder(f"given{i}") for i, x in enumerate(given)}
    for x in steps:
        args, kwargs = fx.node.map_aggregate((x.args, x.kwargs), lambda y: nodes[y] if isinstance(y, Recipe) else y)
        nodes[x] = graph.call_function(x.target, args, kwargs, name="step")
    graph.output([nodes[x] for x in results])
    return graph


def _place(owners: list[Any]) -> tuple[Cache | None, tuple[Any, ...]]:
    """The cache that a value belongs in, and its stamp there, from the owners of its leaves."""
    cache, stamp = None, []
    for owner in owners:
        is_cache = type(owner) is Cache
        cache = cache or (owner if is_cache else None)
        stamp.append(owner.token if is_cache else owner)
    return cache, tuple(stamp)


def owner_of(leaf: Any, memo: dict[Any, Any]) -> Any:
    """The cache of a graph or of ids, or a size itself."""
    if not isinstance(leaf, Tensor):
        return leaf.cache if isinstance(leaf, Structure) else leaf
    if id(leaf) not in memo:
        memo[id(leaf)] = leaf, cache_of(leaf)
    return memo[id(leaf)][1]
