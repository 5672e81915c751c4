"""What one rank holds of a graph, and the operators on ids that programs derive from it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gnnopt.graph import parts
from gnnopt.graph.allocation import SPARE_ROWS
from gnnopt.graph.cache import Cache
from gnnopt.sharding.cutting import Cut
from gnnopt.sharding.ranks import Ranks

Unit = Literal["nodes", "edges"]
Reach = Literal["own", "halo", "far"]
_REACHES: tuple[Reach, ...] = ("own", "halo", "far")
SMALL_HALO = 1 / 8
"""Of a rank's nodes. Up to this, tensors are made with room for the halo's rows."""


class Part:
    """To capture it is the whole graph, whose counts it gives."""

    def __init__(self, ranks: Ranks, cut: Cut, mark: int, run: Callable[..., Any]) -> None:
        """All ranks make theirs at once. The mark names the graph and its cut."""
        self.ranks, self.mark, self.run, self.cache = ranks, mark, run, Cache()
        self.results = WeakIdKeyDictionary()
        """For each split tensor that a call has returned: its axis, and a name for its rows."""
        self.ids = {name: torch.from_numpy(getattr(cut, name)).long() for name in ("nodes", "edges", "halo")}
        self._ends = torch.from_numpy(cut.ends)
        lengths = ranks.meet("counts its nodes and edges", [len(ids) for ids in self.ids.values()])
        self.lengths = dict(zip(self.ids, zip(*lengths, strict=True), strict=True))
        """On each rank."""
        self.totals = {unit: sum(lengths) for unit, lengths in self.lengths.items()}
        self.counts, self.num_edges = dict.fromkeys(("src", "dst"), self.totals["nodes"]), self.totals["edges"]

        self.received: list[int] = cut.halo_counts.tolist()
        self.sent: list[int] = ranks.stacked(torch.tensor(self.received), "asks for rows")[:, ranks.rank].tolist()
        """The rows that go to each rank."""
        asked = ranks.swap(self.ids["halo"], self.received, torch.empty(sum(self.sent), dtype=torch.int64), self.sent)
        self.ids["boundary"] = torch.searchsorted(self.ids["nodes"], asked())
        """Their places among its own nodes."""
        self.has_small_halo = max(self.lengths["halo"]) <= SMALL_HALO * max(self.lengths["nodes"])
        if self.has_small_halo:
            SPARE_ROWS[rows := len(cut.nodes)] = len(cut.halo)
            weakref.finalize(self, SPARE_ROWS.pop, rows, None)
        parts.LIVE.add(self)

    def __deepcopy__(self, memo: object) -> "Part":
        return self

    def __reduce__(self) -> str:
        raise TypeError("a shard belongs to its process group and cannot be saved; use `gnnopt partition`")

    def on(self, name: str, device: torch.device) -> Tensor:
        """One of `ids`, which must not be changed."""
        return self.cache.get((name, device), lambda: self.ids[name].to(device))

    def places(self, ids: Tensor, unit: Unit) -> Tensor:
        """This rank's number for each of the whole graph's; -1 where it has none."""
        known = self.on(unit, ids.device)
        known = torch.cat([known, self.on("halo", ids.device)]) if unit == "nodes" else known
        if not len(known):
            return torch.full_like(ids, -1, dtype=torch.int64)
        ordered, order = known.sort()
        found = torch.searchsorted(ordered, ids.long().contiguous()).clamp_(max=len(known) - 1)
        return torch.where(ordered[found] == ids, order[found], -1)


def edge_index(part: Part, dtype: torch.dtype, device: torch.device) -> Tensor:
    return part._ends.to(device, dtype, copy=True)


def own_ids(part: Part, units: Sequence[Unit], device: torch.device) -> Tensor:
    """Where the whole graph's nodes or edges stand one run after another."""
    return torch.cat(
        [part.on(unit, device) + sum(map(part.totals.__getitem__, units[:i])) for i, unit in enumerate(units)]
    )


def renumbered(part: Part, ids: Tensor, unit: Unit) -> Tensor:
    return part.places(ids, unit)


def reach(part: Part, places: Tensor, unit: Unit) -> Reach:
    """How far from their ranks' own rows any of these lie."""
    ours = 2 if (places < 0).any() else int((places >= len(part.ids[unit])).any())
    return _REACHES[max(theirs for (theirs,) in part.ranks.meet("looks where some ids lead", [ours]))]


def summed(part: Part, number: int) -> int:
    return sum(theirs for (theirs,) in part.ranks.meet("counts rows", [int(number)]))


def everywhere(part: Part, is_true: bool) -> bool:
    return not summed(part, not is_true)
