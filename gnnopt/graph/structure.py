"""The validated, private copy of a graph's edges, which is all that kernels ever read."""

import operator
from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gnnopt.graph.cache import Cache
from gnnopt.graph.ends import End
from gnnopt.graph.formats import LOOKAHEAD, Adjacency, Ids, group_edges
from gnnopt.graph.grouping import Grouped, places
from gnnopt.graph.tiles import Ordering, Tiles, best_ordering, build_tiles

Side = Literal["src", "dst", "key1", "key2", "key3"]
SIDES: tuple[Side, Side] = ("src", "dst")
KEYS: tuple[Side, ...] = ("key1", "key2", "key3")
"""The further ends that the edges of a `Keyed` graph may have."""
MAX_COUNT = 2**31 - 1 - LOOKAHEAD
_CPU = torch.device("cpu")
_MAX_CHECKED_LATER = 2**22
"""Checking later sorts both ends of the edges. For more edges than this, a wait costs less than a needless sort."""


class IdOutOfRange(ValueError, IndexError):
    """Also what indexing with the id would raise."""


def opposite(side: Side) -> Side:
    return "dst" if side == "src" else "src"


class Structure:
    """Edges from `num_src` nodes to `num_dst` nodes, with formats built on first use.

    Ids that are given on a device stay there, and each device builds its own formats. The host learns only a few
    numbers, unless something asks for `ends`.
    """

    def __init__(self, src: Any, dst: Any, num_src: int, num_dst: int) -> None:
        self.counts = {"src": _node_count(num_src), "dst": _node_count(num_dst)}
        self._on_device = {"src": src, "dst": dst} if type(src) is End else _checked_on_device(src, dst, self.counts)
        if self._on_device:
            self.num_edges = len(self._on_device["src"].unchecked)
        else:
            self.ends = {"src": checked_ids("src", src, num_src), "dst": checked_ids("dst", dst, num_dst)}
            self.num_edges = len(self.ends["src"])
            if len(self.ends["dst"]) != self.num_edges:
                raise ValueError(f"src has {self.num_edges} ids but dst has {len(self.ends['dst'])}")
        self.cache = Cache()

    @cached_property
    def ends(self) -> dict[str, Ids]:
        """Each edge's endpoints, on the host."""
        return {side: end.ids.cpu().numpy() for side, end in self._on_device.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (*self.ends.values(), *self.counts.values())

    def locate(self, side: Side) -> "tuple[Structure, Side]":
        """The graph and side whose formats group these edges by `side`."""
        return self, side

    def listed(self, side: Side, end: Side, device: torch.device) -> Tensor:
        """The `end` of each edge, in the order in which the nodes on `side` list them, and padded for prefetching."""

        def build() -> Tensor:
            owner, own_side = self.locate(side)
            found = owner.cache.find(("adjacency", own_side)) if device.type == "cpu" else None
            order = torch.from_numpy(found.edge_ids) if found else owner.grouped(own_side, device).edge_ids
            ids = self.ids(end, device).index_select(0, order[: self.num_edges])
            return torch.nn.functional.pad(ids, (0, LOOKAHEAD))

        return self.cache.get(("listed", side, end, device), build)

    def reversed(self) -> "Structure":
        ends, counts = self._on_device or self.ends, self.counts
        return self.cache.get("reversed", lambda: Structure(ends["dst"], ends["src"], counts["dst"], counts["src"]))

    def adjacency(self, side: Side) -> Adjacency:
        return self.cache.get(
            ("adjacency", side), lambda: group_edges(self.ends[side], self.ends[opposite(side)], self.counts[side])
        )

    def end(self, side: Side, device: torch.device) -> End:
        def build() -> End:
            if (own := self._on_device.get(side)) and own.unchecked.device == device:
                return own
            return End((own.ids if own else torch.from_numpy(self.ends[side])).to(device), self.counts[side])

        return self.cache.get(("end", side, device), build)

    def ids(self, side: Side, device: torch.device) -> Tensor:
        """The private copy, as int32. It must not be changed."""
        return self.end(side, device).ids

    def grouped(self, side: Side, device: torch.device) -> Grouped:
        def build() -> Grouped:
            rows, edge_ids = self.end(side, device).sorted
            return Grouped(rows.offsets, self.ids(opposite(side), device).index_select(0, edge_ids), edge_ids)

        return self.cache.get(("grouped", side, device), build)

    def ordering(self, side: Side, device: torch.device = _CPU) -> Ordering:
        return self.cache.get(("ordering", side, device), lambda: best_ordering(self.grouped(side, device)))

    def tiles(self, side: Side, device: torch.device = _CPU) -> Tiles:
        return self.cache.get(
            ("tiles", side, device), lambda: build_tiles(self.grouped(side, device), self.ordering(side, device).order)
        )

    def index(self, side: Side, device: torch.device) -> Tensor:
        """Each edge's endpoint, in the user's edge order."""
        return self.cache.get(("index", side, device), lambda: self.ids(side, device).long())

    def degree(self, side: Side, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.cache.get(("degree", side, dtype, device), lambda: self._degree(side, device).to(dtype))

    def touched_rows(self, sides: tuple[Side, ...], device: torch.device) -> Tensor | None:
        """Each node's own id if an edge touches it on one of `sides`, else that of one such node.

        None stands for each node's own.
        """

        def build() -> Tensor | None:
            on_host = torch.device(device).type == "cpu"
            if not on_host and any(self.end(side, device).reaches_all for side in sides):
                return None
            touched = reduce(operator.add, (self._degree(side, device) for side in sides))
            return None if on_host and touched.all() else torch.where(touched > 0, places(touched), touched.argmax())

        return self.cache.get(("touched", sides, device), build)

    def _degree(self, side: Side, device: torch.device) -> Tensor:
        if torch.device(device).type != "cpu":
            if (end := self.end(side, device)).is_sorted:
                return end.sorted[0].degrees
            # `bincount` would make the host wait.
            ids = end.ids
            return ids.new_zeros(self.counts[side]).index_add_(0, ids, ids.new_ones(1).expand(len(ids)))
        if edges := self.cache.find(("adjacency", side)):
            return torch.from_numpy(edges.offsets[1:] - edges.offsets[:-1])
        return torch.from_numpy(np.bincount(self.ends[side], minlength=self.counts[side]))


def _node_count(count: int) -> int:
    try:
        count = operator.index(count)
    except TypeError:
        raise TypeError(f"num_nodes must be an integer, not {count!r}") from None
    if not 0 <= count <= MAX_COUNT:
        raise ValueError(f"num_nodes must lie between 0 and {MAX_COUNT:,}, not {count:,}")
    return count


def checked_later(src: Any, dst: Any, num_src: int, num_dst: int, check: Callable[[], Any] | None = None) -> Structure:
    """On a device, a bad id raises only when the graph is first used, so that a call's graphs share one wait.

    `check` may raise first, in its own words. `src` may be another graph's `End`.
    """
    given = src.unchecked if type(src) is End else src
    if _are_on_device(given, dst) and len(dst) <= _MAX_CHECKED_LATER and min(map(_node_count, (num_src, num_dst))):
        check = check or partial(Structure, given, dst, num_src, num_dst)
        first = src if type(src) is End else End(src, num_src, check)
        return Structure(
            first, first if dst is src and num_src == num_dst else End(dst, num_dst, check), num_src, num_dst
        )
    if check:
        check()
    return Structure(src.ids if type(src) is End else src, dst, num_src, num_dst)


def _are_on_device(src: Any, dst: Any) -> bool:
    """As lists of ids that pair up. The host takes or explains any others."""
    if not (isinstance(src, Tensor) and not src.is_cpu and isinstance(dst, Tensor) and src.device == dst.device):
        return False
    is_list = src.dim() == 1 and src.shape == dst.shape and 0 < len(src) <= MAX_COUNT
    return is_list and {src.dtype, dst.dtype} <= {torch.int32, torch.int64}


def _checked_on_device(src: Any, dst: Any, counts: dict[str, int]) -> dict[str, End]:
    """Empty unless they are on a device and valid."""
    if not _are_on_device(src, dst):
        return {}
    copy = torch.stack([src, dst])
    least, greatest = torch.stack(copy.aminmax(dim=1)).cpu().tolist()
    if min(least) < 0 or any(map(operator.ge, greatest, counts.values())):
        return {}
    return {side: End(ids, counts[side]) for side, ids in zip(SIDES, copy.int(), strict=True)}


def checked_ids(name: str, given: Any, count: int) -> Ids:
    ids = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
    if ids.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {ids.shape}")
    if len(ids) > MAX_COUNT:
        raise ValueError(f"{name} has {len(ids):,} edges; the limit is {MAX_COUNT:,}")
    if len(ids) and ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {ids.dtype}")
    # The copy, which nobody else can change, is checked too. A negative id reads as a huge unsigned one.
    copy = ids.astype(np.int32, order="C")
    if len(ids) and (copy.view(np.uint32).max() >= count or (ids.itemsize > 4 and np.bitwise_or.reduce(ids) >> 31)):
        edge = int(np.argmax((ids < 0) | (ids >= count)))
        raise IdOutOfRange(f"{name}[{edge}] is node id {ids[edge]}, out of range for a graph of {count} nodes")
    return copy
