"""One call on a shard, and what its tensors hold: nodes, edges, or the same on every rank."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnopt.plan.terms import Call
from gnnopt.sharding.part import Part
from gnnopt.sharding.ranks import MAX_NUMBERS, RanksError

EITHER = "nodes or edges"
"""Where every rank has as many of one as of the other."""


class Interrupted(BaseException):
    """Carries an error past guards and capture, which would take it for a miss and leave the ranks out of step."""


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Interrupted(error) from None


class Held(NamedTuple):
    """Along this axis, a tensor has this rank's nodes, its edges, or its rows of an earlier result."""

    axis: int
    unit: str


class ShardedCall(Call):
    def __init__(self, values: list[Any], part: Part) -> None:
        super().__init__(values)
        self.part = part
        self.lengths = {**part.lengths, EITHER: part.lengths["nodes"]}
        """By unit, on each rank."""
        self.names: dict[int, str] = {}
        """Of the tensors that a capture has met, by id."""
        self._held: dict[int, tuple[Tensor, Held | None]] = {}
        self._units: dict[Any, str] = {}

    def held(self, x: Tensor) -> Held | None:
        """None for a whole tensor, which any is that `whole_shape` was not asked about."""
        return self._held.get(id(x), (None, None))[1]

    def whole_shape(self, x: Tensor, name: str) -> torch.Size:
        """What the model sees. All ranks ask at once."""
        if id(x) not in self._held and x.dim():
            axis, rows = self.part.results.get(x, (0, None))
            rows = None if isinstance(rows, str) else rows
            with uninterrupted():
                shapes = self.part.ranks.meet(f"reads {name}", x.shape[:MAX_NUMBERS], mark=(x.dim(), rows))
                self._held[id(x)] = x, self._as_made(shapes, axis, rows) if rows else self._classified(shapes, name)
        if (held := self.held(x)) is None:
            return x.shape
        total = sum(self.lengths[held.unit])
        return torch.Size(total if axis == held.axis else size for axis, size in enumerate(x.shape))

    def _as_made(self, shapes: list[list[int]], axis: int, rows: Any) -> Held:
        """Rows that an earlier call made, such as the edges with self loops that a layer keeps."""
        unit = self._units.setdefault(rows, f"rows {len(self._units)}")
        self.lengths[unit] = tuple(shape[axis] for shape in shapes)
        return Held(axis, unit)

    def _classified(self, shapes: list[list[int]], name: str) -> Held | None:
        axes, lengths = list(zip(*shapes, strict=True)), self.lengths
        uneven = [axis for axis, sizes in enumerate(axes) if len(set(sizes)) > 1]
        if not uneven:
            return None
        if len(uneven) == 1 and (units := [x for x in ("nodes", "edges") if lengths[x] == axes[uneven[0]]]):
            return Held(uneven[0], units[0] if len(units) == 1 else EITHER)
        raise RanksError(
            f"{name} has the shapes {shapes} on the ranks, which own {list(lengths['nodes'])} nodes and "
            f"{list(lengths['edges'])} edges. Pass x[shard.nodes], e[shard.edges], or the same tensor on every rank"
        )
