"""Stops the capture of code that cannot repay it.

    for conv in self.convs:            each turn brings new weights, so there is no limit
        x = conv(x, index)
    for node in range(len(x)):         each turn repeats the first on a few numbers: after about a second, the function
        y[node] = x[lists[node]].sum(0)    that holds the loop is left to Python

Work is counted, not timed, so that results repeat. Its unit is one call of the interpreter's.
"""

from collections.abc import Hashable

LIMIT = 100_000
"""The work that may pass with nothing new."""
OPERATOR, BREAK = 150, 6000
"""What one costs, up to the moment that it runs."""
NUMBERS_PER_UNIT = 200
"""Operators that make this many numbers repay one unit, within some tens of steps."""
MAX_CREDIT = 8
"""In limits: a loop over large tensors may be called only once."""
_MOST_EARNED = 1000


class Budget:
    def __init__(self, patience: float) -> None:
        self._limit = LIMIT * patience
        self.work = self.last_new = 0
        self.deadline = self._limit
        self._earned = 0
        """About the work that was new: a model of any size may be run twice."""
        self._met: set[Hashable] = set()
        self._credit_left = MAX_CREDIT * self._limit

    def meet(self, key: Hashable) -> None:
        """A weight, or a place in the code that makes an operator."""
        if key not in self._met:
            self._met.add(key)
            self._earned += min(self.work - self.last_new, _MOST_EARNED)
            self.last_new, self.deadline = self.work, max(self.deadline, self.work + self._limit + self._earned)

    def operator(self, place: Hashable, numbers: int) -> None:
        self.work += OPERATOR
        self.meet(place)
        credit = min(numbers // NUMBERS_PER_UNIT, self._credit_left)
        self.deadline += credit
        self._credit_left -= credit

    def is_mostly_since(self, start: int) -> bool:
        """Whether most of the work that brought nothing new came after this point."""
        return 2 * start < self.work + self.last_new
