"""The ranks of the process group, which check that they are in step before any data moves."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from gnnopt.compat.groups import timeout_of
from gnnopt.compat.state import without_dispatch_modes

MAX_NUMBERS = 9
"""That a meeting can pass on."""
_FAILED = -1
_groups: WeakKeyDictionary[Any, "Ranks"] = WeakKeyDictionary()


class RanksError(RuntimeError):
    """Another rank has failed, or the ranks disagree. Every rank that is still there raises it."""


def digest(*contents: Any) -> int:
    """Of strings and arrays. It fits an int64, and is not negative."""
    state = xxhash.xxh3_64()
    for x in contents:
        state.update(x.encode(errors="replace") if isinstance(x, str) else x)
    return state.intdigest() >> 1


def current() -> "Ranks":
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("gnnopt.shard needs a process group: call torch.distributed.init_process_group first")
    if (world := dist.group.WORLD) not in _groups:
        _groups[world] = Ranks()
    return _groups[world]


class Ranks:
    """It has groups of its own, so that its messages never meet DDP's or the user's."""

    def __init__(self) -> None:
        self.rank, self.size, timeout = dist.get_rank(), dist.get_world_size(), timeout_of(dist.group.WORLD)
        self._host = dist.new_group(backend="gloo", timeout=timeout)
        self._device = self._host if dist.get_backend() == "gloo" else dist.new_group(timeout=timeout)
        self.meetings = 0
        """The same on all ranks, so it names whatever they have just done together."""

    def meet(self, doing: str, numbers: Sequence[int] = (), *, mark: object = 0) -> list[list[int]]:
        """Each rank's numbers. Raises unless all are doing the same, with the same mark."""
        tags, lengths, *columns = zip(*self._headers(digest(doing, str(mark)), numbers), strict=True)
        if len(set(tags)) > 1:
            reports = self.each(doing)
            if _FAILED in tags:
                raise RanksError(f"rank {tags.index(_FAILED)} {reports[tags.index(_FAILED)]}")
            other = next(i for i, tag in enumerate(tags) if tag != tags[0])
            theirs = "does so for another call or layer" if reports[other] == reports[0] else reports[other]
            raise RanksError(
                f"the ranks are out of step: rank 0 {reports[0]}, while rank {other} {theirs}. "
                "Each must make the same calls, and take gradients of the same results, even if it has no rows"
            )
        return [list(row[:length]) for row, length in zip(zip(*columns, strict=True), lengths, strict=True)]

    def _headers(self, tag: int, numbers: Sequence[int]) -> list[list[int]]:
        header = [tag, len(numbers), *numbers, *[0] * (MAX_NUMBERS - len(numbers))]
        self.meetings += 1
        with without_dispatch_modes(), _connected():
            ours = torch.tensor([header] * self.size, device="cpu")
            dist.all_to_all_single(theirs := torch.empty_like(ours), ours, group=self._host)
            return theirs.tolist()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If one rank raises inside, all do."""
        try:
            yield
        except RanksError:
            raise
        except Exception as error:
            with contextlib.suppress(RanksError):
                if any(tag != _FAILED for tag, *_ in self._headers(_FAILED, ())):
                    self.each(f"raised {type(error).__name__}: {error}")
            raise
        self.meet("has finished its call")

    # These follow a meeting.

    def each(self, report: Any) -> list[Any]:
        """Every rank's small object."""
        reports: list[Any] = [None] * self.size
        with without_dispatch_modes(), _connected():
            dist.all_gather_object(reports, report, group=self._host)
        return reports

    def broadcast(self, x: Tensor) -> None:
        with _connected():
            dist.broadcast(x, 0, group=self._group(x))

    def add_up(self, x: Tensor) -> None:
        with _connected():
            dist.all_reduce(x, group=self._group(x))

    def swap(self, rows: Tensor, sent: Sequence[int], into: Tensor, received: Sequence[int]) -> Callable[[], Tensor]:
        """Starts sending so many rows to each rank. Returns what waits for those that arrive."""
        if not (width := rows.shape[1:].numel() * rows.element_size()):
            return lambda: into
        ours, theirs = (x.view(-1).view(torch.uint8) if len(x) else x.new_empty(0).byte() for x in (rows, into))
        coming, going = ([count * width for count in counts] for counts in (received, sent))
        with _connected():
            work = dist.all_to_all_single(theirs, ours, coming, going, group=self._group(rows), async_op=True)

        def wait() -> Tensor:
            with _connected():
                work.wait()
            return into

        return wait

    def stacked(self, x: Tensor, doing: str) -> Tensor:
        """Every rank's tensor of one shape."""
        ours, ones = x.expand(self.size, *x.shape).contiguous(), list(itertools.repeat(1, self.size))
        theirs = torch.empty_like(ours)
        self.meet(f"{doing} of shape {list(x.shape)} and type {x.dtype}")
        return self.swap(ours, ones, theirs, ones)()

    def _group(self, x: Tensor) -> Any:
        return self._host if x.is_cpu else self._device


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RanksError(f"another rank has died, or did not answer within the group's timeout: {error}") from error
