"""Takes a call on a shard through capture and its program. Nothing runs eagerly, and all ranks raise if one does."""

import math
from collections.abc import Callable
from typing import Any

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import GiveUp
from gnnopt.capture.location import definition_line, user_line
from gnnopt.capture.problems import Problem
from gnnopt.capture.session import ModelRaises, Session, refuse_break
from gnnopt.capture.tracer import Uninitialised
from gnnopt.compat.state import is_traced, is_transforming
from gnnopt.errors import CaptureError
from gnnopt.log import showing_progress, timed
from gnnopt.plan.plan import Plan, Request
from gnnopt.runtime import messages
from gnnopt.runtime.collector import without_full_collections
from gnnopt.runtime.compiler import Compiler
from gnnopt.runtime.recordings import Recordings
from gnnopt.sharding.agreement import compare_programs
from gnnopt.sharding.executable import Sharded
from gnnopt.sharding.front_end import ShardedFrontEnds, checkpoint
from gnnopt.sharding.inputs import Interrupted, ShardedCall
from gnnopt.sharding.part import Part


def run(part: Part, compiler: Compiler, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    request, call = Request(len(args), tuple(kwargs)), ShardedCall([function, *args, *kwargs.values()], part)
    # Apart from the recordings of calls on whole graphs.
    recordings, key = compiler.recordings(function), Request(-1 - len(args), request.keywords)
    with part.ranks.together():
        part.ranks.meet(f"calls {messages.name_of(function)} on the graph {part.mark:016x}")
        try:
            _check_settings(compiler)
            if not (plan := recordings.find(recordings.roots.get(key, ()), call)):
                with showing_progress(messages.name_of(function)), without_full_collections():
                    plan = _capture(compiler, recordings, request, call)
                recordings.add(key, [plan], 0)
            return plan.conclude(call, compiler.execute(plan.programs, call) if plan.programs else ())
        except GiveUp as stop:
            raise CaptureError(f"{stop.problem}. This cannot run on a shard") from stop.__cause__
        except Interrupted as carried:
            raise carried.args[0] from carried.args[0].__cause__


def _check_settings(compiler: Compiler) -> None:
    if compiler.options.check_every:
        raise GiveUp(Problem("check_every runs the model eagerly", user_line()))
    if compiler.options.rewrite:
        raise GiveUp(Problem("the model is quantised", user_line()))
    if is_transforming() or is_traced():
        raise GiveUp(Problem("a torch.func transform, forward-mode differentiation or a tracer is active", user_line()))


def _capture(compiler: Compiler, recordings: Recordings, request: Request, call: ShardedCall) -> Plan:
    where = definition_line(call.values[0])
    # Rows that a mask keeps would belong to no rank.
    recordings.history.patience, recordings.history.in_python, recordings.history.finds_sizes = math.inf, {}, False
    if problem := recordings.refusal([], where):
        raise GiveUp(problem)
    try:
        with timed("capture"):
            plan = Session(request, call, [], refuse_break, ShardedFrontEnds, checkpoint, recordings.history).trace()
        compare_programs(plan.trace.program if plan.trace else None, call.part.ranks)
        if plan.trace is not None:
            plan.programs = Sharded(plan.trace, compiler, call)
    except BaseException as stop:
        if isinstance(stop, Uninitialised):
            raise GiveUp(
                Problem("a lazy module has no shapes yet; call it once on a small whole graph", where)
            ) from None
        if isinstance(stop, ModelRaises):
            error = getattr(stop.__context__, "error", None)
            error = error.value if isinstance(error, Ref) else error
            raise (
                error if isinstance(error, Exception) else GiveUp(Problem("the model raises an error", where))
            ) from None
        raise
    return plan
