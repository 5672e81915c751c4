"""Workers that a kernel asks for, after Turimbetov, Sasongko and Unat (ExHET 2024).

A search's workers claim tickets for each level, and whoever finishes the last one opens the next. Nobody waits for a
worker that holds no ticket, so any number may join or leave at any time, and one is enough. A kernel writes its load to
a shared board when that leaves the bounds which the host last set, and carries on. The host answers when it can.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

PATIENCE = 4
"""For how many levels in a row the load must be low before a kernel says so."""
NEVER = 2**62


class Field(IntEnum):
    """The board's 64-bit words. The kernel writes the first two."""

    REQUESTS = 0
    LOAD = 1
    GRANTED = 2
    GROW_ABOVE = 3
    SHRINK_BELOW = 4
    STOP = 5


class Answer(NamedTuple):
    workers: int
    grow_above: int
    shrink_below: int


class Level(NamedTuple):
    """One step of a search, from the frontier at its depth."""

    nodes: int
    load: int
    """Its cost, as a number of edges followed one by one."""
    step: str
    workers: int
    seconds: float | None


@dataclass(frozen=True)
class Policy:
    most: int
    load_per_worker: int
    """What it takes to keep a worker busier than its synchronisation."""
    is_elastic: bool = True

    def answer(self, load: int) -> Answer:
        """Workers are added as soon as there is work for them, and released when it has fallen to a quarter of that."""
        if not self.is_elastic:
            return Answer(self.most, NEVER, 0)
        workers = min(max(load // self.load_per_worker, 1), self.most)
        grow_above = NEVER if workers == self.most else (workers + 1) * self.load_per_worker
        return Answer(workers, grow_above, (workers > 1) * workers * self.load_per_worker // 4)


class Allocator:
    """The host's side. `start(worker)` sets a worker going; it leaves once its number is no longer granted."""

    def __init__(self, board: Any, policy: Policy, start: Callable[[int], Any]) -> None:
        self._board, self._policy, self._start = board, policy, start
        self._answered, self._granted = 0, 1
        board[Field.GRANTED], board[Field.GROW_ABOVE] = 1, policy.answer(0).grow_above if policy.is_elastic else -1

    def poll(self) -> None:
        board = self._board
        if (requests := board[Field.REQUESTS]) == self._answered:
            return
        self._answered, answer = int(requests), self._policy.answer(int(board[Field.LOAD]))
        board[Field.GRANTED], board[Field.GROW_ABOVE], board[Field.SHRINK_BELOW] = answer
        for worker in range(self._granted, answer.workers):
            self._start(worker)
        self._granted = answer.workers
