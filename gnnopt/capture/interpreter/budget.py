"""Stops the capture of code that cannot repay it.

    for conv in self.convs:            each turn brings new weights, so there is no limit
        x = conv(x, index)
    for node in range(len(x)):         each turn repeats the first on a few numbers: after about a second, the function
        y[node] = x[lists[node]].sum(0)    that holds the loop is left to Python

Work is counted, not timed, so that results repeat. Its unit is one call of the interpreter's.
"""

from collections.abc import Hashable

LIMIT = 40_000
"""The work that may pass with nothing new."""
OPERATOR, BREAK = 150, 2500
"""What one costs, up to the moment that it runs."""
FIXING = 1000
"""What it costs to take a number from the data for a constant: the next call will hardly have the same."""
NUMBERS_PER_UNIT = 200
"""Operators that make this many numbers repay one unit, within some tens of steps."""
HOP = 4000
"""What a further round of messages on the same graph repays, whatever its size: Python would run it with no kernel."""
MAX_CREDIT = 16
"""In limits: a loop over large tensors may be called only once."""
_MOST_EARNED = 1000


class Budget:
    def __init__(self, patience: float, wasted: int = 0) -> None:
        """`wasted` is the work that earlier attempts at the same call spent on nothing new."""
        self._limit = max(LIMIT * patience - wasted, LIMIT * patience / 4)
        self.work = self.last_new = 0
        self.deadline = self._limit
        self._earned = 0
        """About the work that was new: a model of any size may be run twice."""
        self._met: set[Hashable] = set()
        self._fixed: set[Hashable] = set()
        self._credit = 0
        self.has_new_ids = False
        """Whether a graph has come from outside since messages were last passed."""

    def meet(self, key: Hashable) -> None:
        """A weight, or a place in the code that makes an operator."""
        if key not in self._met:
            self._met.add(key)
            self._earned += min(self.work - self.last_new, _MOST_EARNED)
            self.last_new, self.deadline = self.work, max(self.deadline, self.work + self._limit + self._earned)

    def operator(self, place: Hashable, numbers: int, *, passes_messages: bool) -> None:
        self.work += OPERATOR
        self.meet(place)
        is_hop = passes_messages and not self.has_new_ids
        self.has_new_ids &= not passes_messages
        credit = min(numbers // NUMBERS_PER_UNIT + HOP * is_hop, MAX_CREDIT * LIMIT - self._credit)
        self.deadline += credit
        self._credit += credit

    def fix(self, key: Hashable) -> None:
        self.work += FIXING * (key not in self._fixed)
        self._fixed.add(key)

    def wasted(self, breaks: int) -> int:
        return max(self.work - self._earned - self._credit - BREAK * breaks, 0)

    def is_mostly_since(self, start: int) -> bool:
        """Whether most of the work that brought nothing new came after this point."""
        return 2 * start < self.work + self.last_new
