"""All that is known of one function: the plans that its calls have been through, as a tree."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gnnopt.capture.interpreter.budget import LIMIT
from gnnopt.capture.lessons import History
from gnnopt.capture.problems import Problem
from gnnopt.plan.checks import Change
from gnnopt.plan.plan import Plan, Request
from gnnopt.plan.terms import Call

MAX_CAPTURES = 16
MAX_BRANCHES = 48
"""Further captures that begin in mid-call, as each new way through a branch on values does."""
CALLS_TO_REPAY = 20
"""A capture is paid for once this many calls have needed none."""
_ARGUMENTS = Change("the way that it is called")


@dataclass
class Recordings:
    history: History
    roots: dict[Request, list[Plan]] = field(default_factory=dict)
    captures: int = 0
    branches: int = 0
    served: int = 0
    """Calls since the last capture."""
    passes_messages: bool = False
    has_missed: bool = False
    """Whether some call has found no plan."""
    gave_up: Problem | None = None
    """Why calls that no single plan serves run as Python."""
    change: Change = _ARGUMENTS
    """What failed the guards that got furthest, the last time that none held."""
    stored: set[str] = field(default_factory=set)
    """The names of the plans in the cache that need not be looked at."""
    _changes: set[Change] = field(default_factory=set)
    _debt: float = 0
    """The work of all captures but the first, less what calls have repaid."""
    _last_work: int = 0
    _refused: Problem | None = None

    def find(self, choices: Sequence[Plan], call: Call) -> Plan | None:
        misses = []
        for plan in choices:
            if (miss := plan.checks.miss(call)) is None:
                return plan
            misses.append(miss)
        self.change = max(reversed(misses), key=lambda miss: miss.position).change if misses else _ARGUMENTS
        return None

    def is_full(self, path: Sequence[Plan]) -> bool:
        return self.branches >= MAX_BRANCHES if path else self.captures >= MAX_CAPTURES

    def refusal(self, path: Sequence[Plan], where: str) -> Problem | None:
        """Why there must be no capture now. One for a new kind of change is free, and others must be paid for."""
        if self.gave_up and (self.gave_up is not self._refused or not self.served):
            return self.gave_up
        repaid = self.served * self._last_work / CALLS_TO_REPAY
        # A size that is fixed has no gain to show for its first capture either.
        debt = self._debt + self._last_work * (self.change.is_size and self.captures + self.branches == 1) - repaid
        is_in_debt = debt > LIMIT * self.history.patience and (self.change.is_size or self.change in self._changes)
        if not is_in_debt and not self.is_full(path):
            self.gave_up = None
            return None
        count = self.captures + self.branches
        times = "once" if count == 1 else f"{count} times"
        reason = f"it was captured {times}, and {self.change.what} keeps changing"
        self._refused = self._refused or Problem(reason, where, self.change.cure)
        return self._refused

    def choices(self, request: Request, path: Sequence[Plan]) -> list[Plan]:
        return path[-1].following if path else self.roots.setdefault(request, [])

    def add(self, request: Request, path: Sequence[Plan], first_new: int) -> None:
        for position, plan in list(enumerate(path))[first_new:]:
            self.choices(request, path[:position]).append(plan)
        self._debt = max(self._debt - self.served * self._last_work / CALLS_TO_REPAY, 0)
        self._debt += self.history.work * bool(self.captures)
        self.captures, self.branches = self.captures + (not first_new), self.branches + bool(first_new)
        self._last_work, self.history.work, self.served = self.history.work, 0, 0
        self._changes.add(self.change)

    def forget_breaks(self) -> None:
        self.roots = {key: [x for x in plans if x.stop is None] for key, plans in self.roots.items()}
