"""The validated, private copy of a graph's edges, which is all that kernels ever read."""

import operator
from typing import Any, Literal

import numpy as np
import torch

from gnnopt.graph.cache import Cache
from gnnopt.graph.formats import LOOKAHEAD, Adjacency, Ids, group_edges
from gnnopt.graph.tiles import Ordering, Tiles, best_ordering, build_tiles

Side = Literal["src", "dst"]
SIDES: tuple[Side, Side] = ("src", "dst")
MAX_COUNT = 2**31 - 1 - LOOKAHEAD


class IdOutOfRange(ValueError, IndexError):
    """Also what indexing with the id would raise."""


def opposite(side: Side) -> Side:
    return "dst" if side == "src" else "src"


class Structure:
    """Edges from `num_src` nodes to `num_dst` nodes, with formats built on first use."""

    def __init__(self, src: Any, dst: Any, num_src: int, num_dst: int) -> None:
        self.counts = {"src": _node_count(num_src), "dst": _node_count(num_dst)}
        self.ends = {"src": checked_ids("src", src, num_src), "dst": checked_ids("dst", dst, num_dst)}
        self.num_edges = len(self.ends["src"])
        if len(self.ends["dst"]) != self.num_edges:
            raise ValueError(f"src has {self.num_edges} ids but dst has {len(self.ends['dst'])}")
        self.cache = Cache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (*self.ends.values(), *self.counts.values())

    def reversed(self) -> "Structure":
        ends, counts = self.ends, self.counts
        return self.cache.get("reversed", lambda: Structure(ends["dst"], ends["src"], counts["dst"], counts["src"]))

    def adjacency(self, side: Side) -> Adjacency:
        return self.cache.get(
            ("adjacency", side), lambda: group_edges(self.ends[side], self.ends[opposite(side)], self.counts[side])
        )

    def ordering(self, side: Side) -> Ordering:
        return self.cache.get(("ordering", side), lambda: best_ordering(self.adjacency(side)))

    def tiles(self, side: Side) -> Tiles:
        return self.cache.get(("tiles", side), lambda: build_tiles(self.adjacency(side), self.ordering(side).order))

    def index(self, side: Side, device: torch.device) -> torch.Tensor:
        """Each edge's endpoint, in the user's edge order."""
        return self.cache.get(
            ("index", side, device), lambda: torch.tensor(self.ends[side], dtype=torch.int64, device=device)
        )

    def degree(self, side: Side, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self.cache.get(
            ("degree", side, dtype, device), lambda: torch.from_numpy(self._degree(side)).to(device, dtype)
        )

    def touched_rows(self, sides: tuple[Side, ...], device: torch.device) -> torch.Tensor | None:
        """Each node's own id if an edge touches it on one of `sides`, else that of one such node. None if all are."""

        def build() -> torch.Tensor | None:
            touched = np.any([self._degree(side) for side in sides], axis=0)
            if touched.all():
                return None
            return torch.tensor(np.where(touched, np.arange(len(touched)), touched.argmax()), device=device)

        return self.cache.get(("touched", sides, device), build)

    def _degree(self, side: Side) -> np.ndarray:
        if edges := self.cache.find(("adjacency", side)):
            return edges.offsets[1:] - edges.offsets[:-1]
        return np.bincount(self.ends[side], minlength=self.counts[side])


def _node_count(count: int) -> int:
    try:
        count = operator.index(count)
    except TypeError:
        raise TypeError(f"num_nodes must be an integer, not {count!r}") from None
    if not 0 <= count <= MAX_COUNT:
        raise ValueError(f"num_nodes must lie between 0 and {MAX_COUNT:,}, not {count:,}")
    return count


def checked_ids(name: str, given: Any, count: int) -> Ids:
    ids = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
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
