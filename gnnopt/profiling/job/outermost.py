"""Decides what becomes of each call of a module that no other module answers for.

    torch's own layers                       are called
    a wrapper, or one that passes nothing    is called, and its children are outermost
    one that is given a graph                goes to the compiler
    any other                                is watched for one call, and is then one of the last two

Nothing is put on a module, so copies and checkpoints know nothing of this.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn
from torch.optim import optimizer
from torch.utils.data import get_worker_info

from gnnopt.compat import training
from gnnopt.compat.modules import CHILDREN, intercept_calls, is_dynamos, torchs_call
from gnnopt.compat.state import has_saved_tensor_hooks, is_traced, is_transforming, pop_mode, push_mode
from gnnopt.profiling.job import origins
from gnnopt.profiling.job.probe import Probe, is_given_a_graph
from gnnopt.profiling.job.tally import BACKWARD, COMPILING, FORWARD, LOADING, OPTIMISER, Clock, Row, tally

_SECOND_LOOK, _LOOKS_APART = 64, 8
"""A module that passed no message may begin to, so it is watched again, ever more rarely."""
_SHORT_LIVES, _FEW_CALLS = 8, 4
"""Once so many modules of a kind have ended with fewer calls each, on average, a new one must first make that many."""
_SHORT_LIVED = "it is made anew for every few calls, which could not repay finding its plan"
_DYNAMO = "torch.compile has it"


class _Kind:
    """What is known of all modules that are built alike."""

    def __init__(self) -> None:
        self.passes_messages: dict[Hashable, bool] = {}
        """By the way in which one is called, what was found last."""
        self.ended = self.ended_calls = 0

    @property
    def is_short_lived(self) -> bool:
        return self.ended >= _SHORT_LIVES and self.ended_calls < _FEW_CALLS * self.ended


class _Entry:
    def __init__(self, module: nn.Module) -> None:
        self.kind, self.calls, self.next_look = _kinds.setdefault(origins.build_of(module), _Kind()), 0, _SECOND_LOOK
        self.passes_messages: dict[Hashable, bool] = {}
        self.compiler: Any = None
        self.row: Row | None = None
        self._alive: Any = weakref.ref(module, functools.partial(self._end, _entries, id(module)))

    def decide(self, way: Hashable, passes_messages: bool) -> None:
        self.passes_messages[way] = self.kind.passes_messages[way] = passes_messages

    def _end(self, entries: dict[int, "_Entry"], key: int, _: Any) -> None:
        entries.pop(key, None)
        self.compiler = self._alive = None  # Its plans go now, and not at the next full collection.
        self.kind.ended, self.kind.ended_calls = self.kind.ended + 1, self.kind.ended_calls + self.calls

    def row_for(self, module: nn.Module) -> Row:
        if self.row is None:
            self.row = tally.row(type(module).__name__, origins.line_of(module))
            self.row.modules += 1
        return self.row


_entries: dict[int, _Entry] = {}
_kinds: dict[Hashable, _Kind] = {}
_torchs_layers: set[type] = set()
_compares: bool
_note_call: Callable[[int], None]


def install(compare: bool, note_call: Callable[[int], None]) -> None:
    """`note_call` is told after each call of the compiler how many there have been."""
    global _compares, _note_call
    _compares, _note_call = compare, note_call
    intercept_calls(_take)
    for phase, places in ((LOADING, training.LOADING), (BACKWARD, training.BACKWARD)):
        for owner, name in places:
            setattr(owner, name, _timed(getattr(owner, name), phase))
    optimizer.register_optimizer_step_pre_hook(_begin_step)
    optimizer.register_optimizer_step_post_hook(_end_step)


def _timed(function: Callable[..., Any], phase: int) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        before = (clock := tally.clock).switch(phase)
        try:
            return function(*args, **kwargs)
        finally:
            clock.resume(before)

    return timed


def _begin_step(*_: Any) -> None:
    if not training.is_in_dynamo() and (before := tally.clock.switch(OPTIMISER)) != OPTIMISER:
        tally.clock.before_optimiser = before


def _end_step(*_: Any) -> None:
    """An optimiser that wraps another ends its step with the inner one's."""
    if not training.is_in_dynamo() and (clock := tally.clock).phase == OPTIMISER:
        clock.resume(clock.before_optimiser)
        tally.optimised.end(clock)


def _take(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (clock := tally.clock).is_inside:
        return torchs_call(module, *args, **kwargs)
    entry, state = _entries.get(id(module)), vars(module)
    if clock.probe and clock.probe.keeps(is_compiled=bool(entry and entry.compiler and entry.compiler.has_messages)):
        return torchs_call(module, *args, **kwargs)
    before = clock.switch(clock.phase if clock.phase in (LOADING, BACKWARD) else FORWARD)
    try:
        if type(module) in _torchs_layers and not state[CHILDREN]:
            return torchs_call(module, *args, **kwargs)
        way = state.get("training"), type(state.get("forward")), *map(type, args), *kwargs, *map(type, kwargs.values())
        if entry is None or (verdict := entry.passes_messages.get(way)) is None:
            return _decide(clock, way, module, args, kwargs)
        if verdict:
            return _compiled(clock, entry, way, module, args, kwargs)
        entry.calls += 1
        if entry.calls >= entry.next_look and not has_saved_tensor_hooks():
            entry.next_look *= _LOOKS_APART
            return _decide(clock, way, module, args, kwargs)
        return torchs_call(module, *args, **kwargs)
    finally:
        clock.is_inside = False
        clock.resume(before)


def _decide(clock: Clock, way: Hashable, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if origins.home(module).startswith("torch.nn.modules") and next(module.children(), None) is None:
        _torchs_layers.add(type(module))
        return torchs_call(module, *args, **kwargs)
    # A checkpoint's second run must be like its first, and gnnopt's own work must be given the eager model it asks for.
    is_spoken_for = origins.is_gnnopts(module) or training.is_in_backward() or origins.is_called_by_gnnopt()
    if is_spoken_for or is_traced() or get_worker_info():
        clock.is_inside = True
        return torchs_call(module, *args, **kwargs)
    entry = _entries.get(id(module)) or _entries.setdefault(id(module), _Entry(module))
    if is_dynamos(module):
        return _eagerly(clock, entry, _DYNAMO, module, args, kwargs)
    is_new, of_its_kind = way not in entry.passes_messages, entry.kind.passes_messages.get(way)
    if (is_new and of_its_kind is False and entry.kind.is_short_lived) or origins.only_wraps(module):
        entry.decide(way, False)
        return torchs_call(module, *args, **kwargs)
    if is_new and has_saved_tensor_hooks():
        return _compiled(clock, entry, way, module, args, kwargs)
    if is_new and of_its_kind and entry.kind.is_short_lived and entry.calls < _FEW_CALLS:
        return _eagerly(clock, entry, _SHORT_LIVED, module, args, kwargs)
    if is_new and (of_its_kind or is_given_a_graph(module, args, kwargs)):
        return _compiled(clock, entry, way, module, args, kwargs)
    if is_transforming():
        return torchs_call(module, *args, **kwargs)
    return _watched(clock, entry, way, module, args, kwargs)


def _eagerly(clock: Clock, entry: _Entry, reason: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    row = entry.row_for(module)
    row.losses[row.where, reason], row.passes_messages, clock.is_inside = "", True, True
    row.calls, entry.calls = row.calls + 1, entry.calls + 1
    return torchs_call(module, *args, **kwargs)


def _watched(clock: Clock, entry: _Entry, way: Hashable, module: nn.Module, args: Any, kwargs: Any) -> Any:
    around, clock.probe = clock.probe, (probe := Probe(module))
    push_mode(probe)
    try:
        result = torchs_call(module, *args, **kwargs)
    finally:
        pop_mode(probe)
        clock.probe = around
    entry.decide(way, probe.saw_ids)
    if probe.saw_ids:
        entry.row_for(module).calls += 1
    return result


def _compiled(clock: Clock, entry: _Entry, way: Hashable, module: nn.Module, args: Any, kwargs: Any) -> Any:
    clock.is_inside, compiling = True, clock.seconds[COMPILING]
    if entry.compiler is None:
        before = clock.switch(COMPILING)
        from gnnopt.profiling.job.compiling import JobCompiler

        entry.compiler = JobCompiler(entry.row_for(module), _compares)
        clock.resume(before)
    compiler, row = entry.compiler, entry.compiler.row
    entry.calls, row.calls = entry.calls + 1, row.calls + 1
    try:
        result = compiler.take(module, args, kwargs)
    finally:
        row.seconds += clock.seconds[COMPILING] - compiling
    if compiler.is_decided:
        entry.decide(way, compiler.has_messages)
    clock.switch(clock.phase)
    tally.called.end(clock)
    _note_call(tally.called.count)
    return result
