"""Takes each call through the stretches that were recorded for it, and decides what happens when there is none."""

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gnnopt.capture.interpreter.signals import GiveUp
from gnnopt.capture.lessons import History
from gnnopt.capture.location import definition_line, user_line
from gnnopt.capture.problems import Fault, OperatorRaised, OverBudget, Problem, ProgramRaised, ReadsValue, Traced, fault
from gnnopt.capture.recorder import LOCK
from gnnopt.capture.session import ModelRaises, Request, Session, refuse_break
from gnnopt.capture.tracer import Uninitialised
from gnnopt.compat.state import (
    RecomputationDone,
    has_saved_tensor_hooks,
    is_traced,
    is_transforming,
    recomputing_to_the_end,
    without_dispatch_modes,
)
from gnnopt.errors import CaptureError, FallbackWarning
from gnnopt.frontends import FrontEnds
from gnnopt.graph import parts
from gnnopt.graph.structure import IdOutOfRange
from gnnopt.ir.ops import CheckFailed
from gnnopt.ir.program import is_tensor, value
from gnnopt.log import logger, showing_progress, timed
from gnnopt.plan.plan import Ending, Plan
from gnnopt.plan.terms import Call
from gnnopt.runtime import backends, checking, messages
from gnnopt.runtime.collector import without_full_collections
from gnnopt.runtime.executable import Executable
from gnnopt.runtime.faces import Face, make_face, original
from gnnopt.runtime.options import Options
from gnnopt.runtime.python import InPython, as_held
from gnnopt.runtime.recordings import Recordings
from gnnopt.runtime.store import NotStored, Store
from gnnopt.runtime.watch import Watch

_IN_PYTHON = "It runs eagerly, and its children are compiled one by one."
_NOT_THE_MODELS = (
    IdOutOfRange,
    NotStored,
    RecomputationDone,
    MemoryError,
    torch.OutOfMemoryError,
    CaptureError,
    Warning,
)
"""Errors that running the model's own code again would not explain any better."""
_STRICT_PATIENCE = 8
"""Whoever asks for `strict` would sooner wait."""


class _Job(NamedTuple):
    """One call, and how far it has come."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    recordings: Recordings
    request: Request
    call: Call
    path: list[Plan]


class Compiler:
    only_runs = True
    """Whether nobody looks into its programs, so that plans may come from the cache."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.held: Callable[[], nn.Module | None] = lambda: None
        """The compiled module."""
        self.originals: dict[int, nn.Module] = {}
        """By the id of a copy, the module whose recordings serve it."""
        self._of_modules: dict[int, dict[int, Recordings]] = {}
        self._watched: dict[int, weakref.ref[nn.Module]] = {}
        self._of_functions: dict[int, Recordings] = {}
        self._over_budget: dict[CodeType, OverBudget] = {}
        self._passes_messages = False
        self._reported: set[tuple[str, str]] = set()
        self._checker = checking.Checker(options, Compiler) if options.check_every else None
        self._checkpoint = self.checkpoint
        is_stored = self.only_runs and not (options.rewrite or options.inspect or options.check_every)
        self._store = Store(options, self.backend_on, self._checkpoint) if is_stored else None

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if part := parts.among(function, args, kwargs):
            return part.run(part, self, function, args, kwargs)
        if is_transforming():
            problem = Traced("a torch.func transform or forward-mode differentiation is active", user_line())
            self.fall_back(problem, "The model runs as torch has it.")
            return self._run_plainly(function, args, kwargs)
        if is_traced():
            self.warn(Traced("one of torch's tracers is active", user_line()), "It records the model's own code.")
            return self._run_plainly(function, args, kwargs)
        if self._checker and self._checker.is_due():
            return self._checker.run(partial(self.run, eager_masks=True), function, args, kwargs)
        return self.run(function, args, kwargs)

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, eager_masks: bool = False) -> Any:
        recordings, request = self.recordings(function), Request(len(args), tuple(kwargs))
        call, path, problem = Call([function, *args, *kwargs.values()]), [], None
        call.eager_masks = eager_masks
        choices = recordings.roots.get(request, ())
        while plan := recordings.find(choices, call) or self._stored(recordings, request, call, path):
            try:
                outputs = self._compute(plan, call)
            except (GiveUp, NotStored) as failure:
                del call.values[plan.checks.first_slot :]
                if isinstance(failure, GiveUp):
                    problem = failure.problem
                    break
                choices = recordings.choices(request, path)
                choices[:] = [x for x in choices if x is not plan]
                continue
            if plan.ending is not Ending.CALLS:
                recordings.served += 1
                return self._run_as_held(function, args, kwargs) if plan.is_plain else plan.conclude(call, outputs)
            plan.conclude(call, outputs, self._in_python(call, watched=False) if _is_left_to_python(plan) else None)
            path.append(plan)
            choices = plan.following
        job = _Job(function, args, kwargs, recordings, request, call, path)
        if recordings.gave_up and not path and not problem and recordings.refusal(path, ""):
            return self._run_in_python(job, self._in_python(call, watched=False))
        with messages.devices_explained(function, args, kwargs):
            return self._capture(job, problem)

    def recordings(self, function: Any) -> Recordings:
        """A closure's are its code's, since it may be made anew for each call."""
        owner, table = getattr(function, "__self__", None), self._of_functions
        if isinstance(owner, nn.Module):
            owner = self.originals.get(id(owner), owner)
            if id(owner) not in self._of_modules:
                self._watched[id(owner)] = weakref.ref(owner, partial(self._of_modules.pop, id(owner)))
            table = self._of_modules.setdefault(id(owner), {})
        if (key := id(getattr(function, "__code__", type(function)))) not in table:
            patience = math.inf if self.options.never_eager else _STRICT_PATIENCE if self.options.strict else 1
            table.setdefault(key, Recordings(History(patience, self._over_budget)))
        return table[key]

    def _stored(self, recordings: Recordings, request: Request, call: Call, path: list[Plan]) -> Plan | None:
        if not self._store or call.eager_masks or recordings.gave_up or recordings.is_full(path):
            return None
        with without_full_collections():
            plans = iter(partial(self._store.find, request, call, path, recordings.stored), None)
            plan = next((x for x in plans if not x.checks.miss(call)), None)
        if plan:
            logger.info("found a plan for %s in the cache", messages.name_of(call.values[0]))
            recordings.add(request, [*path, plan], len(path))
            self._note(recordings, plan)
        return plan

    def _note(self, recordings: Recordings, plan: Plan) -> None:
        recordings.passes_messages |= plan.passes_messages
        self._passes_messages |= plan.passes_messages
        for problem, consequence in plan.losses:
            self.fall_back(problem, consequence)

    def _compute(self, stretch: Plan, call: Call) -> Sequence[Any]:
        if stretch.programs is None:
            return ()
        try:
            if not (stretch.saves_after_writing and has_saved_tensor_hooks()):
                return self.execute(stretch.programs, call)
            with recomputing_to_the_end() as signals:
                outputs = self.execute(stretch.programs, call)
            if signals:
                stretch.writes.run(call, outputs)
                raise signals[0]
            return outputs
        except _NOT_THE_MODELS:
            raise
        except Exception as error:
            if self.options.never_eager and not isinstance(error, CheckFailed):
                raise
            is_the_models = isinstance(error, CheckFailed) or messages.is_torchs(error)
            problem = ProgramRaised("an operator raises") if is_the_models else fault(error)
            raise GiveUp(problem.at(user_line())) from error

    def execute(self, executable: Any, call: Call) -> Sequence[Any]:
        return executable(call)

    # Capture

    def _capture(self, job: _Job, problem: Problem | None) -> Any:
        """The rest of the call, from where its path ends. What follows each kind of failure is decided here."""
        recordings, where, python = job.recordings, definition_line(job.function), self._in_python(job.call)
        problem = problem or recordings.refusal(job.path, where)
        # Once an opaque call has been made, only the interpreter can go on.
        while job.path or not problem:
            step = partial(self._run_new, job, python)
            session = Session(job.request, job.call, job.path, step, FrontEnds, self._checkpoint, recordings.history)
            session.in_python, session.is_recording = python, not problem
            try:
                last, outputs = self._record(job, session)
            except Uninitialised:
                if self.options.never_eager:
                    return self._run_in_python(job, python)
                # The next call is captured whole, so no child is now. A method such as `fit` may never have a next
                # call, and is given the compiled module as `self`.
                run = self._run_plainly if getattr(job.function, "__name__", "") == "forward" else self._run_as_held
                with messages.explained(job.args, job.kwargs):
                    return run(job.function, job.args, job.kwargs)
            except ModelRaises as raised:
                if raised.args[0] is not None:
                    raise raised.args[0] from None
                problem = fault("it met an error that the model does not raise", where)
            except GiveUp as stop:
                if job.path and not session.is_recording:
                    raise CaptureError(str(fault(stop.problem))) from stop.__cause__
                problem = stop.problem
                del job.call.values[session.settled :]
            else:
                if last.is_plain:
                    return self._run_as_held(job.function, job.args, job.kwargs)
                if problem := problem or session.gave_up:
                    self._give_up(recordings, problem, python, may_retry=session.may_retry)
                with messages.explained(job.args, job.kwargs):
                    return last.conclude(job.call, outputs)
        if self.options.never_eager:
            with messages.explained(job.args, job.kwargs):
                job.function(*job.args, **job.kwargs)  # Only to raise the model's own error.
            raise CaptureError(f"{problem}. The whole model must be captured for this")
        # If this raises, the fault is in the call, and eager's own error says so best.
        result = self._run_in_python(job, python)
        self._give_up(recordings, problem, python)
        return result

    def _record(self, job: _Job, session: Session) -> tuple[Plan, Sequence[Any]]:
        """The last stretch, and what its program gives."""
        first_new, recordings, name = len(job.path), job.recordings, messages.name_of(job.function)
        if session.is_recording:
            why = f"{recordings.change.what} has changed" if recordings.captures else "this is its first call"
            logger.info("capturing %s: %s", name, why)
        outputs: Sequence[Any] = ()
        with showing_progress(name), without_full_collections():
            with timed("capture"):
                last = session.trace()
            if not job.path and not self.options.never_eager and not last.passes_messages:
                last.is_plain = True
            else:
                self._compile(recordings, last, job.call, job.path)
                outputs = self._compute(last, job.call)
        # A call that is at fault says nothing about the next.
        is_faulty = any(x.stop and isinstance(x.stop.problem, OperatorRaised) for x in job.path)
        if session.is_recording and (last.ending is Ending.RETURNS or not is_faulty):
            recordings.add(job.request, plans := [*job.path, last], first_new)
            for i in range(first_new, len(plans)) if self._store and not job.call.eager_masks else ():
                with timed("store"), without_full_collections():
                    recordings.stored |= {self._store.keep(job.request, job.function, plans[:i], plans[i]) or ""}
        return last, outputs

    def _compile(self, recordings: Recordings, stretch: Plan, call: Call, path: list[Plan]) -> None:
        if (trace := stretch.trace) is None:
            return
        tensors = [value(node) for node in trace.program.graph.nodes if is_tensor(node) and trace.program.rows(node)]
        with LOCK, without_dispatch_modes():
            if self.options.rewrite:
                self.options.rewrite(trace.program, call, [x.trace.program for x in path if x.trace])
            stretch.device = device_of(tensors) if trace.program.graphs else None
            backend = self.backend_on(stretch.device) if stretch.device else None
            stretch.programs = programs = Executable(
                trace, self.options.passes, backend, call, is_stored=bool(self._store)
            )
        stretch.losses = [(problem, "That part runs in plain torch.") for problem in programs.uncompiled]
        self._note(recordings, stretch)

    def _run_new(self, job: _Job, python: InPython, stretch: Plan, is_kept: bool) -> None:
        """A stretch that ends with an opaque call, which is watched in case it passes messages."""
        assert stretch.stop is not None
        problem, call = stretch.stop.problem, job.call
        if self.options.never_eager and isinstance(problem, ReadsValue):
            raise CaptureError(f"{problem}. The whole model must be captured for this")
        self._compile(job.recordings, stretch, call, job.path)
        outputs = self._compute(stretch, call)
        if not is_kept:
            return stretch.conclude(call, outputs, python)
        watch = Watch(Compiler.run.__code__, notes_storages=bool(self.options.inspect))

        def watched(caller: Any, function: Any, args: Any, kwargs: Any) -> Any:
            if function is self._checkpoint:
                return caller(function, args, kwargs)
            around = InPython(self._run_for(call), self.held, watch) if _is_left_to_python(stretch) else watch.run
            return around(caller, function, args, kwargs)

        stretch.conclude(call, outputs, watched)
        job.recordings.passes_messages |= watch.saw_messages
        if self.options.inspect:
            self.options.inspect(watch.storages)
        logger.info("%s: a call is made outside the compiled code: %s", problem.where, problem.reason)
        self.note_break(problem)
        if watch.saw_messages and call.values[-1] is None:
            stretch.losses.append(loss := (problem, "The message passing in that call runs eagerly."))
            self.fall_back(*loss)
        elif _is_left_to_python(stretch) and self._warn_of_budget(problem, watch) and not self.options.strict:
            stretch.losses.append((problem, _IN_PYTHON))

    def whole(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Executable, Call]:
        """For work that needs the whole model as one program, which is not run."""
        if parts.among(function, args, kwargs):
            raise CaptureError(f"{user_line()}: this needs a whole graph, not one rank's shard")
        recordings, request = self.recordings(function), Request(len(args), tuple(kwargs))
        call = Call([function, *args, *kwargs.values()])

        if not (
            last := recordings.find([x for x in recordings.roots.get(request, ()) if x.trace and not x.stop], call)
        ):
            history = replace(recordings.history, patience=math.inf, in_python={})
            try:
                last = Session(request, call, [], refuse_break, FrontEnds, self._checkpoint, history).trace()
            except (GiveUp, ModelRaises, Uninitialised) as stop:
                lazy = Problem("it has not been initialised", definition_line(function))
                problem = stop.problem if isinstance(stop, GiveUp) else lazy
                if problem is lazy or isinstance(problem, OperatorRaised):
                    with messages.explained(args, kwargs):
                        function(*args, **kwargs)
                raise CaptureError(f"{problem}. The whole model must be captured for this") from None
            if last.passes_messages:
                self._compile(recordings, last, call, [])
                recordings.add(request, [last], 0)
        if not last.passes_messages:
            raise CaptureError(f"{definition_line(function)}: it passes no message")
        assert isinstance(last.programs, Executable)
        return last.programs, call

    def backend_on(self, device: torch.device) -> backends.Backend | None:
        try:
            return backends.select(self.options.backend, device)
        except backends.NoKernels as error:
            reason, cure = error.args
            self.warn(Problem(reason, "gnnopt", cure.strip()), "The model runs in plain torch, slowly.")
            return None

    # Eager execution

    def checkpoint(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Backward calls the function again, and it is compiled by itself."""
        if isinstance(function, nn.Module):
            return checkpoint(make_face(Face, original(function), self.run), *args, **kwargs)
        return checkpoint(lambda *xs, **named: self.run(function, xs, named), *args, **kwargs)

    def _run_for(self, call: Call) -> Callable[..., Any]:
        return partial(self.run, eager_masks=True) if call.eager_masks else self.run

    def _in_python(self, call: Call, *, watched: bool = True) -> InPython:
        return InPython(self._run_for(call), self.held, Watch(Compiler.run.__code__) if watched else None)

    def _run_plainly(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.options.never_eager:
            raise CaptureError(f"{user_line()}: this module runs only as a compiled program")
        return function(*args, **kwargs)

    def _run_as_held(self, function: Any, args: Any, kwargs: Any) -> Any:
        return original(as_held(function, self.held())(*args, **kwargs))

    def _run_in_python(self, job: _Job, python: InPython) -> Any:
        with messages.explained(job.args, job.kwargs):
            if self.options.never_eager:
                job.function(*job.args, **job.kwargs)  # Only to raise the model's own error.
            return python(self._run_plainly, job.function, job.args, job.kwargs)

    def _give_up(self, recordings: Recordings, problem: Problem, python: InPython, *, may_retry: bool = False) -> None:
        """Once the call has run as Python."""
        if isinstance(problem, ProgramRaised):
            return  # Inside a `try` that is no fault, and it may not happen next time.
        recordings.forget_breaks()
        if not may_retry:
            recordings.gave_up = problem
        if isinstance(problem, OverBudget) and not python.saw_messages:
            self.note_break(problem)
            self._warn_of_budget(problem, python.watch)
        elif recordings.passes_messages or python.saw_messages or isinstance(problem, Fault):
            self.fall_back(problem, _IN_PYTHON)

    def _warn_of_budget(self, problem: Problem, watch: Watch | None) -> bool:
        """No message passing runs eagerly, but nothing is fused between the children that do it."""
        if is_loss := bool(watch and watch.children and self._passes_messages and self.only_runs):
            self.warn(problem, _IN_PYTHON)
        return is_loss

    # Messages

    def note_break(self, problem: Problem) -> None:
        """For a report."""

    def fall_back(self, problem: Problem, consequence: str) -> None:
        if self.options.strict:
            raise CaptureError(f"{problem}. Without strict=True: {consequence[0].lower()}{consequence[1:]}")
        self.warn(problem, consequence)

    def warn(self, problem: Problem, consequence: str) -> None:
        # A fault, or a tracer, is one cause at however many lines it is met.
        cause = "" if isinstance(problem, Fault | Traced) else problem.where, problem.reason
        if cause not in self._reported:
            self._reported.add(cause)
            file, _, line = problem.where.rpartition(":")
            place = (file, int(line)) if line.isdigit() else (problem.where, 0)
            warnings.warn_explicit(f"{problem}. {consequence} {problem.cure}".strip(), FallbackWarning, *place)


def _is_left_to_python(plan: Plan) -> bool:
    """Whether its opaque call is of a function that ran out of budget, whose children are still compiled."""
    return plan.stop is not None and isinstance(plan.stop.problem, OverBudget)


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
