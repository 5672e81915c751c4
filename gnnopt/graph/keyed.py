"""A graph whose edges have further ends: a type, or any other id of a row in a table."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnopt.graph.cache import Cache
from gnnopt.graph.structure import KEYS, Side, Structure, checked_later


def _by_owner(name: str) -> Callable[..., Any]:
    def method(self: "Keyed", side: Side, *args: Any) -> Any:
        owner, own_side = self.locate(side)
        return getattr(owner, name)(own_side, *args)

    return method


class Keyed(Structure):
    """It shares the formats of `graph`. Those of a key belong to a graph from the sources to that key."""

    def __init__(self, graph: Structure, keys: Sequence[tuple[Tensor, int]], check: Callable[..., Any]) -> None:
        """`check(ids, count)` raises for a bad key."""
        self._graph, self.num_edges, self.cache = graph, graph.num_edges, Cache()
        self._keys = {
            side: checked_later(
                graph.end("src", ids.device), ids, graph.counts["src"], count, partial(check, ids, count)
            )
            for side, (ids, count) in zip(KEYS, keys, strict=False)
        }
        self.counts = graph.counts | {side: key.counts["dst"] for side, key in self._keys.items()}

    def locate(self, side: Side) -> tuple[Structure, Side]:
        return (self._keys[side], "dst") if side in self._keys else (self._graph, side)

    adjacency, grouped, ordering, tiles = map(_by_owner, ("adjacency", "grouped", "ordering", "tiles"))
    end, index, degree = map(_by_owner, ("end", "index", "degree"))

    def touched_rows(self, sides: tuple[Side, ...], device: torch.device) -> Tensor | None:
        owners, own_sides = zip(*map(self.locate, sides), strict=True)
        return owners[0].touched_rows(own_sides, device)
