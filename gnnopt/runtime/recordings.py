"""All that is known of one function: the stretches that its calls have been through, as a tree."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gnnopt.capture.interpreter.script import Call
from gnnopt.capture.interpreter.signals import GiveUp
from gnnopt.capture.lessons import Numbers
from gnnopt.capture.session import Request
from gnnopt.capture.stretch import Stretch

MAX_CAPTURES = 16
MAX_BRANCHES = 48
"""Further captures that begin in mid-call, as each new way through a branch on values does."""


@dataclass
class Recordings:
    roots: dict[Request, list[Stretch]] = field(default_factory=dict)
    numbers: Numbers = field(default_factory=Numbers)
    captures: int = 0
    branches: int = 0
    passes_messages: bool = False
    gave_up: GiveUp | None = None
    """Why calls that no single stretch serves run eagerly."""
    changed: str = ""
    """What failed the guards that got furthest, the last time that none held."""

    def find(self, choices: Sequence[Stretch], call: Call) -> Stretch | None:
        misses = []
        for stretch in choices:
            if (miss := stretch.script.miss(call)) is None:
                return stretch
            misses.append(miss)
        self.changed = max(reversed(misses), key=lambda miss: miss[0])[1] or "a size" if misses else "the arguments"
        return None

    def count(self, path: Sequence[Stretch]) -> int | None:
        """Counts a new capture. Returns the limit, if that has been reached."""
        if (self.branches >= MAX_BRANCHES) if path else (self.captures >= MAX_CAPTURES):
            return self.captures + self.branches
        self.captures, self.branches = self.captures + (not path), self.branches + bool(path)
        return None

    def add(self, request: Request, path: Sequence[Stretch], first_new: int) -> None:
        for position, stretch in list(enumerate(path))[first_new:]:
            (path[position - 1].following if position else self.roots.setdefault(request, [])).append(stretch)

    def give_up(self, cause: GiveUp) -> None:
        self.gave_up = cause
        self.roots = {key: [x for x in stretches if x.stop is None] for key, stretches in self.roots.items()}
