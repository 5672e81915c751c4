"""One end of a graph's edges on a device, and the few numbers that the host must learn of it.

A wait for the device costs the same for one number as for a hundred, so all that are under way are read together:

    src, dst, batch = End(...), End(...), End(...)    # Each is sorted, and nothing waits.
    dst.tasks()                                       # One read tells of all three, and shows that their ids are valid.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from gnnopt.graph.cache import Cache
from gnnopt.graph.tasks import Rows, Tasks, chunks_of, divide

_under_way: dict[Any, WeakSet["Reading"]] = {}
"""By stream."""


class Reading:
    """Single int32 numbers on a device."""

    def __init__(self, *numbers: Tensor) -> None:
        self._numbers, self._read = numbers, list[int]()
        device = numbers[0].device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else device
        _under_way.setdefault(self._stream, WeakSet()).add(self)

    def get(self) -> list[int]:
        if not self._read:
            readings = [x for x in {self, *_under_way.pop(self._stream, ())} if not x._read]
            read = iter(torch.stack([number for x in readings for number in x._numbers]).cpu().tolist())
            for x in readings:
                x._read = [next(read) for _ in x._numbers]
        return self._read


class End:
    """Private int32 ids, of rows among `count`."""

    def __init__(self, ids: Tensor, count: int, check: Callable[[], object] | None = None) -> None:
        """Ids with a `check` are not yet known to be valid. It is called to raise, once they are known not to be."""
        self.unchecked = ids.clamp(-1, count).int() if check else ids
        """A bad id is -1 or `count`."""
        self.count, self._check, self._cache = count, check, Cache()
        self._lacks_hubs = not len(ids)
        """Whether that is known without a census."""
        if check:
            self._census()

    @property
    def ids(self) -> Tensor:
        if check := self._check:
            if self._census().get()[:2] != [0, len(self.unchecked)]:
                check()
                raise ValueError("ids were edited while their graph was in use")
            self._check = None
        return self.unchecked

    @property
    def is_sorted(self) -> bool:
        return self._cache.find("sorted") is not None

    @property
    def sorted(self) -> tuple[Rows, Tensor]:
        """And the edges' ids, row by row."""
        return self._sorted(self.ids)

    @property
    def reaches_all(self) -> bool:
        """Whether every row has an edge."""
        return self._census().get()[2] > 0 if len(self.ids) else not self.count

    def tasks(self, window: int = 0) -> Tasks:
        return divide(self.sorted[0], 0 if self._lacks_hubs else self._census().get()[3], window)

    def part(self, first: int, end: int) -> "End":
        """Of some of the edges. It needs no wait of its own unless the whole has a hub."""
        part = End(self.ids[first:end], self.count)
        part._lacks_hubs = not self._census().get()[3]
        if not part._lacks_hubs:
            part._census()
        return part

    def _sorted(self, ids: Tensor) -> tuple[Rows, Tensor]:
        def build() -> tuple[Rows, Tensor]:
            ordered, edge_ids = ids.sort(stable=True)
            rows = torch.arange(self.count + 1, dtype=torch.int32, device=ids.device)
            offsets = torch.searchsorted(ordered, rows, out_int32=True)
            return Rows(rows[:-1], offsets, degrees := offsets.diff(), chunks_of(degrees)), edge_ids.int()

        return self._cache.get("sorted", build)

    def _census(self) -> Reading:
        """Where the valid ids begin and end once sorted, the least degree, and the number of chunks."""

        def build() -> Reading:
            _, offsets, degrees, chunks = self._sorted(self.unchecked)[0]
            return Reading(offsets[0], offsets[-1], degrees.amin(), chunks.sum(dtype=torch.int32))

        return self._cache.get("census", build)
