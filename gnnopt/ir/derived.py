"""Values that depend on graphs, id tensors and sizes alone. Each is computed once and cached with the first of those.

Equal computations are one `Term`, so the layers of a model share a graph's self loops, norms and formats.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx

from gnnopt.graph.anchors import anchor_of
from gnnopt.ir import ops
from gnnopt.ir.program import Node, has_effect

aten = torch.ops.aten

Source = Callable[[Any], Any]
"""Fetches one input of a program from a call, which has a dictionary `memo` for its own length."""

_UNSTABLE = (ops.mailbox, aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default)
_interned: WeakValueDictionary[Any, "Term"] = WeakValueDictionary()
_serials = itertools.count()


class Term:
    """`target(*args, **kwargs)` over other terms. A leaf has no target, and stands for a trace's numbered source."""

    def __init__(self, target: Any, args: Any, kwargs: Any, slots: tuple[int, ...], is_anchored: bool) -> None:
        self.target, self.args, self.kwargs, self.slots = target, args, kwargs, slots
        self.is_anchored = is_anchored
        """Whether a graph or an id tensor is among its leaves."""
        self._serial = next(_serials)

    def __repr__(self) -> str:
        return f"<term {self._serial}>"


def term(target: Any, *args: Any, **kwargs: Any) -> Term:
    operands: list[Term] = []
    fx.node.map_aggregate((args, kwargs), lambda x: operands.append(x) if isinstance(x, Term) else None)
    slots = tuple(sorted({slot for x in operands for slot in x.slots}))
    made = Term(target, args, kwargs, slots, any(x.is_anchored for x in operands))
    return _interned.setdefault((target, repr((args, kwargs))), made)


class Terms:
    """The terms of one trace's nodes. A placeholder has one if its `meta["derives"]` is "anchor" or "size"."""

    def __init__(self) -> None:
        self._slots: dict[Source, int] = {}

    def of(self, nodes: Sequence[Node], known: dict[Node, Term | None]) -> dict[Node, Term | None]:
        """Extend `known` to these nodes, given in order, and return it."""
        for node in nodes:
            if node not in known:
                known[node] = self._term(node, known)
        return known

    def _term(self, node: Node, known: dict[Node, Term | None]) -> Term | None:
        if node.op == "placeholder" and (kind := node.meta.get("derives")):
            slot = self._slots.setdefault(node.meta["source"], len(self._slots))
            return _interned.setdefault((slot, kind), Term(None, (), {}, (slot,), kind == "anchor"))
        if node.op != "call_function" or has_effect(node) or node.target in _UNSTABLE:
            return None
        if not all(known[x] for x in node.all_input_nodes):
            return None
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)  # type: ignore[arg-type]
        return term(node.target, *args, **kwargs)

    def source(self, wanted: Term) -> Source:
        return _Derived(wanted, list(self._slots))


class _Derived:
    def __init__(self, wanted: Term, sources: list[Source]) -> None:
        self._wanted, self._sources = wanted, {slot: sources[slot] for slot in wanted.slots}

    def __call__(self, call: Any) -> Any:
        return _Evaluation({slot: source(call) for slot, source in self._sources.items()}, call.memo).get(
            self._wanted, keep=True
        )


class _Evaluation:
    """Only the wanted value is cached with the graph. The steps towards it are shared for the length of a call."""

    def __init__(self, leaves: dict[int, Any], memo: dict[Any, Any]) -> None:
        self._leaves, self._memo = leaves, memo
        self._owners = {slot: _owner(x, memo) for slot, x in leaves.items()}

    def get(self, x: Any, *, keep: bool = False) -> Any:
        if not isinstance(x, Term):
            return [*map(self.get, x)] if isinstance(x, list) else x
        owners = [self._owners[slot] for slot in x.slots]
        stamp = tuple(getattr(owner, "token", owner) for owner in owners)
        cache: Any = next((owner.answers for owner in owners if hasattr(owner, "answers")), {})
        if (known := cache.get(x)) is not None and known[0] == stamp:
            return known[1]
        if (x, stamp) not in self._memo:
            with _lasting() if keep else contextlib.nullcontext():
                self._memo[x, stamp] = self._compute(x)
        if keep:
            cache[x] = stamp, self._memo[x, stamp]
        return self._memo[x, stamp]

    def _compute(self, x: Term) -> Any:
        if x.target is not None:
            return x.target(*map(self.get, x.args), **{name: self.get(arg) for name, arg in x.kwargs.items()})
        leaf = self._leaves[x.slots[0]]
        return leaf.clone() if isinstance(leaf, Tensor) else leaf


@contextlib.contextmanager
def _lasting() -> Iterator[None]:
    """What is cached must serve later calls in any mode. It is made from copies of the caller's ids."""
    with torch.inference_mode(False), torch._C._DisableAutocast():
        yield


def _owner(x: Any, memo: dict[Any, Any]) -> Any:
    if not isinstance(x, Tensor):
        return x
    if id(x) not in memo:
        memo[id(x)] = x, anchor_of(x)
    return memo[id(x)][1]
