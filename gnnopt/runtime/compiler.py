"""Takes each call through the plans made for it, here or in the cache. `job.py` has what happens without one.

What makes plans is slow to import, so that waits until one is missing.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gnnopt.capture.interpreter.signals import GiveUp
from gnnopt.capture.lessons import History
from gnnopt.capture.location import definition_line, user_line
from gnnopt.capture.problems import Fault, OperatorRaised, OverBudget, Problem, ProgramRaised, Traced, fault
from gnnopt.compat.state import (
    RecomputationDone,
    has_saved_tensor_hooks,
    is_traced,
    is_transforming,
    recomputing_to_the_end,
    without_dispatch_modes,
)
from gnnopt.errors import CaptureError, FallbackWarning
from gnnopt.graph import parts
from gnnopt.graph.structure import IdOutOfRange
from gnnopt.ir.ops import CheckFailed, SizeMissed
from gnnopt.ir.program import is_tensor, value
from gnnopt.log import logger
from gnnopt.plan.plan import Ending, Plan, Request
from gnnopt.plan.terms import Call
from gnnopt.runtime import backends, messages, verdicts
from gnnopt.runtime.collector import without_full_collections
from gnnopt.runtime.options import Options
from gnnopt.runtime.proxies import Proxy, make_proxy, original
from gnnopt.runtime.python import InPython, as_held
from gnnopt.runtime.recordings import Recordings
from gnnopt.runtime.store import NotStored, Store
from gnnopt.runtime.watch import Watch

if TYPE_CHECKING:
    from gnnopt.runtime.executable import Executable

_NOT_THE_MODELS = (
    IdOutOfRange,
    NotStored,
    SizeMissed,
    RecomputationDone,
    MemoryError,
    torch.OutOfMemoryError,
    CaptureError,
    Warning,
)
"""Errors that running the model's own code again would not explain any better."""
_STRICT_PATIENCE = 8
"""Whoever asks for `strict` would sooner wait."""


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
        self.passes_messages = False
        self.reported: dict[tuple[str, str], verdicts.Loss] = {}
        self._checker = None
        if options.check_every:
            from gnnopt.runtime.checking import Checker

            self._checker = Checker(options, Compiler)
        self._native = backends.native_on_cpu if options.backend in ("auto", "cpu") else None
        self.nested = self.checkpoint
        """One object, which plans can name."""
        is_stored = self.only_runs and not (options.rewrite or options.inspect or options.check_every)
        self.store = Store(options, self.backend_on, self.nested) if is_stored else None

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if part := parts.among(function, args, kwargs):
            return part.run(part, self, function, args, kwargs)
        if is_transforming():
            problem = Traced("a torch.func transform or forward-mode differentiation is active", user_line())
            self.fall_back(problem, "The model runs as torch has it.")
            return self.run_plainly(function, args, kwargs)
        if is_traced():
            self.warn(Traced("one of torch's tracers is active", user_line()), "It records the model's own code.")
            return self.run_plainly(function, args, kwargs)
        if self._checker and self._checker.is_due():
            return self._checker.run(partial(self.run, eager_masks=True), function, args, kwargs)
        return self.run(function, args, kwargs)

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, eager_masks: bool = False) -> Any:
        recordings, request = self.recordings(function), Request(len(args), tuple(kwargs))
        path: list[Plan] = []
        call, problem = Call([function, *args, *kwargs.values()]), None
        call.eager_masks, call.native = eager_masks, self._native
        choices = recordings.roots.get(request, ())
        while plan := recordings.find(choices, call) or self._stored(recordings, request, call, path):
            try:
                outputs = self.compute(plan, call)
            except (GiveUp, NotStored, SizeMissed) as failure:
                del call.values[plan.checks.first_slot :]
                if isinstance(failure, GiveUp):
                    problem = failure.problem
                    break
                recordings.history.finds_sizes &= not isinstance(failure, SizeMissed)
                choices = recordings.choices(request, path)
                choices[:] = [x for x in choices if x is not plan]
                continue
            if plan.ending is not Ending.CALLS:
                recordings.served += 1
                return self.run_as_held(function, args, kwargs) if plan.is_plain else plan.conclude(call, outputs)
            plan.conclude(call, outputs, self.in_python(call) if plan.is_left_to_python else None)
            path.append(plan)
            choices = plan.following
        if not (path or problem or recordings.has_missed or self.options.never_eager):
            recordings.has_missed = True
            if _is_lazy_forward(function):
                with messages.explained(args, kwargs):
                    return function(*args, **kwargs)
            self._recall(recordings, function, request)
        if recordings.gave_up and not path and not problem and recordings.refusal(path, ""):
            return self.run_in_python(self.in_python(call), function, args, kwargs)
        if self._native and not torch.cuda.is_initialized():
            backends.build_ahead()
        from gnnopt.runtime.job import Job

        with messages.devices_explained(function, args, kwargs):
            return Job(self, function, args, kwargs, recordings, request, call, path).capture(problem)

    def _recall(self, recordings: Recordings, function: Any, request: Request) -> None:
        if self.store and (key := self.store.key(function, request, [])) and (verdict := verdicts.find(key)):
            logger.info("%s was left to Python in an earlier run", messages.name_of(function))
            recordings.gave_up, losses = verdict
            for loss in losses:
                self.warn(*loss)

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
            history = History(patience, self._over_budget, finds_sizes=not self.options.rewrite)
            table.setdefault(key, Recordings(history))
        return table[key]

    def _stored(self, recordings: Recordings, request: Request, call: Call, path: list[Plan]) -> Plan | None:
        if not self.store or call.eager_masks or recordings.gave_up or recordings.is_full(path):
            return None
        with without_full_collections():
            plans = iter(partial(self.store.find, request, call, path, recordings.stored), None)
            plan = next((x for x in plans if not x.checks.miss(call)), None)
        if plan:
            logger.info("found a plan for %s in the cache", messages.name_of(call.values[0]))
            recordings.add(request, [*path, plan], len(path))
            self._note(recordings, plan)
        return plan

    def _note(self, recordings: Recordings, plan: Plan) -> None:
        recordings.passes_messages |= plan.passes_messages
        self.passes_messages |= plan.passes_messages
        for problem, consequence in plan.losses:
            self.fall_back(problem, consequence)

    def compute(self, plan: Plan, call: Call) -> Sequence[Any]:
        if plan.programs is None:
            return ()
        try:
            if not (plan.saves_after_writing and has_saved_tensor_hooks()):
                return self.execute(plan.programs, call)
            with recomputing_to_the_end() as signals:
                outputs = self.execute(plan.programs, call)
            if signals:
                plan.writes.run(call, outputs)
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

    def compile(self, recordings: Recordings, plan: Plan, call: Call, path: list[Plan]) -> None:
        from gnnopt.capture.recorder import LOCK
        from gnnopt.runtime.executable import Executable

        if (trace := plan.trace) is None:
            return
        tensors = [value(node) for node in trace.program.graph.nodes if is_tensor(node) and trace.program.rows(node)]
        with LOCK, without_dispatch_modes():
            if self.options.rewrite:
                self.options.rewrite(trace.program, call, [x.trace.program for x in path if x.trace])
            plan.device = device_of(tensors) if trace.program.graphs else None
            backend = self.backend_on(plan.device) if plan.device else None
            plan.programs = programs = Executable(
                trace,
                self.options.passes,
                backend,
                call,
                tolerance=self.options.tolerance or 0.0,
                is_stored=bool(self.store),
            )
        plan.losses = [(problem, "That part runs in plain torch.") for problem in programs.uncompiled]
        self._note(recordings, plan)

    def whole(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "tuple[Executable, Call]":
        """For work that needs the whole model as one program, which is not run."""
        from gnnopt.capture.session import ModelRaises, Session, refuse_break
        from gnnopt.capture.tracer import Uninitialised
        from gnnopt.frontends import FrontEnds
        from gnnopt.runtime.executable import Executable

        if parts.among(function, args, kwargs):
            raise CaptureError(f"{user_line()}: this needs a whole graph, not one rank's shard")
        recordings, request = self.recordings(function), Request(len(args), tuple(kwargs))
        call = Call([function, *args, *kwargs.values()])

        if not (
            last := recordings.find([x for x in recordings.roots.get(request, ()) if x.trace and not x.stop], call)
        ):
            history = replace(recordings.history, patience=math.inf, in_python={}, finds_sizes=False)
            try:
                last = Session(request, call, [], refuse_break, FrontEnds, self.nested, history).trace()
            except (GiveUp, ModelRaises, Uninitialised) as stop:
                lazy = Problem("it has not been initialised", definition_line(function))
                problem = stop.problem if isinstance(stop, GiveUp) else lazy
                if problem is lazy or isinstance(problem, OperatorRaised):
                    with messages.explained(args, kwargs):
                        function(*args, **kwargs)
                raise CaptureError(f"{problem}. The whole model must be captured for this") from None
            if last.passes_messages:
                self.compile(recordings, last, call, [])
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
            return checkpoint(make_proxy(Proxy, original(function), self.run), *args, **kwargs)
        return checkpoint(lambda *xs, **named: self.run(function, xs, named), *args, **kwargs)

    def in_python(self, call: Call, watch: Watch | None = None) -> InPython:
        return InPython(partial(self.run, eager_masks=True) if call.eager_masks else self.run, self.held, watch)

    def run_plainly(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.options.never_eager:
            raise CaptureError(f"{user_line()}: this module runs only as a compiled program")
        return function(*args, **kwargs)

    def run_in_python(self, python: InPython, function: Any, args: Any, kwargs: Any) -> Any:
        with messages.explained(args, kwargs):
            if self.options.never_eager:
                function(*args, **kwargs)  # Only to raise the model's own error.
            return python(self.run_plainly, function, args, kwargs)

    def run_as_held(self, function: Any, args: Any, kwargs: Any) -> Any:
        return original(as_held(function, self.held())(*args, **kwargs))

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
        if cause not in self.reported:
            self.reported[cause] = problem, consequence
            file, _, line = problem.where.rpartition(":")
            place = (file, int(line)) if line.isdigit() else (problem.where, 0)
            warnings.warn_explicit(f"{problem}. {consequence} {problem.cure}".strip(), FallbackWarning, *place)


def _is_lazy_forward(function: Any) -> bool:
    """Capture would find that out too, but only after it had been imported and had started."""
    owner = getattr(function, "__self__", None)
    is_forward = isinstance(owner, nn.Module) and function.__name__ == "forward"
    return is_forward and any(map(nn.parameter.is_lazy, owner.parameters()))  # type: ignore[union-attr]


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
