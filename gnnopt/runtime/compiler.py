"""Decides, for each call of each module, between a stored program, a new capture and eager execution."""

import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gnnopt.capture.guards import Call, Guards
from gnnopt.capture.location import forward_line, user_line
from gnnopt.capture.modes import unsupported_mode
from gnnopt.capture.snapshot import Snapshot
from gnnopt.capture.trace import Failure, capture
from gnnopt.compat.state import is_autocast_on, without_dispatch_modes
from gnnopt.errors import CaptureError, FallbackWarning
from gnnopt.frontends import FRONT_ENDS
from gnnopt.ir.ops import CheckFailed
from gnnopt.ir.program import Program
from gnnopt.log import logger, timed
from gnnopt.passes import PASSES
from gnnopt.runtime import backends
from gnnopt.runtime.executable import Executable
from gnnopt.runtime.faces import eager_face
from gnnopt.runtime.watch import Watch

MAX_CAPTURES = 16

_capture_lock = threading.RLock()


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    strict: bool = False
    passes: tuple[str, ...] = PASSES
    rewrite: Callable[[Program, Call], None] | None = None
    """Changes what a captured program computes."""
    never_eager: bool = False
    """Whether the module's own code would give the wrong answer."""

    @classmethod
    def checked(cls, backend: str, strict: bool, passes: Iterable[str] | None) -> "Options":
        backends.check_name(backend)
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, not {strict!r}")
        if isinstance(passes, str) or not isinstance(passes, Iterable | None):
            raise TypeError(f"passes must be a collection of names such as ('fuse',), not {passes!r}")
        passes = PASSES if passes is None else tuple(passes)
        if unknown := [name for name in passes if name not in PASSES]:
            raise ValueError(f"unknown pass {unknown[0]!r} in passes; choose from {', '.join(PASSES)}")
        return cls(backend, strict, passes)


Outcome = Executable | Failure


class _Captures:
    """One module's outcomes so far."""

    def __init__(self) -> None:
        self.history: list[Outcome] = []
        self._by_key: dict[Any, list[Outcome]] = {}
        self._named: list[Any] = []
        """The objects whose ids are in the keys."""
        self._integers: list[int] | None = None
        self.varying: set[int] = set()
        """The positions of the integer arguments that have changed from one capture to another."""

    def find(self, key: Any, call: Call) -> Outcome | None:
        return next((outcome for outcome in self._by_key.get(key, ()) if outcome.guards.hold(call)), None)

    def why_new(self, key: Any) -> str:
        if key in self._by_key:
            return "a size or a fact about the graph has changed"
        return "a setting, type or width has changed" if self.history else "this is its first call"

    def note_integers(self, integers: list[int]) -> None:
        self.varying.update(i for i, (a, b) in enumerate(zip(self._integers or (), integers, strict=False)) if a != b)
        self._integers = integers

    def add(self, key: Any, outcome: Outcome, snapshot: Snapshot) -> None:
        if len(self.history) <= MAX_CAPTURES:
            self.history.append(outcome)
            self._by_key.setdefault(key, []).append(outcome)
            self._named += snapshot.opaque


def _key(snapshot: Snapshot) -> tuple[Any, ...]:
    devices = ("cpu", "cuda") if is_autocast_on() else ()
    autocast = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in devices]
    return snapshot.key, torch.is_grad_enabled(), torch.get_default_dtype(), *autocast


class Compiler:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._captures: WeakKeyDictionary[nn.Module, _Captures] = WeakKeyDictionary()
        self._reported: set[tuple[str, str]] = set()

    def run_model(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.options.never_eager:
            return self._run_compiled(model, args, kwargs, Snapshot(model, args, kwargs))
        try:
            return self.execute(*self.executable_for(model, args, kwargs))
        except CheckFailed:
            model(*args, **kwargs)  # Raises the model's own error.
            raise

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call the forward of a child whose parent runs eagerly."""
        snapshot = Snapshot(module, args, kwargs)
        if not snapshot.has_structure:
            return self._run_eagerly(module, args, kwargs)
        return self._run_compiled(module, args, kwargs, snapshot)

    def _run_compiled(self, module: nn.Module, args: Any, kwargs: Any, snapshot: Snapshot) -> Any:
        if reason := unsupported_mode():
            self.fall_back(user_line(), reason)
        # A lazy module takes its shapes from one eager call.
        if reason or snapshot.is_lazy:
            return self._run_eagerly(module, args, kwargs)
        call = Call(snapshot)
        outcome = self._outcome(module, args, kwargs, call)
        if isinstance(outcome, Failure) and outcome.error is not None:
            result = self._run_after_error(module, args, kwargs, call)
            self._captures[module].add(_key(snapshot), replace(outcome, error=None), snapshot)
            self.fall_back(outcome.where, outcome.reason)
            return result
        if isinstance(outcome, Failure):
            return self._run_after_failure(module, args, kwargs, outcome)
        for where, reason in outcome.uncompiled:
            self.fall_back(where, reason, "That operator runs in plain torch.")
        try:
            return self.execute(outcome, call)
        except CheckFailed:
            pass
        return self._run_eagerly(module, args, kwargs)

    def _outcome(self, module: nn.Module, args: Any, kwargs: Any, call: Call) -> Outcome:
        key = _key(call.snapshot)
        captures = self._captures.get(module) or self._captures.setdefault(module, _Captures())
        if (outcome := captures.find(key, call)) is None:
            logger.info("capturing %s: %s", type(module).__name__, captures.why_new(key))
            outcome = self._capture(module, args, kwargs, call, captures)
            if isinstance(outcome, Executable) or outcome.error is None:
                captures.add(key, outcome, call.snapshot)
        return outcome

    def executable_for(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Executable, Call]:
        """For work that needs the whole model as one program."""
        outcome = self._outcome(module, args, kwargs, call := Call(Snapshot(module, args, kwargs)))
        if isinstance(outcome, Failure):
            if outcome.error is not None:
                self._run_after_error(module, args, kwargs, call)
            raise CaptureError(f"{outcome.where}: {outcome.reason}. The whole model must be captured for this")
        for where, reason in outcome.uncompiled:
            self.warn(where, reason, "That operator runs in plain torch.")
        return outcome, call

    def execute(self, executable: Executable, call: Call) -> Any:
        return executable(call)

    def _capture(self, module: nn.Module, args: Any, kwargs: Any, call: Call, captures: _Captures) -> Outcome:
        if len(captures.history) >= MAX_CAPTURES:
            if isinstance(last := captures.history[-1], Failure):
                return last
            reason = f"it was captured {MAX_CAPTURES} times: an attribute, argument or fixed size keeps changing"
            return Failure(forward_line(module), reason, Guards(), may_pass_no_message=True)
        device = backends.common_device(x for x in call.snapshot.leaves if isinstance(x, Tensor))
        backend = self._backend(device)
        captures.note_integers(call.snapshot.integers)
        # The caller's dispatch modes, such as a FLOP counter, are for real operators only.
        with _capture_lock, without_dispatch_modes():
            with timed("capture"):
                trace = capture(FRONT_ENDS, module, args, kwargs, call, device, captures.varying)
            if isinstance(trace, Failure):
                return trace
            if self.options.rewrite:
                self.options.rewrite(trace.program, call)
            return Executable(trace, self.options.passes, backend)

    def _run_after_failure(self, module: nn.Module, args: Any, kwargs: Any, failure: Failure) -> Any:
        if not failure.may_pass_no_message:
            if not failure.passes_no_message:
                self.fall_back(failure.where, failure.reason)
            return self._run_eagerly(module, args, kwargs)
        with Watch(Compiler._run_compiled.__code__) as watch:
            result = self._run_eagerly(module, args, kwargs)
        failure.may_pass_no_message, failure.passes_no_message = False, not watch.saw_messages
        if watch.saw_messages:
            self.fall_back(failure.where, failure.reason)
        return result

    def _run_after_error(self, module: nn.Module, args: Any, kwargs: Any, call: Call) -> Any:
        """The trace raised. If eager execution raises too, the fault is in the call and its own error says so best."""
        try:
            return self._run_eagerly(module, args, kwargs)
        except Exception as fault:
            if not hasattr(fault, "__notes__"):
                structures = [edges for topology in call.topologies for edges in topology.structures]
                given = [f"a graph of {g.counts['src']} nodes and {g.num_edges} edges" for g in structures]
                given += [
                    f"a tensor of {x.shape[axis]} {'columns' if axis else 'rows'}" for x, axis in call.snapshot.batched
                ]
                fault.add_note(f"The module was given {', '.join(given)}.")
            raise

    def _run_eagerly(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run the module's own code as it is, and give each child its chance."""
        if self.options.never_eager:
            return module(*args, **kwargs)  # Only to raise the model's own error.
        forward = vars(module).get("forward")
        return (
            forward(*args, **kwargs) if forward else type(module).forward(eager_face(module, self.run), *args, **kwargs)
        )

    def _backend(self, device: torch.device) -> backends.Backend | None:
        try:
            return backends.select(self.options.backend, device)
        except backends.NoKernels as error:
            reason, cure = error.args
            self.warn("gnnopt", reason, f"The model runs in plain torch, slowly.{cure}")
            return None

    def fall_back(self, where: str, reason: str, consequence: str = "This module runs eagerly.") -> None:
        if self.options.strict:
            raise CaptureError(f"{where}: {reason}. Without strict=True: {consequence.lower()}")
        self.warn(where, reason, consequence)

    def warn(self, where: str, reason: str, consequence: str) -> None:
        if (where, reason) not in self._reported:
            self._reported.add((where, reason))
            file, _, line = where.rpartition(":")
            place = (file, int(line)) if line.isdigit() else (where, 0)
            warnings.warn_explicit(f"{where}: {reason}. {consequence}", FallbackWarning, *place)
