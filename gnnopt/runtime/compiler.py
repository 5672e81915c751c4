"""Takes each call through the stretches that were recorded for it, and decides what happens when there is none."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gnnopt.capture.faults import fault, is_fault
from gnnopt.capture.interpreter.script import Call
from gnnopt.capture.interpreter.signals import GiveUp
from gnnopt.capture.location import definition_line, user_line
from gnnopt.capture.recorder import LOCK
from gnnopt.capture.session import ModelRaises, Request, Session, refuse_break
from gnnopt.capture.stretch import Ending, Stretch
from gnnopt.capture.tracer import FAILED, Uninitialised
from gnnopt.capture.value_reads import READS_VALUE
from gnnopt.compat.state import RecomputationDone, is_traced, is_transforming, without_dispatch_modes
from gnnopt.errors import CaptureError, FallbackWarning
from gnnopt.frontends import FrontEnds
from gnnopt.graph import parts
from gnnopt.graph.structure import IdOutOfRange
from gnnopt.ir.ops import CheckFailed
from gnnopt.ir.program import is_tensor, value
from gnnopt.log import logger, showing_progress, timed
from gnnopt.runtime import backends, checking, messages
from gnnopt.runtime.collector import without_full_collections
from gnnopt.runtime.executable import Executable
from gnnopt.runtime.faces import Face, eager_face, make_face, original
from gnnopt.runtime.options import Options
from gnnopt.runtime.recordings import Recordings
from gnnopt.runtime.watch import Watch

_EAGER = "It runs eagerly, and its children are compiled one by one."
_NOT_THE_MODELS = (IdOutOfRange, RecomputationDone, MemoryError, torch.OutOfMemoryError, CaptureError, Warning)
"""Errors that running the model's own code again would not explain any better."""


class _ProgramFailed(GiveUp):
    """Eager would most likely have raised, at some line of the model, whose handlers must then run."""


class Compiler:
    only_runs = True
    """Whether nobody looks into its optimised programs, so that they may come from the cache."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._of_modules: dict[int, dict[int, Recordings]] = {}
        self._watched: dict[int, weakref.ref[nn.Module]] = {}
        self._of_functions: dict[int, Recordings] = {}
        self._reported: set[tuple[str, str]] = set()
        self._checker = (
            checking.Checker(options, lambda x: partial(Compiler(x).run, eager_masks=True))
            if options.check_every
            else None
        )
        self._checkpoint = self.checkpoint

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if part := parts.among(function, args, kwargs):
            return part.run(part, self, function, args, kwargs)
        if is_transforming():
            reason = "a torch.func transform or forward-mode differentiation is active"
            self.fall_back(user_line(), reason, "The model runs as torch has it.")
            return self._run_plainly(function, args, kwargs)
        if is_traced():
            self.warn(user_line(), "one of torch's tracers is active", "It records the model's own code.")
            return self._run_plainly(function, args, kwargs)
        if self._checker and self._checker.is_due():
            return self._checker.run(partial(self.run, eager_masks=True), function, args, kwargs)
        return self.run(function, args, kwargs)

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, eager_masks: bool = False) -> Any:
        recordings, request = self.recordings(function), Request(len(args), tuple(kwargs))
        call, path = Call([function, *args, *kwargs.values()]), []
        call.eager_masks = eager_masks
        choices = recordings.roots.get(request, ())
        again: GiveUp | None = None
        try:
            while stretch := recordings.find(choices, call):
                if stretch.executable is _PLAIN:
                    return self._run_plainly(function, args, kwargs)
                result = stretch.conclude(call, self._compute(stretch, call))
                if stretch.ending is not Ending.CALLS:
                    return result
                path.append(stretch)
                choices = stretch.following
        except _ProgramFailed as failure:
            del call.values[stretch.script.first_slot :]  # type: ignore[union-attr]
            again = failure
        with (
            messages.devices_explained(function, args, kwargs),
            showing_progress(messages.name_of(function)),
            without_full_collections(),
        ):
            return self._trace(recordings, request, call, path, again)

    def recordings(self, function: Any) -> Recordings:
        """A closure's are its code's, since it may be made anew for each call."""
        owner, table = getattr(function, "__self__", None), self._of_functions
        if isinstance(owner, nn.Module):
            if id(owner) not in self._of_modules:
                self._watched[id(owner)] = weakref.ref(owner, partial(self._of_modules.pop, id(owner)))
            table = self._of_modules.setdefault(id(owner), {})
        key = id(getattr(function, "__code__", type(function)))
        return table.get(key) or table.setdefault(key, Recordings())

    def _compute(self, stretch: Stretch, call: Call) -> Sequence[Any]:
        if stretch.executable is None:
            return ()
        try:
            return self.execute(stretch.executable, call)
        except _NOT_THE_MODELS:
            raise
        except Exception as error:
            if self.options.never_eager and not isinstance(error, CheckFailed):
                raise
            failure = _ProgramFailed("" if isinstance(error, CheckFailed) else fault(error), user_line())
            raise failure from error

    def execute(self, executable: Executable, call: Call) -> Sequence[Any]:
        return executable(call)

    # Capture

    def _trace(
        self, recordings: Recordings, request: Request, call: Call, path: list[Stretch], cause: GiveUp | None
    ) -> Any:
        function, *given = call.values[: 1 + request.positional + len(request.keywords)]
        args, kwargs = (
            tuple(given[: request.positional]),
            dict(zip(request.keywords, given[request.positional :], strict=True)),
        )
        if not (cause := cause or recordings.gave_up) and (count := recordings.count(path)):
            reason = f"it was captured {count} times, because {recordings.changed} keeps changing"
            cause = GiveUp(
                f"{reason}. Use it only in arithmetic with tensors, or outside the model", definition_line(function)
            )
        first_new = len(path)
        while path or not cause:
            why = f"{recordings.changed} has changed" if recordings.captures > 1 or path else "this is its first call"
            logger.info("capturing %s: %s", messages.name_of(function), why if not cause else cause.reason)
            step = partial(self._run_new, recordings, call, path)
            session = Session(request, call, path, step, FrontEnds, self._checkpoint, recordings.numbers, not cause)
            try:
                with timed("capture"):
                    last = session.trace()
                cause = cause or session.gave_up
                if not path and not self.options.never_eager and not _passes_messages(last):
                    last.executable = _PLAIN
                    recordings.add(request, [last], 0)
                    return self._run_plainly(function, args, kwargs)
                self._compile(recordings, last, call, path)
                outputs = self._compute(last, call)
            except Uninitialised:
                recordings.captures -= 1
                return self._run_eagerly(function, args, kwargs)
            except ModelRaises as raised:
                recordings.captures -= 1
                if raised.args[0] is not None:
                    raise raised.args[0] from None
                cause = GiveUp(fault("it met an error that the model does not raise"), definition_line(function))
                continue
            except GiveUp as stop:
                if path and cause:
                    raise CaptureError(f"{stop.where}: {fault(stop.reason)}") from stop.__cause__
                cause = stop
                del call.values[session.settled :]
                continue
            if cause:
                self._gave_up(recordings, cause, recordings.passes_messages and last.ending is Ending.RETURNS)
            elif last.ending is Ending.RETURNS or not any(x.stop and x.stop.reason.startswith(FAILED) for x in path):
                recordings.add(request, [*path, last], first_new)
            else:
                recordings.captures, recordings.branches = (
                    max(n - 1, 0) for n in (recordings.captures, recordings.branches)
                )
            with messages.explained(args, kwargs):
                return last.conclude(call, outputs)
        return self._after_giving_up(recordings, cause, function, args, kwargs)

    def _compile(self, recordings: Recordings, stretch: Stretch, call: Call, path: list[Stretch]) -> None:
        if (trace := stretch.trace) is None:
            return
        recordings.passes_messages |= _passes_messages(stretch)
        tensors = [value(node) for node in trace.program.graph.nodes if is_tensor(node) and trace.program.rows(node)]
        with LOCK, without_dispatch_modes():
            if self.options.rewrite:
                self.options.rewrite(trace.program, call, [x.trace.program for x in path if x.trace])
            backend = self.backend_for(tensors) if trace.program.graphs else None
            is_stored = self.only_runs and not self.options.rewrite
            stretch.executable = Executable(trace, self.options.passes, backend, call, is_stored=is_stored)
        for where, reason in stretch.executable.uncompiled:
            self.fall_back(where, reason, "That part runs in plain torch.")

    def _run_new(
        self, recordings: Recordings, call: Call, path: list[Stretch], stretch: Stretch, is_kept: bool
    ) -> None:
        """A stretch that ends with an opaque call, which is watched in case it passes messages."""
        assert stretch.stop is not None
        if self.options.never_eager and READS_VALUE in stretch.stop.reason:
            raise CaptureError("{1}: {2}. The whole model must be captured for this".format(*stretch.stop))
        self._compile(recordings, stretch, call, path)
        outputs, watch = self._compute(stretch, call), Watch(Compiler.run.__code__)

        def watched(caller: Any, function: Any, args: Any, kwargs: Any) -> Any:
            if function is self._checkpoint:
                return caller(function, args, kwargs)
            return watch.run(caller, function if is_kept else self._delegated(function), args, kwargs)

        stretch.conclude(call, outputs, watched)
        recordings.passes_messages |= watch.saw_messages
        if self.options.inspect:
            self.options.inspect(watch.storages)
        if is_kept:
            logger.info("%s: a call is made outside the compiled code: %s", *stretch.stop[1:])
            self.note_break(*stretch.stop[1:])
            if watch.saw_messages and call.values[-1] is None:
                self.fall_back(*stretch.stop[1:], "The message passing in that call runs eagerly.")

    def whole(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Executable, Call]:
        """For work that needs the whole model as one program, which is not run."""
        if parts.among(function, args, kwargs):
            raise CaptureError(f"{user_line()}: this needs a whole graph, not one rank's shard")
        recordings, request = self.recordings(function), Request(len(args), tuple(kwargs))
        call = Call([function, *args, *kwargs.values()])

        if not (last := recordings.find([x for x in recordings.roots.get(request, ()) if x.stop is None], call)):
            try:
                last = Session(request, call, [], refuse_break, FrontEnds, self._checkpoint, recordings.numbers).trace()
            except (GiveUp, ModelRaises, Uninitialised) as stop:
                if not isinstance(stop, GiveUp) or stop.reason.startswith(FAILED):
                    with messages.explained(args, kwargs):
                        function(*args, **kwargs)
                cause = (
                    stop
                    if isinstance(stop, GiveUp)
                    else GiveUp("it has not been initialised", definition_line(function))
                )
                raise CaptureError(
                    f"{cause.where}: {cause.reason}. The whole model must be captured for this"
                ) from None
            if _passes_messages(last):
                self._compile(recordings, last, call, [])
                recordings.add(request, [last], 0)
        if not _passes_messages(last):
            raise CaptureError(f"{definition_line(function)}: it passes no message")
        return last.executable, call

    def backend_for(self, tensors: list[Tensor]) -> backends.Backend | None:
        try:
            device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
            return backends.select(self.options.backend, device)
        except backends.NoKernels as error:
            reason, cure = error.args
            self.warn("gnnopt", reason, f"The model runs in plain torch, slowly.{cure}")
            return None

    # Eager execution

    def checkpoint(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Backward calls the function again, and it is compiled by itself."""
        if isinstance(function, nn.Module):
            return checkpoint(make_face(Face, original(function), self.run), *args, **kwargs)
        return checkpoint(lambda *xs, **named: self.run(function, xs, named), *args, **kwargs)

    def _delegated(self, function: Any) -> Any:
        """The same function, calling compiled children."""
        if isinstance(function, nn.Module):
            return eager_face(function, self.run)
        if isinstance(function, MethodType) and isinstance(function.__self__, nn.Module):
            return MethodType(function.__func__, eager_face(function.__self__, self.run))
        return function

    def _run_plainly(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.options.never_eager:
            raise CaptureError(f"{user_line()}: this module runs only as a compiled program")
        return function(*args, **kwargs)

    def _run_eagerly(self, function: Any, args: Any, kwargs: Any) -> Any:
        with messages.explained(args, kwargs):
            if self.options.never_eager:
                function(*args, **kwargs)  # Only to raise the model's own error.
            return self._run_plainly(self._delegated(function), args, kwargs)

    def _after_giving_up(self, recordings: Recordings, cause: GiveUp, function: Any, args: Any, kwargs: Any) -> Any:
        if cause is recordings.gave_up:
            return self._run_eagerly(function, args, kwargs)
        if self.options.never_eager:
            with messages.explained(args, kwargs):
                function(*args, **kwargs)
            raise CaptureError(f"{cause.where}: {cause.reason}. The whole model must be captured for this")
        # If this raises, the fault is in the call, and eager's own error says so best.
        watch = Watch(Compiler.run.__code__)
        result = watch.run(self._run_eagerly, function, args, kwargs)
        self._gave_up(recordings, cause, recordings.passes_messages or watch.saw_messages or is_fault(cause.reason))
        return result

    def _gave_up(self, recordings: Recordings, cause: GiveUp, is_loss: bool) -> None:
        # An operator that raises inside a `try` is no fault, and may not raise next time.
        if isinstance(cause, _ProgramFailed) and (not cause.reason or messages.is_torchs(cause.__cause__)):
            return
        if is_loss:
            self.fall_back(cause.where, cause.reason, _EAGER)
        if is_loss or not isinstance(cause, _ProgramFailed):
            recordings.give_up(cause)

    # Messages

    def note_break(self, where: str, reason: str) -> None:
        """For a report."""

    def fall_back(self, where: str, reason: str, consequence: str) -> None:
        if self.options.strict:
            raise CaptureError(f"{where}: {reason}. Without strict=True: {consequence[0].lower()}{consequence[1:]}")
        self.warn(where, reason, consequence)

    def warn(self, where: str, reason: str, consequence: str) -> None:
        # A fault, or a tracer, is one cause at however many lines it is met.
        cause = "" if is_fault(reason) or reason.endswith("is active") else where, reason
        if cause not in self._reported:
            self._reported.add(cause)
            file, _, line = where.rpartition(":")
            place = (file, int(line)) if line.isdigit() else (where, 0)
            warnings.warn_explicit(
                f"{where}: {reason}. {consequence}{messages.remedy(reason)}", FallbackWarning, *place
            )


_PLAIN = object()
"""In place of an executable: the function passes no message, and is simply called."""


def _passes_messages(stretch: Stretch) -> bool:
    return stretch.trace is not None and bool(stretch.trace.program.graphs or stretch.trace.uncompiled)
