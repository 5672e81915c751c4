"""What one process has counted. Each moment of a thread belongs to one phase: the innermost that is open."""

import threading
from time import perf_counter
from typing import Any

PHASES = ("loading", "model, forward", "model, backward", "optimiser", "compiling", "comparing", "the rest")
LOADING, FORWARD, BACKWARD, OPTIMISER, COMPILING, COMPARING, REST = range(len(PHASES))
MAX_MARKS = 1024
_MAX_CLOCKS = 64


class Clock:
    """Of one thread."""

    def __init__(self) -> None:
        self.seconds, self.phase, self._since = [0.0] * len(PHASES), REST, perf_counter()
        self.is_inside = False
        """Whether a module is running that answers for all the modules it calls."""
        self.probe: Any = None
        self.before_optimiser = REST

    def switch(self, phase: int) -> int:
        """Returns the phase to switch back to. All that a comparison does is its own."""
        now, before = perf_counter(), self.phase
        self.seconds[before] += now - self._since
        self._since, self.phase = now, before if before == COMPARING else phase
        return before

    def resume(self, phase: int) -> None:
        self.switch(phase)
        self.phase = phase


class Steps:
    """The seconds in each phase so far, at the end of every `stride`th step."""

    def __init__(self) -> None:
        self.count, self.stride, self.marks = 0, 1, list[list[float]]()

    def end(self, clock: Clock) -> None:
        if self.count % self.stride == 0:
            self.marks.append(clock.seconds.copy())
            if len(self.marks) > MAX_MARKS:
                self.stride, self.marks = 2 * self.stride, self.marks[::2]
        self.count += 1


class Row:
    """The modules of one class that were outermost. Its attributes are plain data, to be sent between processes."""

    def __init__(self, name: str, where: str) -> None:
        self.name, self.where = name, where
        self.modules = self.calls = self.compiled_calls = 0
        self.seconds = 0.0
        """Spent compiling."""
        self.passes_messages = False
        self.losses: dict[tuple[str, str], str] = {}
        """By line and reason, what followed for message passing."""
        self.breaks: dict[tuple[str, str], str] = {}
        self.samples: dict[str, list[list[float]]] = {}
        """By mode, the seconds of eager forward and backward and then of compiled, for each call that was compared."""
        self.not_compared = ""


class Tally(threading.local):
    """Only `clock` differs from thread to thread."""

    started = perf_counter()
    rows: dict[tuple[str, str], Row] = {}  # noqa: RUF012
    clocks: list[Clock] = []  # noqa: RUF012
    optimised, called = Steps(), Steps()
    """A step ends with an optimiser's, or in a job that has none with a compiled call."""

    def __init__(self) -> None:
        self.clock = Clock()
        if len(self.clocks) >= _MAX_CLOCKS:
            self.clocks.remove(min(self.clocks, key=_work))
        self.clocks.append(self.clock)

    def row(self, name: str, where: str) -> Row:
        return self.rows.get((name, where)) or self.rows.setdefault((name, where), Row(name, where))

    def forget(self) -> None:
        """In a forked child, whose parent reports what came before."""
        Tally.started, Tally.optimised, Tally.called = perf_counter(), Steps(), Steps()
        self.clock.resume(REST)
        self.clock.seconds, self.clocks[:] = [0.0] * len(PHASES), [self.clock]
        for row in self.rows.values():
            row.modules = row.calls = row.compiled_calls = 0
            row.seconds, row.samples = 0.0, {}

    def figures(self) -> dict[str, Any]:
        """The time is that of the thread which ran the model most."""
        seconds = max(self.clocks, key=_work).seconds[:REST]
        return {
            "seconds": [*seconds, max(perf_counter() - self.started - sum(seconds), 0)],
            "rows": [vars(row) for row in list(self.rows.values()) if row.calls],
            "steps": vars(self.optimised if self.optimised.count else self.called),
        }


def _work(clock: Clock) -> tuple[float, float]:
    return clock.seconds[FORWARD] + clock.seconds[BACKWARD], clock.seconds[LOADING]


tally = Tally()
