"""Traces one call from start to end, running each plan as soon as it is complete.

Planes that the call has already been through are interpreted again from the values that it logged, and do nothing.
So a trace can begin in mid-call, where a guard failed, and can start over when it learns something.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from gnnopt.capture import blame
from gnnopt.capture.direct import Around, call_directly, real_call
from gnnopt.capture.front_end import FrontEnd
from gnnopt.capture.interpreter import primitives
from gnnopt.capture.interpreter.budget import BREAK
from gnnopt.capture.interpreter.frames import Frame
from gnnopt.capture.interpreter.objects import Generator, Items
from gnnopt.capture.interpreter.reads import Log, Ref
from gnnopt.capture.interpreter.rebuild import Builder, Unbuildable, reachable
from gnnopt.capture.interpreter.signals import MISSING, GiveUp, Raised, Restart, Stop, Unsupported
from gnnopt.capture.lessons import History, Lessons
from gnnopt.capture.numbers import SYMBOLIC
from gnnopt.capture.outputs import hold_outputs, mark_branches
from gnnopt.capture.problems import OverBudget, Problem, fault
from gnnopt.capture.recorder import LOCK, Recorder
from gnnopt.capture.trace import Trace
from gnnopt.capture.tracer import Tracer
from gnnopt.capture.wrappers import Wrapper
from gnnopt.compat.fakes import FakeTensor
from gnnopt.compat.state import without_dispatch_modes
from gnnopt.compat.symbols import expr_of
from gnnopt.compat.tensors import storage_of
from gnnopt.ir.info import info
from gnnopt.ir.program import Program, SymbolicEdges, extent, has_effect, is_tensor, value
from gnnopt.plan.checks import Checks
from gnnopt.plan.plan import Ending, Line, Plan, Request, Writes
from gnnopt.plan.terms import Call, Term, calling

MAX_BREAKS = 64
_ANOTHER_PATH = "the call took another path when it was traced again"


class ModelRaises(Exception):
    """Before anything has happened, so that an eager call can give the error with its own traceback.

    Its argument, if not None, is a better error to raise.
    """


class _FromRunning(BaseException):
    """Carries an exception past the handler that takes any other for a fault of the interpreter's."""


def refuse_break(plan: Plan, is_kept: bool) -> NoReturn:
    """A session's `run`, where the model must be captured whole."""
    assert plan.stop is not None
    raise GiveUp(plan.stop.problem)


@dataclass
class Session:
    request: Request
    call: Call
    path: list[Plan]
    """Those that have run."""
    run: Callable[[Plan, bool], None]
    """Runs a plan that ends with an opaque call. The flag says whether it may be kept for later calls."""
    front_end: Callable[[Tracer], FrontEnd]
    nested: Callable[..., Any]
    history: History
    in_python: Around | None = None
    """Makes a call once nothing more is recorded."""
    is_recording: bool = True
    """If not, the call is only being brought to its end, with every operator made for real."""
    gave_up: Problem | None = None
    may_retry: bool = False
    """Whether the next call can avoid that, with what the history has learnt."""
    finishes_callbacks: bool = True
    may_unwrap: bool = False
    """Whether the function, if it is simply called, finds its module's other methods compiled."""
    settled: int = field(init=False)

    def trace(self) -> Plan:
        """The last plan, which has not run yet."""
        lessons, stop = Lessons(self.history), None
        self.settled = len(self.call.values)
        while True:
            del self.call.values[self.settled :]
            attempt = _Attempt(self, lessons, stop)
            try:
                return attempt.to_the_end()
            except Restart:
                stop = attempt.stop if not attempt.is_replaying else stop
            except _FromRunning as wrapped:
                raise wrapped.args[0] from wrapped.args[0].__cause__
            except ModelRaises:
                raise
            except (GiveUp, Unsupported, Exception) as error:
                problem = error.problem if isinstance(error, GiveUp) else fault(error, attempt.last_line)
                if not self.path or not attempt.reader.is_recording or not self.finishes_callbacks:
                    raise GiveUp(problem) from error.__cause__ if isinstance(error, GiveUp) else error
                self.finishes_callbacks = self.is_recording
                self.is_recording, self.gave_up, stop = False, self.gave_up or problem, None
            finally:
                self.history.work += attempt.budget.work - BREAK * min(attempt.breaks, attempt.logged)
                lessons.wasted += attempt.budget.wasted(attempt.breaks)
                # Once nothing is recorded, an iterator that was handed out may still need the interpreter.
                if attempt.reader.is_recording:
                    attempt.sizes.detach()
                    vars(attempt).clear()


class _Attempt(Tracer):
    def __init__(self, session: Session, lessons: Lessons, stop: Stop | None) -> None:
        super().__init__(session.call, lessons, session.front_end, session.nested)
        self._session, self.logged, self._first_stop = session, len(session.path), stop
        self._operands: Any = None
        """Of a call that is about to be made, and no longer on a frame's stack."""
        self._is_settled = False
        """Whether the outside has had all that the interpreter did to it, once nothing more is recorded."""
        self.entry, self._wrapper = _Attempt.to_the_end.__code__, Wrapper(session.call.values[0])

    @property
    def is_replaying(self) -> bool:
        return self.breaks < self.logged

    def _begin(self) -> None:
        replayed = self._session.path[self.breaks] if self.is_replaying else None
        # Native code that waits for a callback could only start again, and would repeat what the callback has done.
        is_finishing = self._session.finishes_callbacks and bool(self.recorder.callbacks)
        self.reader.is_recording = self._session.is_recording or self.is_replaying or is_finishing
        self.stop = replayed.stop if replayed else self._first_stop if self.breaks == self.logged else None
        self.begin(replayed.known if replayed else None)

    def to_the_end(self) -> Plan:
        count, keywords = self._session.request
        self._begin()
        values = self.reader.call.values[: 1 + count + len(keywords)]
        function, *given = (Ref(x, slot) for slot, x in enumerate(values))
        try:
            ending, last = (
                Ending.RETURNS,
                self.call(function, *given[:count], **dict(zip(keywords, given[count:], strict=True))),
            )
            self._close_generators(last)
        except Raised as raised:
            if not self.breaks:
                raise ModelRaises(raised.error if raised.error is self.better_error else None) from None
            ending, last = Ending.RAISES, raised.error
        if self.is_replaying:
            raise GiveUp(Problem(_ANOTHER_PATH, self.where()))
        if self._session.may_unwrap and not self.breaks and self._wrapper.is_best_in_python(self.recorder.graph):
            return Plan(Checks(len(values), []), Writes([], 0, [], None), is_plain=True)
        plan = self._end(ending, last, None)[0]
        self.inputs.remember()
        return plan

    def _close_generators(self, result: Any) -> None:
        """As Python would have, when they were dropped. Those that are returned stay open."""
        waiting = [x for x in self.generators if not x.frame.is_finished and x.frame.instruction.handler]
        kept = self._reachable([result, self.state.effects]) if waiting else []
        for generator in waiting:
            if not any(x is generator for x in kept):
                generator.close()

    def _reachable(self, roots: list[Any]) -> list[Any]:
        def is_leaf(x: Any) -> bool:
            return isinstance(x, (FakeTensor, *SYMBOLIC, SymbolicEdges, Recorder, FrontEnd))

        return list(reachable(self, roots, self.front_end.modules, is_leaf))

    # The budget

    def check_budget(self) -> None:
        if self._session.is_recording and not self.is_replaying and self.frames:
            self._leave_to_python(blame.frame_with_the_loop(self), blame.REPEATS)

    def note_fetched(self, item: Any) -> None:
        if self._may_leave() and blame.is_batch(self, item):
            self._leave_to_python(self.frames[-1], blame.LOADER)

    def special_function(self, code: CodeType, names: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self.frames and args and blame.is_optimisers(names, args[0])):
            return super().special_function(code, names, args, kwargs)
        frame, path = self.frames[-1], self._session.path
        is_loop = code.co_name == "__init__" or any(x.line and x.line[:3] == frame.line[:3] for x in path)
        if is_loop and self._may_leave():
            self._leave_to_python(frame, blame.TRAINS)
        raise Unsupported(blame.OPTIMISES)

    def _may_leave(self) -> bool:
        is_limited = self._session.is_recording and math.isfinite(self._session.history.patience)
        return is_limited and not self.is_replaying and self.frames[-1].site is not None

    def note_walk_by_hash(self) -> None:
        self._wrapper.walks_by_hash |= len(self.frames) == 1

    def _leave_to_python(self, frame: Frame, problem: OverBudget) -> NoReturn:
        frame, problem = blame.blamed(self, frame, problem)
        self._session.history.in_python[frame.code] = problem
        self._session.may_retry = frame is not self.frames[0]
        self.restart_at(frame.site if self._session.may_retry else None, problem)

    # Opaque calls

    def attempt(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], follow: Callable[..., Any]) -> Any:
        if not self._session.is_recording and self.reader.is_recording and self._is_out_of_callbacks():
            self._operands = function, args, kwargs
            self._real(None)
        if not self.reader.is_recording and self.frames and (around := self._session.in_python):
            if (real := real_call(self, function, args, kwargs)) is not MISSING:
                if self.state.effects or not self._is_settled:
                    self._real(None)
                return call_directly(self, around, *real)
            self._is_settled &= not self.front_end.roots()
        if len(self.frames) == 1 and self._session.may_unwrap:
            call = partial(super().attempt, function, args, kwargs, follow)
            return self._wrapper.follow(self.recorder.graph, function, call)
        return super().attempt(function, args, kwargs, follow)

    def _is_out_of_callbacks(self) -> bool:
        return not (self.is_replaying or self.recorder.callbacks or self.recorder.is_active)

    def call_for_real(self, stop: Stop, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self._session
        if not self.frames and session.is_recording and not self.is_replaying:
            raise GiveUp(stop.problem)
        self.budget.work += BREAK
        if type(function) is Ref and type(function.value) in (FunctionType, MethodType) and self.reader.is_recording:
            # Other code in its place may well be compiled.
            self.reader.expect("getattr({0}, '__code__', None)", function)
        plan, objects = self._end(Ending.CALLS, (function, args, kwargs), stop)
        if len(objects) != plan.writes.places:
            raise GiveUp(Problem(_ANOTHER_PATH, self.where()))
        if not self.is_replaying:
            try:
                session.run(plan, session.is_recording)
            except Exception as error:
                raise _FromRunning(error) from None
            # An iterator that the call consumed may have made opaque calls of its own.
            plan.first_place = len(session.call.values) - plan.writes.places - 2
            session.path += [plan] * self.reader.is_recording
            session.settled = len(session.call.values)
            self.reader.log = Log(session.settled)
            self._is_settled = not session.is_recording
            if len(session.path) == MAX_BREAKS and session.is_recording:
                reason = f"it is interrupted over {MAX_BREAKS} times"
                session.is_recording, session.gave_up = False, replace(stop.problem, reason=reason)
        refs = list(self._results(plan, f"the result of the call at {stop.problem.where}"))
        for x, ref in zip(objects, refs, strict=False):
            if isinstance(x, FakeTensor) and self.reader.is_recording:
                self.inputs.like[ref.slot] = x.shape
                self.inputs.candidates += [size for size in x.shape if isinstance(size, torch.SymInt)]
            if not self.front_end.adopt(x, ref):
                self.move(x, ref)
        self.inputs.candidates += [
            n for fake, _ in self.recorder.inputs.values() for n in fake.shape if isinstance(n, torch.SymInt)
        ]
        self.breaks += 1
        self._begin()
        *_, result, raised = refs
        result.varies = True
        if not self.same(raised, None):
            raise Raised(raised)
        return result

    def _results(self, plan: Plan, path: str) -> Iterator[Ref]:
        values = self.reader.call.values
        for slot in range(plan.first_place, plan.first_place + plan.writes.places + 2):
            if self.reader.is_recording:
                yield Ref(values[slot], slot, path)
            else:
                # Nothing will read the log again, and a long loop must not fill it.
                yield Ref(values[slot], None, path)
                values[slot] = None

    def _end(self, ending: Ending, last: Any, stop: Stop | None) -> tuple[Plan, list[Any]]:
        """The plan, and the object at each of its places."""
        if stop and self.sizes.found:
            self.sizes.stop_finding()
        builder = Builder(self, self._plan)
        try:
            live = self._reachable([last, self._operands, self.state.effects, self.front_end.roots()])
            self.front_end.settle(builder, live)
            for effect in self.state.effects:
                builder.do(builder.call(effect.function, *effect.args))
            term = builder.plan(last)
            for step in builder.afterwards:
                step()
            for x in live if stop else ():
                if isinstance(x, FakeTensor):
                    builder.place(x)
            if self.is_replaying:
                return self._session.path[self.breaks], builder.objects
            places = [place for place, x in enumerate(builder.objects) if isinstance(x, FakeTensor)]
            trace = self._trace([builder.objects[place] for place in places])
        except Unbuildable as error:
            reason = f"a {self.type_of(error.args[0]).__name__} that the model made is passed out of it"
            sites = (
                frame.site for frame in reversed(self.frames) if frame.site and stop and frame.site.tick < stop.tick
            )
            problem = Problem(f"{stop.problem.reason}, and {reason}" if stop else reason, self.where())
            self.restart_at(
                next(sites, None), stop.problem if stop and isinstance(stop.problem, OverBudget) else problem
            )
        except Unsupported as refusal:
            self.restart_at(refusal.site, refusal.problem.at(self.where()))
        writes = Writes(places, len(builder.objects), builder.steps, term)
        plan = Plan(self.reader.log.checks(), writes, ending, sizes=self.sizes.free(), trace=trace)
        plan.passes_messages = bool(trace and (trace.program.graphs or trace.uncompiled))
        plan.saves_after_writing = self.recorder.saves_after_writing
        if stop:
            plan.stop, plan.known = stop, self.reader.log.known
            plan.line = self.frames[-1].line if self.frames else Line(__file__, "_end", 1, {})
        return plan, builder.objects

    def _plan(self, builder: Builder, x: Any) -> Term | None:
        if isinstance(x, FakeTensor) and self.outside(x) is None:
            return builder.made(x)
        if isinstance(x, SYMBOLIC):
            return self.sizes.source(expr_of(x))
        if isinstance(x, Items | Generator) and not self.reader.is_recording:
            return calling(self._live, x)
        return self.front_end.plan(builder, x)

    def _live(self, iterator: Any) -> Iterator[Any]:
        """For native code, once nothing more is recorded."""
        try:
            while (item := self.advance(iterator)) is not MISSING:
                yield self._real(item)
        except Raised as raised:
            raise self._real(raised.error) from None

    def _real(self, x: Any) -> Any:
        return self.call_for_real(Stop(0, Problem("")), primitives.identity, (x,), {}).value

    def _trace(self, results: list[Tensor]) -> Trace | None:
        recorder, trace = self.recorder, None
        if results or any(map(has_effect, recorder.graph.nodes)) or recorder.written:
            self.inputs.check_writes()
            with LOCK, without_dispatch_modes():
                recorder.finish(results)
                program = Program(recorder.graph, recorder.fake_mode, recorder.recipes)
                program.carried = [
                    ref.slot for _, ref in recorder.inputs.values() if ref.slot and ref.slot in self.inputs.like
                ]
                mark_branches(program)
                viewed = hold_outputs(program, recorder.saved)
                for node in program.graph.find_nodes(op="placeholder"):
                    if recorder.training and is_tensor(node) and node not in viewed:
                        storage = storage_of(value(node))
                        info(node).may_be_edited = storage not in recorder.saved and storage not in recorder.written
                uncompiled = self.front_end.finish(program)
                if self.sizes.found:
                    recorder.found.add_checks(program)
            counts = [
                self.sizes.with_examples(extent(value(graph).num_edges)) for graph in program.graphs if graph.users
            ]
            counts = [*map(self.sizes.source, counts)]
            trace = Trace(program, counts, uncompiled, self.sizes.exact, recorder.copies.strides_show)
        if not self.sizes.guard():
            if self.sizes.exact or not self.sizes.has_few:
                raise GiveUp(Problem("the model gives different answers to the same question", self.where()))
            self.sizes.try_fixing_few()
            self.lessons.exact = True
            raise Restart
        return trace
