"""Decides what becomes of each call of a module that no other module answers for.

    torch's own layers                       are called
    a wrapper, or one that passes nothing    is called, and its children are outermost
    one that is given a graph                goes to the compiler
    any other                                is watched for one call, and is then one of the last two

Nothing is put on a module, so copies and checkpoints know nothing of this.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from torch import nn
from torch.optim import optimizer
from torch.utils.data import get_worker_info

from gnnopt.compat import training
from gnnopt.compat.modules import intercept_calls, torchs_call
from gnnopt.compat.state import has_saved_tensor_hooks, is_traced, is_transforming, pop_mode, push_mode
from gnnopt.profiling.job.probe import Probe, is_given_a_graph
from gnnopt.profiling.job.tally import BACKWARD, COMPILING, FORWARD, LOADING, OPTIMISER, Clock, Row, tally

_LAYER_LIBRARIES = ("dgl", "torch_geometric", "gnnopt")
_SHORT_LIVES, _FEW_CALLS = 8, 4
"""Once so many modules of a kind have ended with fewer calls each, on average, a new one must first make that many."""
_SHORT_LIVED = "it is made anew for every few calls, which could not repay finding its plan"
_DYNAMO = "torch.compile has it"


class _Kind:
    """What is known of all modules that are built alike."""

    def __init__(self) -> None:
        self.passes_messages: dict[Hashable, bool] = {}
        """By the way in which one is called."""
        self.ended = self.ended_calls = 0


class _Entry:
    def __init__(self, module: nn.Module) -> None:
        self.kind, self.calls = _kinds.setdefault(_build_of(module), _Kind()), 0
        self.compiled: Any = None
        self.row: Row | None = None
        self._alive = weakref.ref(module, functools.partial(self._end, _entries, id(module)))

    def _end(self, entries: dict[int, "_Entry"], key: int, _: Any) -> None:
        entries.pop(key, None)
        self.kind.ended, self.kind.ended_calls = self.kind.ended + 1, self.kind.ended_calls + self.calls

    def row_for(self, module: nn.Module) -> Row:
        if self.row is None:
            self.row = tally.row(type(module).__name__, _line_of(module))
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
    clock = tally.clock
    if clock.is_inside or (clock.probe and not clock.probe.is_a_driver()):
        return torchs_call(module, *args, **kwargs)
    before = clock.switch(clock.phase if clock.phase in (LOADING, BACKWARD) else FORWARD)
    try:
        if type(module) in _torchs_layers and not vars(module)["_modules"]:
            return torchs_call(module, *args, **kwargs)
        entry, state = _entries.get(id(module)), vars(module)
        way = state.get("training"), type(state.get("forward")), *map(type, args), *kwargs, *map(type, kwargs.values())
        verdict = entry and entry.kind.passes_messages.get(way)
        if verdict is False:
            return torchs_call(module, *args, **kwargs)
        if entry and verdict and entry.compiled:
            return _compiled(clock, entry, way, module, args, kwargs)
        return _decide(clock, way, module, args, kwargs)
    finally:
        clock.is_inside = False
        clock.resume(before)


def _decide(clock: Clock, way: Hashable, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A checkpoint's second run must be like its first, and gnnopt's own work must be given the eager model it asks for.
    if training.is_in_backward() or get_worker_info() or _is_gnnopts(module) or is_traced() or is_transforming():
        clock.is_inside = True
        return torchs_call(module, *args, **kwargs)
    if _home(type(module)).startswith("torch.nn.modules") and next(module.children(), None) is None:
        _torchs_layers.add(type(module))
        return torchs_call(module, *args, **kwargs)
    entry = _entries.get(id(module)) or _entries.setdefault(id(module), _Entry(module))
    kind = entry.kind
    if _home(type(module)).startswith("torch._dynamo"):
        return _eagerly(clock, entry, _DYNAMO, module, args, kwargs)
    if way not in kind.passes_messages and _only_wraps(module):
        kind.passes_messages[way] = False
    if (verdict := kind.passes_messages.get(way)) is False:
        return torchs_call(module, *args, **kwargs)
    if verdict and kind.ended >= _SHORT_LIVES and max(kind.ended_calls / kind.ended, entry.calls) < _FEW_CALLS:
        return _eagerly(clock, entry, _SHORT_LIVED, module, args, kwargs)
    if verdict or has_saved_tensor_hooks() or is_given_a_graph(module, args, kwargs):
        return _compiled(clock, entry, way, module, args, kwargs)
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
    entry.kind.passes_messages[way] = probe.saw_ids
    if probe.saw_ids:
        entry.row_for(module).calls += 1
    return result


def _compiled(clock: Clock, entry: _Entry, way: Hashable, module: nn.Module, args: Any, kwargs: Any) -> Any:
    clock.is_inside, compiling = True, clock.seconds[COMPILING]
    if entry.compiled is None:
        before = clock.switch(COMPILING)
        from gnnopt.profiling.job.compiling import JobCompiler

        entry.compiled = JobCompiler(entry.row_for(module), _compares)
        clock.resume(before)
    compiled, row = entry.compiled, entry.compiled.row
    entry.calls, row.calls = entry.calls + 1, row.calls + 1
    try:
        result = compiled.take(module, args, kwargs)
    finally:
        row.seconds += clock.seconds[COMPILING] - compiling
    if compiled.is_decided:
        entry.kind.passes_messages[way] = compiled.has_messages
    clock.switch(clock.phase)
    tally.called.end(clock)
    _note_call(tally.called.count)
    return result


def _home(x: Any) -> str:
    return getattr(x, "__module__", None) or ""


def _forward_of(module: nn.Module) -> FunctionType | None:
    """TorchScript has none."""
    function = getattr(forward := getattr(module, "forward", None), "__func__", forward)
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__  # type: ignore[union-attr]
    return function if type(function) is FunctionType else None


def _build_of(module: nn.Module) -> Hashable:
    """With no class or code, of which fx and PyG make new ones for each module."""
    parts = ((type(x), _forward_of(x)) for x in module.modules())
    return tuple((_home(kind), kind.__qualname__, forward and forward.__code__.co_code) for kind, forward in parts)


def _package_of(module: nn.Module) -> str | None:
    """The installed package that its forward comes from."""
    forward = _forward_of(module)
    package = (forward.__globals__.get("__name__") or "").partition(".")[0] if forward else None
    return package if forward and (package == "torch" or "-packages" in forward.__code__.co_filename) else None


def _only_wraps(module: nn.Module) -> bool:
    """Whether its own code can pass no message: it is torch's, or a trainer's round layers that the trainer lacks."""
    package, inner = _package_of(module), [_package_of(x) for x in module.modules() if x is not module]
    if package == "torch":
        return not isinstance(module, nn.Sequential) or all(x == "torch" for x in inner)
    if package is None or package in _LAYER_LIBRARIES:
        return False
    has_weights = next(module.parameters(recurse=False), None) is not None
    return type(vars(module).get("forward")) is FunctionType or (None in inner and not has_weights)


def _is_gnnopts(module: nn.Module) -> bool:
    """Whether gnnopt made it, or calls it on the script's behalf."""
    proxies, rewritten = (sys.modules.get(f"gnnopt.runtime.{name}") for name in ("proxies", "rewritten"))
    if isinstance(module, (getattr(proxies, "Proxy", ()), getattr(rewritten, "Rewritten", ()))):
        return True
    frame: Any = sys._getframe(1)
    others = (__package__, "gnnopt.cli", "gnnopt.compat", "gnnopt.models")
    while frame := frame.f_back:
        if (name := frame.f_globals.get("__name__") or "").startswith("gnnopt.") and not name.startswith(others):
            return True
    return False


def _line_of(module: nn.Module) -> str:
    """Of its forward if the user wrote that, else the user's line that calls it."""
    forward = _forward_of(module)
    if forward and _is_users(forward.__code__.co_filename, forward.__globals__):
        return f"{forward.__code__.co_filename}:{forward.__code__.co_firstlineno}"
    frame: Any = sys._getframe(1)
    while frame.f_back and not _is_users(frame.f_code.co_filename, frame.f_globals):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_users(file: str, names: dict[str, Any]) -> bool:
    package = (names.get("__name__") or "").partition(".")[0]
    is_library = "-packages" in file or package in ("torch", *_LAYER_LIBRARIES) or package in sys.stdlib_module_names
    return package == "__main__" or not (is_library or file.startswith("<"))
