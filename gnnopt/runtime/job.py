"""A call that no plan serves: it is captured from where it stands, or else runs as Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter.signals import GiveUp
from gnnopt.capture.location import definition_line
from gnnopt.capture.problems import Fault, OperatorRaised, OverBudget, Problem, ProgramRaised, ReadsValue, fault
from gnnopt.capture.session import ModelRaises, Session
from gnnopt.capture.tracer import Uninitialised
from gnnopt.errors import CaptureError
from gnnopt.frontends import FrontEnds
from gnnopt.ir.ops import SizeMissed
from gnnopt.log import logger, showing_progress, timed
from gnnopt.plan.plan import Ending, Plan, Request
from gnnopt.plan.terms import Call
from gnnopt.runtime import messages, verdicts
from gnnopt.runtime.collector import without_full_collections
from gnnopt.runtime.python import InPython, as_held
from gnnopt.runtime.recordings import Recordings
from gnnopt.runtime.watch import Watch

if TYPE_CHECKING:
    from gnnopt.runtime.compiler import Compiler

_IN_PYTHON = "It runs eagerly, and its children are compiled one by one."


@dataclass
class Job:
    compiler: "Compiler"
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    recordings: Recordings
    request: Request
    call: Call
    path: list[Plan]
    """The plans that it has been through."""

    def capture(self, problem: Problem | None) -> Any:
        """The rest of the call, from where its path ends. What follows each kind of failure is decided here."""
        recordings, where = self.recordings, definition_line(self.function)
        python = self.compiler.in_python(self.call, Watch(self.compiler.run.__code__))
        problem = problem or recordings.refusal(self.path, where)
        is_held = as_held(self.function, self.compiler.held()) is not self.function
        # Once an opaque call has been made, only the interpreter can go on.
        while self.path or not problem:
            step = partial(self._run_new, python)
            session = Session(
                self.request, self.call, self.path, step, FrontEnds, self.compiler.nested, recordings.history
            )
            session.in_python, session.is_recording = python, not problem
            session.may_unwrap = bool(self.compiler.store) and not self.compiler.options.never_eager and is_held
            try:
                last, outputs = self._record(session)
            except Uninitialised:
                return self._initialise()
            except SizeMissed:
                recordings.history.finds_sizes = False
                del self.call.values[session.settled :]
            except ModelRaises as raised:
                if raised.args[0] is not None:
                    raise raised.args[0] from None
                problem = fault("it met an error that the model does not raise", where)
            except GiveUp as stop:
                if self.path and not session.is_recording:
                    raise CaptureError(str(fault(stop.problem))) from stop.__cause__
                problem = stop.problem
                del self.call.values[session.settled :]
            else:
                if last.is_plain:
                    return self.compiler.run_as_held(self.function, self.args, self.kwargs)
                if problem := problem or session.gave_up:
                    self._give_up(problem, python, may_retry=session.may_retry)
                with messages.explained(self.args, self.kwargs):
                    return last.conclude(self.call, outputs)
        if self.compiler.options.never_eager:
            with messages.explained(self.args, self.kwargs):
                self.function(*self.args, **self.kwargs)  # Only to raise the model's own error.
            raise CaptureError(f"{problem}. The whole model must be captured for this")
        # If this raises, the fault is in the call, and eager's own error says so best.
        result = self.compiler.run_in_python(python, self.function, self.args, self.kwargs)
        self._give_up(problem, python)
        return result

    def _initialise(self) -> Any:
        """A lazy model's next call is captured whole, so no child is now.

        A method such as `fit` may never have a next call, and is given the compiled module as `self`.
        """
        if self.compiler.options.never_eager:
            return self.compiler.run_in_python(
                self.compiler.in_python(self.call), self.function, self.args, self.kwargs
            )
        is_forward = getattr(self.function, "__name__", "") == "forward"
        with messages.explained(self.args, self.kwargs):
            run = self.compiler.run_plainly if is_forward else self.compiler.run_as_held
            return run(self.function, self.args, self.kwargs)

    def _record(self, session: Session) -> tuple[Plan, Sequence[Any]]:
        """The last plan, and what its program gives."""
        first_new, recordings, name = len(self.path), self.recordings, messages.name_of(self.function)
        if session.is_recording:
            why = f"{recordings.change.what} has changed" if recordings.captures else "this is its first call"
            logger.info("capturing %s: %s", name, why)
        outputs: Sequence[Any] = ()
        with showing_progress(name), without_full_collections():
            with timed("capture"):
                last = session.trace()
            if not self.path and not self.compiler.options.never_eager and not last.passes_messages:
                last.is_plain = True
            else:
                self.compiler.compile(recordings, last, self.call, self.path)
                outputs = self.compiler.compute(last, self.call)
        # A call that is at fault says nothing about the next.
        is_faulty = any(x.stop and isinstance(x.stop.problem, OperatorRaised) for x in self.path)
        if session.is_recording and (last.ending is Ending.RETURNS or not is_faulty):
            recordings.add(self.request, plans := [*self.path, last], first_new)
            if (store := self.compiler.store) and not self.call.eager_masks:
                with timed("store"), without_full_collections():
                    for i in range(first_new, len(plans)):
                        recordings.stored.add(store.keep(self.request, self.function, plans[:i], plans[i]) or "")
        return last, outputs

    def _run_new(self, python: InPython, plan: Plan, is_kept: bool) -> None:
        """A plan that ends with an opaque call, which is watched in case it passes messages."""
        assert plan.stop is not None
        problem, call = plan.stop.problem, self.call
        if self.compiler.options.never_eager and isinstance(problem, ReadsValue):
            raise CaptureError(f"{problem}. The whole model must be captured for this")
        self.compiler.compile(self.recordings, plan, call, self.path)
        outputs = self.compiler.compute(plan, call)
        if not is_kept:
            return plan.conclude(call, outputs, python)
        watch = Watch(self.compiler.run.__code__, notes_storages=bool(self.compiler.options.inspect))

        def watched(caller: Any, function: Any, args: Any, kwargs: Any) -> Any:
            if function is self.compiler.nested:
                return caller(function, args, kwargs)
            around = self.compiler.in_python(call, watch) if plan.is_left_to_python else watch.run
            return around(caller, function, args, kwargs)

        plan.conclude(call, outputs, watched)
        self.recordings.passes_messages |= watch.saw_messages
        if self.compiler.options.inspect:
            self.compiler.options.inspect(watch.storages)
        logger.info("%s: a call is made outside the compiled code: %s", problem.where, problem.reason)
        self.compiler.note_break(problem)
        if watch.saw_messages and call.values[-1] is None:
            plan.losses.append(loss := (problem, "The message passing in that call runs eagerly."))
            self.compiler.fall_back(*loss)
        elif plan.is_left_to_python:
            self._warn_of_budget(problem, watch)

    def _give_up(self, problem: Problem, python: InPython, *, may_retry: bool = False) -> None:
        """Once the call has run as Python."""
        if isinstance(problem, ProgramRaised):
            return  # Inside a `try` that is no fault, and it may not happen next time.
        (recordings := self.recordings).forget_breaks()
        if not may_retry:
            recordings.gave_up = problem
        if isinstance(problem, OverBudget) and not python.saw_messages:
            self.compiler.note_break(problem)
            self._warn_of_budget(problem, python.watch)
        elif recordings.passes_messages or python.saw_messages or isinstance(problem, Fault):
            self.compiler.fall_back(problem, _IN_PYTHON)
        is_lasting = not (may_retry or isinstance(problem, Fault | OperatorRaised) or any(recordings.roots.values()))
        if is_lasting and (store := self.compiler.store) and (key := store.key(self.function, self.request, [])):
            verdicts.keep(key, self.function, problem, list(self.compiler.reported.values()))

    def _warn_of_budget(self, problem: Problem, watch: Watch | None) -> None:
        """No message passing runs eagerly, but nothing is fused between the children that do it."""
        if watch and watch.children and self.compiler.passes_messages and self.compiler.only_runs:
            self.compiler.warn(problem, _IN_PYTHON)
