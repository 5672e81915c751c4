"""The compiler of one outermost module. What it would warn of goes to the job's report."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from gnnopt import log
from gnnopt.capture.problems import Problem, ReadsValue
from gnnopt.compat.modules import CALL, is_hooked
from gnnopt.plan.plan import Plan
from gnnopt.plan.terms import Call
from gnnopt.profiling.job.tally import COMPILING, FORWARD, Row, tally
from gnnopt.runtime.backends import Backend
from gnnopt.runtime.compiler import Compiler
from gnnopt.runtime.options import Options
from gnnopt.runtime.proxies import Proxy, make_proxy


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    before = (clock := tally.clock).switch(COMPILING)
    try:
        yield
    finally:
        clock.resume(before)


log.around_stage = _compiling


class JobCompiler(Compiler):
    def __init__(self, row: Row, compares: bool) -> None:
        super().__init__(Options())
        self.row, self._compares = row, compares
        self.is_decided = self.has_messages = False
        """Whether a call has been captured, which a lazy module's first is not, and what that found."""
        self._has_kernels, self._ran_kernels = True, False

    def take(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        was_lazy = not self.is_decided and any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
        run: Any = self.call
        if self._compares and self.passes_messages:
            from gnnopt.profiling.job.comparing import compared

            run = compared(self.row, module, run)
        self._ran_kernels = False
        if is_hooked(module):
            result = getattr(make_proxy(Proxy, module, run), CALL)(*args, **kwargs)
        else:
            result = run(module.forward, args, kwargs)
        self.is_decided = not was_lazy
        self.has_messages |= self.passes_messages
        self.row.passes_messages |= self.has_messages
        self.row.compiled_calls += self._ran_kernels and self._has_kernels
        return result

    def _stored(self, *args: Any) -> Plan | None:
        with _compiling():
            return super()._stored(*args)

    def compile(self, *args: Any) -> None:
        with _compiling():
            super().compile(*args)

    def compute(self, plan: Plan, call: Call) -> Sequence[Any]:
        self._ran_kernels |= plan.device is not None
        if plan.stop:
            self.note_break(plan.stop.problem)  # A stored plan's are not noted again.
        if (clock := tally.clock).phase != COMPILING:
            return super().compute(plan, call)
        clock.switch(FORWARD)
        try:
            return super().compute(plan, call)
        finally:
            clock.resume(COMPILING)

    def backend_on(self, device: torch.device) -> Backend | None:
        backend = super().backend_on(device)
        self._has_kernels &= backend is not None
        return backend

    def note_break(self, problem: Problem) -> None:
        self.row.breaks[str(problem.where), problem.reason] = ""
        if not isinstance(problem, ReadsValue) and "dgl" in sys.modules:
            self.row.not_compared = "it calls code that may draw from DGL's generator, which cannot be set back"

    def warn(self, problem: Problem, consequence: str) -> None:
        self.has_messages = True
        self.row.losses[str(problem.where), problem.reason] = consequence
